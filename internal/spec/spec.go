// Package spec describes what relay is to run: pipelines, each with a source and a route for each sink.
//
// Package config fills in a Draft from YAML, and package engine from Go values. Build then
// applies the defaults and the checks, so both have the same. Nothing here connects to anything.
package spec

import (
	"github.com/relay/relay"
	"github.com/relay/relay/internal/route"
)

// Config is a checked set of pipelines.
type Config struct {
	// InFlight caps the calls of all routes together.
	InFlight  int
	Pipelines []Pipeline
}

// Pipeline is a source and a route for each of its sinks.
type Pipeline struct {
	Name    string
	Source  relay.Source
	Routes  []route.Config
	Targets []*route.Target
	// From labels the source, and To the sink of each route.
	From Label
	To   []Label
	// StoreID is equal for pipelines that are known to share a store. It may hold a password.
	StoreID string
	// SourceUnknown is set if relay cannot see what the source reads, as in an engine. Any other pipeline may then read the same.
	SourceUnknown bool
	// Unmatched is why the routes could not be matched with their stored state. Their keys must not be used then.
	Unmatched error
}

// Label says what a source or a sink is, in words that anyone may see.
type Label struct {
	Type string `json:"type"`
	// Name is its table, topic, queue or the like, as the config file spells it: a variable is not expanded.
	Name string `json:"name,omitempty"`
}

// RouteNames lists the pipeline's routes.
func (p Pipeline) RouteNames() []string {
	names := make([]string, len(p.Routes))
	for i, config := range p.Routes {
		names[i] = config.Name
	}
	return names
}

// RouteKeys lists the names under which the source knows the pipeline's routes.
func (p Pipeline) RouteKeys() []string {
	keys := make([]string, len(p.Routes))
	for i, config := range p.Routes {
		keys[i] = config.Key
	}
	return keys
}

// Routes lists every pipeline's routes, in order.
func (c Config) Routes() []route.Config {
	var routes []route.Config
	for _, pipeline := range c.Pipelines {
		routes = append(routes, pipeline.Routes...)
	}
	return routes
}

// AnchoredRoutes lists the keys of the routes that have something like a replication slot.
func (c Config) AnchoredRoutes() (keys []string) {
	for _, pipeline := range c.Pipelines {
		if pipeline.Source.Features().SlotPerRoute {
			keys = append(keys, pipeline.RouteKeys()...)
		}
	}
	return keys
}
