package cli

import (
	"fmt"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/config"
)

func (a *app) warnOfCrowding(configuration config.Config) {
	for _, advice := range crowding(configuration) {
		a.log.Warn(advice)
	}
}

// crowding counts the routes of all pipelines, since several may read one table.
func crowding(configuration config.Config) (advice []string) {
	readers := map[string]int{}
	var capacities []relay.Capacity
	for _, pipeline := range configuration.Pipelines {
		capacity := pipeline.Source.Features().Capacity
		if capacity.Routes == 0 {
			continue
		}
		if readers[capacity.Resource] == 0 {
			capacities = append(capacities, capacity)
		}
		readers[capacity.Resource] += len(pipeline.Routes)
	}
	for _, capacity := range capacities {
		if count := readers[capacity.Resource]; count > capacity.Routes {
			advice = append(advice, fmt.Sprintf("%d sinks read %s, but %s", count, capacity.Resource, capacity.Advice))
		}
	}
	return advice
}
