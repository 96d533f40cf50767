package config

import (
	"fmt"

	"github.com/relay/relay"
)

// checkConsumption refuses whatever would have a source with ConsumedBy use up an event that a sink wants and has not had.
func (d *decoder) checkConsumption(source relay.Source, sourceAt place, start relay.Point, sinks []place) {
	setting := featuresOf(source).ConsumedBy
	if setting == "" || len(sinks) == 0 {
		return
	}
	const otherwise = "use `progress: cursor` or type postgres-wal"
	if len(sinks) > 1 {
		d.refuse(sinks[1], "", fmt.Sprintf("a source with `%s` serves one sink, since a row that %s has had is no longer there for another; remove this sink, or %s",
			setting, sinks[0].key, otherwise))
	}
	startAt := sourceAt
	if own := d.word(sinks[0], "start"); own != "" {
		start, startAt = relay.Point(own), sinks[0]
	}
	if start == relay.Latest {
		d.refuse(startAt, "start", fmt.Sprintf("with `%s` every pending row is sent; remove the key, and first delete or mark any rows that are to be skipped", setting))
	}
}

// AnchoredRoutes names the routes that have something like a replication slot.
func (c Config) AnchoredRoutes() (names []string) {
	for _, pipeline := range c.Pipelines {
		if pipeline.Source.Features().SlotPerRoute {
			names = append(names, pipeline.RouteKeys()...)
		}
	}
	return names
}

// featuresOf allows for a source that a fault in the config kept from being built.
func featuresOf(source relay.Source) relay.SourceFeatures {
	if source == nil {
		return relay.SourceFeatures{}
	}
	return source.Features()
}
