// Package admin holds all that an operator can do to a config's routes. A Client's methods return values and print
// nothing. None needs a running daemon: they work on the routes' stores, and a leader reacts to what they store.
//
// An action that cannot be undone has two steps. A Plan method changes nothing and describes the effect, and the
// plan's Apply makes the change.
//
// Savepoints and unfinished replays are stored alike; see Pin.
package admin

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/user"
	"slices"
	"strings"

	"github.com/relay/relay/internal/matching"
	"github.com/relay/relay/internal/spec"
)

// Client acts on the routes of one config. It keeps no connection between calls, and any goroutine may use it.
type Client struct {
	// config is as it was parsed, so a renamed route does not have its key yet. Each call finds the keys again.
	config spec.Config
	log    *slog.Logger
}

// NewClient does not connect. The client logs warnings that do not fail a call.
func NewClient(configuration spec.Config, log *slog.Logger) *Client {
	return &Client{config: configuration, log: log}
}

// RouteNames lists the config's routes, each as "pipeline/sink".
func (c *Client) RouteNames() []string {
	var names []string
	for _, pipeline := range c.config.Pipelines {
		names = append(names, pipeline.RouteNames()...)
	}
	return names
}

func (c *Client) hasRoute(name string) bool { return slices.Contains(c.RouteNames(), name) }

// matchAll returns the config with each route's key, or with Unmatched set in a pipeline whose store cannot be read.
func (c *Client) matchAll(ctx context.Context) spec.Config {
	return matching.New(c.config).Config(ctx)
}

// findRoute matches only the route's own pipeline, so that another pipeline's database cannot hold the call up.
func (c *Client) findRoute(ctx context.Context, name string) (*storedRoute, spec.Pipeline, error) {
	for _, pipeline := range c.config.Pipelines {
		if at := slices.Index(pipeline.RouteNames(), name); at >= 0 {
			pipeline = matching.New(c.config).Pipeline(ctx, pipeline)
			return c.newRoute(pipeline, pipeline.Routes[at]), pipeline, nil
		}
	}
	return nil, spec.Pipeline{}, Usagef("no route %q; the routes are %s", name, strings.Join(c.RouteNames(), ", "))
}

// loadRoute finds a route and loads its record and its pins.
func (c *Client) loadRoute(ctx context.Context, name string) (*storedRoute, error) {
	r, _, err := c.findRoute(ctx, name)
	if err != nil {
		return nil, err
	}
	return r, r.load(ctx)
}

// findRoutes returns the named routes, or all routes if there are no names.
func (c *Client) findRoutes(ctx context.Context, names []string) ([]*storedRoute, error) {
	if len(names) == 0 {
		return c.routesOf(c.matchAll(ctx)), nil
	}
	var routes []*storedRoute
	for _, name := range names {
		r, _, err := c.findRoute(ctx, name)
		if err != nil {
			return nil, err
		}
		routes = append(routes, r)
	}
	return routes, nil
}

func (c *Client) routesOf(matched spec.Config) []*storedRoute {
	var routes []*storedRoute
	for _, pipeline := range matched.Pipelines {
		for _, settings := range pipeline.Routes {
			routes = append(routes, c.newRoute(pipeline, settings))
		}
	}
	return routes
}

// findRouteOrReplay also takes "ROUTE@REPLAY". A replay is stored like a route, so it can be paused and have parked events.
func (c *Client) findRouteOrReplay(ctx context.Context, name string) (*storedRoute, error) {
	routeName, replayName, isReplay := strings.Cut(name, "@")
	r, _, err := c.findRoute(ctx, routeName)
	if err != nil {
		return nil, err
	}
	if !isReplay {
		return r, r.unmatched
	}
	if err := r.load(ctx); err != nil {
		return nil, err
	}
	pin, found := r.findPin(replayName)
	if !found || !pin.isReplay() {
		return nil, Usagef("%s has no unfinished replay %q; see `relay checkpoint list`", routeName, replayName)
	}
	return r.withName(name, pin.key), nil
}

// possibleOwners returns the pipeline of a route that may be gone from the config, or all pipelines if that one is gone too.
func (c *Client) possibleOwners(routeName string) []spec.Pipeline {
	for _, pipeline := range c.config.Pipelines {
		if strings.HasPrefix(routeName, pipeline.Name+"/") {
			return []spec.Pipeline{pipeline}
		}
	}
	return c.config.Pipelines
}

func (c *Client) nothingStored(name string) error {
	return Usagef("nothing is stored for a route %q; the config's routes are %s", name, strings.Join(c.RouteNames(), ", "))
}

// unmatchedError joins the errors of the pipelines whose stores could not be read.
func unmatchedError(matched spec.Config) error {
	var failures []error
	for _, pipeline := range matched.Pipelines {
		if pipeline.Unmatched != nil {
			failures = append(failures, fmt.Errorf("%s: %w", pipeline.Name, pipeline.Unmatched))
		}
	}
	return errors.Join(failures...)
}

// operator returns "user@host" as the operating system gives them. It is a label, and proves nothing.
func operator() string {
	name := os.Getenv("SUDO_USER")
	if current, err := user.Current(); err == nil && name == "" {
		name = current.Username
	}
	host, _ := os.Hostname() // The user's name alone is still useful.
	return fmt.Sprintf("%.64s@%.64s", name, host)
}
