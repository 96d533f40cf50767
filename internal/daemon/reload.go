package daemon

import (
	"bytes"
	"context"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/matching"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/route"
)

// A change is taken up once two looks in a row have seen the same, since the file may be half written.
const lookEvery = 500 * time.Millisecond

// File is a config file that may change.
type File struct {
	Path     string
	Adapters config.Adapters
	// Loaded is the content that the daemon was made from, and Listen what that said.
	Loaded []byte
	Listen string
	// Hangups ask for it to be read at once.
	Hangups <-chan os.Signal
}

// supervisor starts and stops a daemon's routes as its config changes.
type supervisor struct {
	*Daemon
	running    sync.WaitGroup
	stopChores context.CancelFunc
	// stopping has the runners that have been told to stop, and may not have yet.
	stopping []*runner
}

func (s *supervisor) start(ctx context.Context, r *runner) {
	ctx, r.stop = context.WithCancel(ctx)
	s.running.Go(func() {
		defer close(r.stopped)
		r.Run(ctx)
	})
}

func (r *runner) hasStopped() bool {
	select {
	case <-r.stopped:
		return true
	default:
		return false
	}
}

func (s *supervisor) startChores(ctx context.Context) {
	ctx, s.stopChores = context.WithCancel(ctx)
	configuration := s.config
	for _, j := range s.janitors(configuration) {
		s.running.Go(func() { j.run(ctx) })
	}
	s.running.Go(func() {
		for s.awaitTick(ctx, time.Second, "pins") {
			panics.Log(s.log, "expiring saved checkpoints", func() { s.pins.tend(ctx, configuration, s.currentRoutes()) })
		}
	})
	s.running.Go(func() {
		panics.Restart(ctx, s.log, "looking for unused slots", func() { s.watchOrphans(ctx, configuration) })
	})
}

// watch returns when ctx ends.
func (s *supervisor) watch(ctx context.Context, file *File) {
	if file == nil {
		<-ctx.Done()
		return
	}
	factory := promauto.With(s.registry)
	valid := factory.NewGauge(prometheus.GaugeOpts{Name: "relay_config_valid", Help: "0 while the config file is refused and an earlier one is in force."})
	reloads := factory.NewCounterVec(prometheus.CounterOpts{Name: "relay_config_reloads_total", Help: "Times that the config file was read again, and was applied or refused."}, []string{"result"})
	applied, refused := reloads.WithLabelValues("applied"), reloads.WithLabelValues("refused")
	valid.Set(1)
	ticker := time.NewTicker(lookEvery)
	defer ticker.Stop()
	for tried, seen := file.Loaded, file.Loaded; ; {
		asked := false
		select {
		case <-ctx.Done():
			return
		case <-file.Hangups:
			asked = true
		case r := <-s.displaced:
			s.restart(ctx, r)
			continue
		case <-ticker.C:
		}
		content, err := config.ReadFile(file.Path)
		settled := bytes.Equal(content, seen)
		if seen = content; !asked && (!settled || bytes.Equal(content, tried)) {
			continue
		}
		var next config.Config
		if tried = content; err == nil {
			err = panics.Catch(func() (err error) {
				next, err = config.Parse(file.Path, content, file.Adapters, os.LookupEnv)
				return err
			})
		}
		if err != nil {
			valid.Set(0)
			s.refused.Store(true)
			refused.Inc()
			s.log.Error("the config was not reloaded, and the running one stays in force", "reason", err)
			continue
		}
		if next.Listen != file.Listen {
			s.log.Warn("a change of listen needs a restart")
		}
		s.apply(ctx, next)
		valid.Set(1)
		s.refused.Store(false)
		applied.Inc()
	}
}

// restart replaces a runner with one that finds its state as the latest config says. It ignores one that is stopping already.
func (s *supervisor) restart(ctx context.Context, old *runner) {
	at := slices.Index(s.routes, old)
	if at < 0 {
		return
	}
	old.stop()
	s.stopping = append(s.stopping, old)
	routes := slices.Clone(s.routes)
	for _, pipeline := range s.config.Pipelines {
		for _, settings := range pipeline.Routes {
			if settings.Name == old.config.Name {
				routes[at] = s.newRunner(pipeline, settings, slices.Concat(s.stopping, s.routes))
				s.start(ctx, routes[at])
			}
		}
	}
	s.mutex.Lock()
	s.routes = routes
	s.mutex.Unlock()
	s.log.Warn("the config gives this route's state to another of its routes, so this one starts again without it", "route", old.config.Name)
}

// apply leaves alone every route whose config is the same, or differs only in its tuning. A route that has
// not found its state yet starts again all the same, since it would go by the earlier config.
func (s *supervisor) apply(ctx context.Context, next config.Config) {
	s.host.Pool.Resize(next.InFlight)
	unchanged := map[string]*runner{}
	wanted := next.Routes()
	s.stopping = slices.DeleteFunc(slices.Clone(s.stopping), (*runner).hasStopped)
	for _, r := range s.routes {
		if r.key.Load() != nil && slices.ContainsFunc(wanted, func(settings route.Config) bool {
			return r.config.Name == settings.Name && r.config.Fingerprint == settings.Fingerprint
		}) {
			unchanged[r.config.Name] = r
		} else {
			r.stop()
			s.stopping = append(s.stopping, r)
		}
	}
	s.matcher = matching.New(next)
	earlier := slices.Concat(s.stopping, s.routes)
	var routes []*runner
	for _, pipeline := range next.Pipelines {
		for _, settings := range pipeline.Routes {
			r := unchanged[settings.Name]
			if r != nil {
				r.Tune(settings.Tuning)
			} else {
				r = s.newRunner(pipeline, settings, earlier)
				s.start(ctx, r)
			}
			routes = append(routes, r)
		}
	}
	started, stopped := len(routes)-len(unchanged), len(s.routes)-len(unchanged)
	s.mutex.Lock()
	s.config.Pipelines, s.routes = next.Pipelines, routes
	s.mutex.Unlock()
	s.stopChores()
	s.startChores(ctx)
	s.log.Info("reloaded the config", "routes", len(routes), "started", started, "stopped", stopped)
}
