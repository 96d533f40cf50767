package daemon

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/matching"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/spec"
)

// runner is a route with a registry of its own, so that a reload can remove the route's metrics along with the route.
type runner struct {
	route    *route.Route
	config   route.Config
	registry *prometheus.Registry
	stop     context.CancelFunc
	stopped  chan struct{}
	// key is set once the route's state has been found.
	key atomic.Pointer[string]
}

// newRunner takes the runners that were started earlier. If one of them has the new runner's key, the new runner asks the
// supervisor to stop it, and waits. The two have the same holder in the lease, which would not keep them apart.
func (d *Daemon) newRunner(matcher *matching.Matcher, pipeline spec.Pipeline, settings route.Config, earlier []*runner) *runner {
	r := &runner{config: settings, registry: prometheus.NewRegistry(), stopped: make(chan struct{})}
	settings.Match = func(ctx context.Context) (identity.Match, error) {
		result, err := matcher.Read(ctx, pipeline)
		if err != nil {
			return identity.Match{}, err
		}
		match := result.Matches[settings.Name]
		r.key.Store(&match.Key)
		for _, other := range earlier {
			if key := other.key.Load(); key != nil && *key == match.Key && ctx.Err() == nil {
				select {
				case d.displaced <- other:
				case <-other.stopped:
				}
				<-other.stopped
			}
		}
		earlier = nil // Frees the stopped runners.
		return match, ctx.Err()
	}
	r.route = route.New(settings, d.host, d.log, r.registry)
	return r
}

func (r *runner) hasStopped() bool {
	select {
	case <-r.stopped:
		return true
	default:
		return false
	}
}

// supervisor starts and stops a daemon's routes and background tasks as its config changes. Only the goroutine of Run uses it.
type supervisor struct {
	daemon    *Daemon
	running   sync.WaitGroup
	stopTasks context.CancelFunc
	// stopping has the runners that have been told to stop, and may not have yet.
	stopping []*runner
}

func (s *supervisor) run(ctx context.Context) {
	for _, r := range s.daemon.current.Load().runners {
		s.start(ctx, r)
	}
	s.startTasks(ctx)
	for {
		select {
		case <-ctx.Done():
			s.running.Wait()
			return
		case r := <-s.daemon.displaced:
			s.restart(ctx, r)
		case next := <-s.daemon.reloads:
			s.apply(ctx, next)
			s.daemon.reloaded <- struct{}{}
		}
	}
}

func (s *supervisor) start(ctx context.Context, r *runner) {
	ctx, r.stop = context.WithCancel(ctx)
	s.running.Go(func() {
		defer close(r.stopped)
		r.route.Run(ctx)
	})
}

func (s *supervisor) stop(r *runner) {
	r.stop()
	s.stopping = append(s.stopping, r)
}

// startTasks starts the background tasks of the current config.
func (s *supervisor) startTasks(ctx context.Context) {
	ctx, s.stopTasks = context.WithCancel(ctx)
	d := s.daemon
	set := d.current.Load()
	for _, p := range d.pruners(set) {
		s.running.Go(func() {
			p.pruneOnce(ctx)
			for d.awaitTick(ctx, p.period, p.pipeline) {
				p.pruneOnce(ctx)
			}
		})
	}
	s.running.Go(func() {
		for d.awaitTick(ctx, time.Second, "pins") {
			panics.Log(d.log, "expiring saved checkpoints", func() { d.pins.refresh(ctx, d.current.Load()) })
		}
	})
	s.running.Go(func() {
		panics.Restart(ctx, d.log, "looking for unused slots", func() { d.watchOrphans(ctx, set.config) })
	})
}

func (d *Daemon) watchOrphans(ctx context.Context, config spec.Config) {
	for {
		count := admin.ReportOrphans(ctx, matching.New(config).Config(ctx), d.host.Holder, d.log)
		if ctx.Err() == nil {
			d.orphans.Store(int64(count))
		}
		if !d.awaitTick(ctx, 10*time.Minute, "orphans") {
			return
		}
	}
}

// restart replaces a runner with one that finds its state as the latest config says. It ignores one that is stopping already.
func (s *supervisor) restart(ctx context.Context, old *runner) {
	set := s.daemon.current.Load()
	if !slices.Contains(set.runners, old) {
		return
	}
	s.replace(ctx, set.config, set.matcher, func(r *runner) bool { return r != old })
	s.daemon.log.Warn("the config gives this route's state to another of its routes, so this one starts again without it",
		"route", old.config.Name)
}

// apply leaves alone every route whose config is the same, or differs only in its tuning. A route that has
// not found its state yet starts again all the same, since it would go by the earlier config.
func (s *supervisor) apply(ctx context.Context, next spec.Config) {
	s.daemon.host.Pool.Resize(next.InFlight)
	fingerprints := map[string]string{}
	for _, settings := range next.Routes() {
		fingerprints[settings.Name] = settings.Fingerprint
	}
	started, stopped := s.replace(ctx, next, matching.New(next), func(r *runner) bool {
		return r.key.Load() != nil && r.config.Fingerprint == fingerprints[r.config.Name]
	})
	s.stopTasks()
	s.startTasks(ctx)
	s.daemon.log.Info("reloaded the config", "routes", len(fingerprints), "started", started, "stopped", stopped)
}

// replace makes a config current. It stops the runners that are not to be kept, and starts one for each route that then has none.
func (s *supervisor) replace(
	ctx context.Context, config spec.Config, matcher *matching.Matcher, keep func(*runner) bool,
) (started, stopped int) {
	old := s.daemon.current.Load().runners
	s.stopping = slices.DeleteFunc(s.stopping, (*runner).hasStopped)
	kept := map[string]*runner{}
	for _, r := range old {
		if keep(r) {
			kept[r.config.Name] = r
		} else {
			s.stop(r)
		}
	}
	earlier := slices.Concat(s.stopping, old)
	next := &routeSet{config: config, matcher: matcher}
	for _, pipeline := range config.Pipelines {
		for _, settings := range pipeline.Routes {
			r := kept[settings.Name]
			if r != nil {
				r.route.Tune(settings.Tuning)
			} else {
				r = s.daemon.newRunner(matcher, pipeline, settings, earlier)
				s.start(ctx, r)
			}
			next.runners = append(next.runners, r)
		}
	}
	s.daemon.current.Store(next)
	return len(next.runners) - len(kept), len(old) - len(kept)
}
