// Package daemon runs a config: its routes, and the background tasks that prune events, expire savepoints and
// look for unused slots. `relay run` and package engine both use it. It reads no file, handles no signal and opens no port.
package daemon

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/matching"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/spec"
	"github.com/relay/relay/internal/statuspage"
	"github.com/relay/relay/internal/tracing"
)

// Options are a daemon's settings that no reload changes.
type Options struct {
	Log *slog.Logger
	// Tracing exports spans if the OTEL_ environment variables ask for that.
	Tracing bool
	// Version, ConfigPath and Shorthand are for the status page; see statuspage.Observation.
	Version    string
	ConfigPath string
	Shorthand  bool
}

// Daemon is one instance of relay. It serves one call of Run or Drain.
type Daemon struct {
	// Registry has the metrics that belong to no route. The caller may add its own.
	Registry *prometheus.Registry
	// ConfigRefused is for the status page. The caller sets it while it cannot apply a changed config file.
	ConfigRefused atomic.Bool

	options Options
	log     *slog.Logger
	host    *route.Host
	mux     *http.ServeMux
	page    *statuspage.Page
	pruned  *prometheus.CounterVec
	pins    *pins
	orphans atomic.Int64

	// current is replaced only by the goroutine of Run.
	current atomic.Pointer[routeSet]
	// Run receives a config from reloads, and sends to reloaded once it has applied that config.
	reloads  chan spec.Config
	reloaded chan struct{}
	// displaced tells Run of a runner whose key the latest config gives to another route.
	displaced chan *runner
}

// routeSet is a config with a runner for each of its routes, in order. It does not change once it is current.
type routeSet struct {
	config spec.Config
	// matcher finds the stored state of the config's routes.
	matcher *matching.Matcher
	runners []*runner
}

// New starts nothing.
func New(config spec.Config, options Options) *Daemon {
	d := &Daemon{
		Registry:  prometheus.NewRegistry(),
		options:   options,
		log:       options.Log,
		host:      route.NewHost(resilience.NewPool(config.InFlight)),
		reloads:   make(chan spec.Config),
		reloaded:  make(chan struct{}),
		displaced: make(chan *runner),
	}
	d.registerMetrics()
	d.registerEndpoints()
	set := &routeSet{config: config, matcher: matching.New(config)}
	for _, pipeline := range config.Pipelines {
		for _, settings := range pipeline.Routes {
			set.runners = append(set.runners, d.newRunner(set.matcher, pipeline, settings, nil))
		}
	}
	d.current.Store(set)
	return d
}

func (d *Daemon) registerMetrics() {
	factory := promauto.With(d.Registry)
	d.pins = newPins(factory, d.log)
	d.pruned = factory.NewCounterVec(prometheus.CounterOpts{
		Name: "relay_rows_pruned_total", Help: "Delivered rows that retention deleted.",
	}, []string{"pipeline"})
	factory.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "relay_orphaned_slots", Help: "Replication slots of relay's that no route in the config owns and nobody is reading.",
	}, func() float64 { return float64(d.orphans.Load()) })
	ofPool := func(name, help string, read func(resilience.Usage) int) {
		factory.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 { return float64(read(d.host.Pool.Usage())) })
	}
	ofPool("relay_global_in_flight", "Calls that are open, over all routes.", func(u resilience.Usage) int { return u.Used })
	ofPool("relay_global_in_flight_limit", "The top-level limits.in_flight.", func(u resilience.Usage) int { return u.Size })
	ofPool("relay_global_in_flight_free", "Slots that are not in use, reserved or not.",
		func(u resilience.Usage) int { return max(0, u.Size-u.Used) })
	ofPool("relay_global_waiting_routes", "Routes that are waiting for a shared slot.", func(u resilience.Usage) int { return u.Waiting })
}

// Run relays until ctx ends and every route has stopped cleanly.
func (d *Daemon) Run(ctx context.Context) {
	stop := d.startMonitoring()
	defer stop()
	(&supervisor{daemon: d}).run(ctx)
}

// Reload makes Run change to another config. It returns once that is done, or when ctx ends. One goroutine at a time may call it.
func (d *Daemon) Reload(ctx context.Context, next spec.Config) {
	select {
	case d.reloads <- next:
		<-d.reloaded
	case <-ctx.Done():
	}
}

// Drain finishes the routes that it can, and returns the errors of the others. It runs each background task once.
func (d *Daemon) Drain(ctx context.Context) error {
	stop := d.startMonitoring()
	defer stop()
	set := d.current.Load()
	failures := make([]error, len(set.runners))
	var running sync.WaitGroup
	for i, r := range set.runners {
		running.Go(func() {
			if err := r.route.Drain(ctx); err != nil {
				failures[i] = fmt.Errorf("%s: %w", r.config.Name, err)
			}
		})
	}
	running.Go(func() { admin.ReportOrphans(ctx, set.matcher.Config(ctx), d.host.Holder, d.log) })
	running.Wait()
	d.pins.refresh(ctx, set)
	for _, p := range d.pruners(set) {
		p.pruneOnce(ctx)
	}
	return errors.Join(failures...)
}

// startMonitoring starts tracing and the status page's plots, before any route runs.
func (d *Daemon) startMonitoring() (stop func()) {
	if d.options.Tracing {
		tracer, err := tracing.FromEnvironment(d.log, d.Registry)
		if err != nil {
			d.log.Error("tracing is off", "reason", err) // That is no reason to hold events back.
		} else if tracer != nil {
			d.log.Info("tracing is on")
		}
		d.host.Tracer = tracer
	}
	ctx, cancel := context.WithCancel(context.Background())
	var sampling sync.WaitGroup
	sampling.Go(func() { d.samplePage(ctx) })
	return func() {
		cancel()
		sampling.Wait()
		d.host.Tracer.Close()
	}
}

// awaitTick waits until a periodic task is next due, and reports false if ctx ends first. The time has an offset
// derived from the hostname, so that instances do not run the task at the same moment.
func (d *Daemon) awaitTick(ctx context.Context, period time.Duration, task string) bool {
	return backoff.Sleep(ctx, time.Until(resilience.NextTick(time.Now(), period, d.host.Name+task)))
}
