package config

import (
	"fmt"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/custody"
)

// checkConsumption refuses whatever would have a custody.Consumer use up an event that a sink wants and has not had.
func (d *decoder) checkConsumption(source relay.Source, sourceAt place, start relay.Point, sinks []place) {
	consuming, consumes := source.(custody.Consumer)
	if !consumes || len(sinks) == 0 {
		return
	}
	const otherwise = "use `progress: cursor` or type postgres-wal"
	setting := consuming.ConsumedBy()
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

// AnchoredRoutes names the routes that have something like a replication slot. A consuming source keeps nothing for its route.
func (c Config) AnchoredRoutes() (names []string) {
	for _, pipeline := range c.Pipelines {
		_, anchors := pipeline.Source.Source.(custody.Anchor)
		if _, consumes := pipeline.Source.Source.(custody.Consumer); anchors && !consumes {
			names = append(names, pipeline.RouteKeys()...)
		}
	}
	return names
}
