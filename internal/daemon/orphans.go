package daemon

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/matching"
	"github.com/relay/relay/internal/panics"
)

// ReportOrphans logs and counts the replication slots that no route of a matched config reads. It also
// logs the stored routes that a new route may have been meant to continue; see identity.RenameAdvice.
func ReportOrphans(ctx context.Context, configuration config.Config, holder string, log *slog.Logger) int {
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

func (d *Daemon) watchOrphans(ctx context.Context, configuration config.Config) {
	for watching := true; watching; watching = d.awaitTick(ctx, 10*time.Minute, "orphans") {
		if count := ReportOrphans(ctx, matching.New(configuration).Config(ctx), d.host.Holder, d.log); ctx.Err() == nil {
			d.orphans.Store(int64(count))
		}
	}
}
