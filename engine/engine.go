// Package engine runs relay inside a Go program. It is the daemon of `relay run` with Go values in
// place of the config file, and with the operator's commands as methods. docs/guides/embedding.md is its manual.
//
// An engine handles no signal, opens no port and registers nothing globally, so a program may have several.
// This package links no database or broker client. A program links those of the sources and sinks that it imports.
package engine

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/http"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"

	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/daemon"
	"github.com/relay/relay/internal/spec"
)

// ErrRunning is what Run and Drain return while another call of either is in progress on the same Engine.
var ErrRunning = errors.New("this engine is running already; wait for Run or Drain to return")

// Engine is one instance of relay. Any goroutine may call its methods.
//
// A route is named "pipeline/sink". The methods that act on routes work on their stored state, so
// they need no Run in this process, and they affect whichever instance leads the route.
type Engine struct {
	config  spec.Config
	options daemon.Options
	client  *admin.Client

	mutex sync.Mutex
	// daemon is that of the latest Run or Drain. Before the first, it is the one that they will use.
	daemon          *daemon.Daemon
	hasRun, running bool
}

// New checks a config, and connects to nothing. The error joins a *relay.ConfigError for each mistake.
func New(config Config) (*Engine, error) {
	built, err := config.build()
	if err != nil {
		return nil, err
	}
	options := daemon.Options{Log: cmp.Or(config.Log, slog.Default()), Tracing: config.Tracing, Version: config.Version}
	return &Engine{config: built, options: options, client: admin.NewClient(built, options.Log), daemon: daemon.New(built, options)}, nil
}

// Run relays events until ctx ends. It then finishes the calls in flight, stores the checkpoints, gives up
// its leases and returns nil. It retries a database or a sink that is down, and stands by for a route
// that another instance leads. A route that has halted shows in Status, in the log and at /readyz.
func (e *Engine) Run(ctx context.Context) error {
	return e.withDaemon(func(d *daemon.Daemon) error {
		d.Run(ctx)
		return nil
	})
}

// Drain returns nil once every event that was committed before the call is delivered or parked, and checkpointed.
// If another instance leads a route, Drain waits for that instance. It finishes the routes that it can, and
// returns the errors of those that are halted or paused. It retries an outage until ctx ends.
func (e *Engine) Drain(ctx context.Context) error {
	return e.withDaemon(func(d *daemon.Daemon) error { return d.Drain(ctx) })
}

func (e *Engine) withDaemon(work func(*daemon.Daemon) error) error {
	e.mutex.Lock()
	if e.running {
		e.mutex.Unlock()
		return ErrRunning
	}
	if e.hasRun {
		e.daemon = daemon.New(e.config, e.options)
	}
	e.hasRun = true
	e.running = true
	e.mutex.Unlock()
	defer func() {
		e.mutex.Lock()
		defer e.mutex.Unlock()
		e.running = false
	}()
	return work(e.latestDaemon())
}

func (e *Engine) latestDaemon() *daemon.Daemon {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	return e.daemon
}

// Handler serves the status page at /, and /metrics, /healthz and /readyz. It is read-only and has
// no authentication. To serve it under another path, wrap it in http.StripPrefix.
func (e *Engine) Handler() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { e.latestDaemon().ServeHTTP(w, r) })
}

// Metrics gathers relay's own metrics, without those of the Go runtime, so prometheus.Gatherers
// can merge them with a program's. Counters start from zero with each Run or Drain.
func (e *Engine) Metrics() prometheus.Gatherer {
	return prometheus.GathererFunc(func() ([]*dto.MetricFamily, error) { return e.latestDaemon().Gather() })
}
