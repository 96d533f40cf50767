// Package daemon runs a configuration: its routes, its pruning and its HTTP endpoints.
package daemon

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/matching"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/tracing"
)

// Daemon is one relay process.
type Daemon struct {
	// Version is for the status page. It is set before Run or Drain.
	Version string
	// ConfigPath and Shorthand, likewise, are a statuspage.Observation's.
	ConfigPath string
	Shorthand  bool

	log      *slog.Logger
	registry *prometheus.Registry
	host     *route.Host
	pruned   *prometheus.CounterVec
	pins     *pins

	mutex  sync.Mutex
	config config.Config
	// matcher finds the stored state of the config's routes.
	matcher *matching.Matcher
	// routes are those of the config, in its order.
	routes []*runner
	// refused is set while an earlier content of the config file is in force.
	refused atomic.Bool
	orphans atomic.Int64
	// displaced takes a runner whose key the latest config gives to another route.
	displaced chan *runner
}

// runner is a route with its own metrics, which go when it does.
type runner struct {
	*route.Route
	config   route.Config
	registry *prometheus.Registry
	stop     context.CancelFunc
	stopped  chan struct{}
	// key is set once the route's state has been found.
	key atomic.Pointer[string]
}

// New starts nothing.
func New(configuration config.Config, log *slog.Logger) *Daemon {
	d := &Daemon{config: configuration, log: log, registry: prometheus.NewRegistry(), host: route.NewHost(resilience.NewPool(configuration.InFlight))}
	d.registerMetrics()
	d.matcher, d.displaced = matching.New(configuration), make(chan *runner)
	for _, pipeline := range configuration.Pipelines {
		for _, settings := range pipeline.Routes {
			d.routes = append(d.routes, d.newRunner(pipeline, settings, nil))
		}
	}
	return d
}

func (d *Daemon) registerMetrics() {
	d.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	factory := promauto.With(d.registry)
	d.pruned = factory.NewCounterVec(prometheus.CounterOpts{Name: "relay_rows_pruned_total", Help: "Delivered rows that retention deleted."}, []string{"pipeline"})
	factory.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "relay_orphaned_slots", Help: "Replication slots of relay's that no route in the config owns and nobody is reading.",
	}, func() float64 { return float64(d.orphans.Load()) })
	d.pins = newPins(factory, d.log)
	ofPool := func(name, help string, read func(resilience.Usage) int) {
		factory.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 { return float64(read(d.host.Pool.Usage())) })
	}
	ofPool("relay_global_in_flight", "Calls that are open, over all routes.", func(u resilience.Usage) int { return u.Used })
	ofPool("relay_global_in_flight_limit", "The top-level limits.in_flight.", func(u resilience.Usage) int { return u.Size })
	ofPool("relay_global_in_flight_free", "Slots that are not in use, reserved or not.", func(u resilience.Usage) int { return max(0, u.Size-u.Used) })
	ofPool("relay_global_waiting_routes", "Routes that are waiting for a shared slot.", func(u resilience.Usage) int { return u.Waiting })
}

// startTracing comes before the routes start. A fault in its settings is no reason to hold events back.
func (d *Daemon) startTracing() *tracing.Tracer {
	var err error
	if d.host.Tracer, err = tracing.FromEnvironment(d.log, d.registry); err != nil {
		d.log.Error("tracing is off", "reason", err)
	} else if d.host.Tracer != nil {
		d.log.Info("tracing is on")
	}
	return d.host.Tracer
}

// newRunner takes the runners that were started earlier. If one of them has the new runner's key, the new runner asks the
// supervisor to stop it, and waits. The two have the same holder in the lease, which would not keep them apart.
func (d *Daemon) newRunner(pipeline config.Pipeline, settings route.Config, others []*runner) *runner {
	r := &runner{config: settings, registry: prometheus.NewRegistry(), stopped: make(chan struct{})}
	matcher := d.matcher
	settings.Match = func(ctx context.Context) (identity.Match, error) {
		result, err := matcher.Read(ctx, pipeline)
		if err != nil {
			return identity.Match{}, err
		}
		match := result.Matches[settings.Name]
		r.key.Store(&match.Key)
		for _, earlier := range others {
			if key := earlier.key.Load(); key != nil && *key == match.Key && ctx.Err() == nil {
				select {
				case d.displaced <- earlier:
				case <-earlier.stopped:
				}
				<-earlier.stopped
			}
		}
		others = nil
		return match, ctx.Err()
	}
	r.Route = route.New(settings, d.host, d.log, r.registry)
	return r
}

func (d *Daemon) currentRoutes() []*runner {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	return d.routes
}

// Run relays until ctx ends and every route has stopped cleanly. The file, if
// there is one, is where the config came from, and is watched for changes.
func (d *Daemon) Run(ctx context.Context, file *File) error {
	stopServing, err := d.serve(d.config.Listen != "")
	if err != nil {
		return err
	}
	defer stopServing()
	defer d.startTracing().Close()
	s := &supervisor{Daemon: d}
	for _, r := range d.routes {
		s.start(ctx, r)
	}
	s.startChores(ctx)
	s.watch(ctx, file)
	s.running.Wait()
	return nil
}

// Drain finishes the routes that it can, and returns the errors of the others.
func (d *Daemon) Drain(ctx context.Context) error {
	// A daemon with the same config may well be running, and have the port.
	stopServing, _ := d.serve(false)
	defer stopServing()
	defer d.startTracing().Close()
	failures := make([]error, len(d.routes))
	var running sync.WaitGroup
	for i, r := range d.routes {
		running.Go(func() {
			if err := r.Drain(ctx); err != nil {
				failures[i] = fmt.Errorf("%s: %w", r.config.Name, err)
			}
		})
	}
	running.Go(func() { admin.ReportOrphans(ctx, d.matcher.Config(ctx), d.host.Holder, d.log) })
	running.Wait()
	d.pins.tend(ctx, d.config, d.routes)
	for _, j := range d.janitors(d.config) {
		j.sweep(ctx)
	}
	return errors.Join(failures...)
}

// awaitTick waits for this host's turn at a periodic task, and reports false if ctx ends first.
func (d *Daemon) awaitTick(ctx context.Context, period time.Duration, task string) bool {
	return backoff.Sleep(ctx, time.Until(resilience.NextTick(time.Now(), period, d.host.Name+task)))
}
