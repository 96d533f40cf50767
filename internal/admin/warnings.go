package admin

import (
	"context"
	"fmt"
	"log/slog"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/spec"
)

// LogCapacityWarnings logs each resource that more routes read than it serves well. It does not connect.
func (c *Client) LogCapacityWarnings() {
	for _, warning := range c.capacityWarnings() {
		c.log.Warn(warning)
	}
}

// capacityWarnings counts the routes of all pipelines, since several may read one table.
func (c *Client) capacityWarnings() []string {
	readers := map[string]int{}
	var capacities []relay.Capacity
	for _, pipeline := range c.config.Pipelines {
		capacity := pipeline.Source.Features().Capacity
		if capacity.Routes == 0 {
			continue
		}
		if readers[capacity.Resource] == 0 {
			capacities = append(capacities, capacity)
		}
		readers[capacity.Resource] += len(pipeline.Routes)
	}
	var warnings []string
	for _, capacity := range capacities {
		if count := readers[capacity.Resource]; count > capacity.Routes {
			warnings = append(warnings, fmt.Sprintf("%d sinks read %s, but %s", count, capacity.Resource, capacity.Advice))
		}
	}
	return warnings
}

// ReportOrphans logs and counts the replication slots that no route of a matched config reads. It also
// logs the stored routes that a new route may have been meant to continue; see identity.RenameAdvice.
func ReportOrphans(ctx context.Context, configuration spec.Config, holder string, log *slog.Logger) int {
	for _, settings := range configuration.Routes() {
		for _, advice := range identity.RenameAdvice(settings.Name, settings.Beside, holder) {
			log.Warn(advice)
		}
	}
	var known, orphans []string
	for _, pipeline := range configuration.Pipelines {
		known = append(known, pipeline.RouteKeys()...)
	}
	for _, pipeline := range configuration.Pipelines {
		if find := pipeline.Source.Features().Orphans; find != nil && pipeline.Unmatched == nil {
			panics.Log(log, "looking for unused slots", func() {
				found, _ := find(ctx, relay.Usage{Routes: pipeline.RouteKeys(), Known: known}) // The routes report a database that is down.
				orphans = append(orphans, found...)
			})
		}
	}
	slices.Sort(orphans)
	orphans = slices.Compact(orphans)
	for _, orphan := range orphans {
		log.Warn(orphan)
	}
	return len(orphans)
}
