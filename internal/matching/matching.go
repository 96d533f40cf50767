// Package matching finds the stored state of a config's routes, which a rename may have left under another key.
package matching

import (
	"context"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/spec"
)

// pipelinesAtOnce keeps a large config from flooding a database with connections.
const pipelinesAtOnce = 8

// Result is what one reading of a pipeline's store shows.
type Result struct {
	// Stored has every route in the store, and Matches the config's routes that are known to use it, by name.
	Stored  []identity.Stored
	Matches map[string]identity.Match
}

// Read matches a pipeline's routes with its store. It also looks up any further names, and changes nothing.
func Read(ctx context.Context, configuration spec.Config, pipeline spec.Pipeline, names ...string) (Result, error) {
	if len(pipeline.Routes) == 0 {
		return Result{}, nil
	}
	var routes []identity.Naming
	var others []string
	for _, each := range configuration.Pipelines {
		for _, settings := range each.Routes {
			if each.StoreID == pipeline.StoreID {
				routes = append(routes, settings.Naming())
				names = append(names, settings.Name)
			} else {
				others = append(others, settings.Name)
			}
		}
	}
	store := pipeline.Source.Store(pipeline.Routes[0].Name)
	defer store.Close()
	entries, err := store.List(ctx, names...)
	if err != nil {
		return Result{}, err
	}
	result := Result{Stored: identity.Read(entries), Matches: map[string]identity.Match{}}
	for i, match := range identity.MatchAll(routes, others, result.Stored) {
		result.Matches[routes[i].Name] = match
	}
	return result, nil
}

// Matcher reads each store once, so that all the routes of a config act on the same matches.
type Matcher struct {
	configuration spec.Config
	// readings are by spec.Pipeline.StoreID.
	readings map[string]*reading
}

type reading struct {
	mutex  sync.Mutex
	result *Result
}

// New does not connect.
func New(configuration spec.Config) *Matcher {
	m := &Matcher{configuration: configuration, readings: map[string]*reading{}}
	for _, pipeline := range configuration.Pipelines {
		m.readings[pipeline.StoreID] = &reading{}
	}
	return m
}

// Read calls the function Read until that has succeeded once, and then returns the same result. Any goroutine may call it.
func (m *Matcher) Read(ctx context.Context, pipeline spec.Pipeline) (Result, error) {
	r := m.readings[pipeline.StoreID]
	r.mutex.Lock()
	known := r.result
	r.mutex.Unlock()
	if known != nil {
		return *known, nil
	}
	// Callers do not wait for each other, since each may wait long for a database that is down.
	result, err := Read(ctx, m.configuration, pipeline)
	if err != nil {
		return result, err
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.result == nil {
		r.result = &result
	}
	return *r.result, nil
}

// Pipeline returns a copy in which each route has its key and store, or else in which Unmatched is set.
func (m *Matcher) Pipeline(ctx context.Context, pipeline spec.Pipeline) spec.Pipeline {
	var result Result
	err := panics.Catch(func() (err error) {
		result, err = m.Read(ctx, pipeline)
		return err
	})
	pipeline.Unmatched = err
	if err != nil {
		return pipeline
	}
	pipeline.Routes = slices.Clone(pipeline.Routes)
	for i, settings := range pipeline.Routes {
		pipeline.Routes[i] = settings.WithMatch(result.Matches[settings.Name])
	}
	return pipeline
}

// Config returns a copy of the config in which each pipeline is the result of Pipeline.
func (m *Matcher) Config(ctx context.Context) spec.Config {
	matched := m.configuration
	matched.Pipelines = slices.Clone(matched.Pipelines)
	var reading errgroup.Group
	reading.SetLimit(pipelinesAtOnce)
	for i, pipeline := range matched.Pipelines {
		reading.Go(func() error {
			matched.Pipelines[i] = m.Pipeline(ctx, pipeline)
			return nil
		})
	}
	_ = reading.Wait() // A failure is in its pipeline.
	return matched
}
