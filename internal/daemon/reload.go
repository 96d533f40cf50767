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
	Path string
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

// watch follows the config file, if there is one, and the files that the config in force names. It returns when ctx ends.
func (s *supervisor) watch(ctx context.Context, file *File) {
	var edits *fileWatch
	var hangups <-chan os.Signal
	if file != nil {
		edits, hangups = s.watchFile(file), file.Hangups
	}
	secrets := &secretWatch{log: s.log}
	ticker := time.NewTicker(lookEvery)
	defer ticker.Stop()
	for {
		asked := false
		select {
		case <-ctx.Done():
			return
		case <-hangups:
			asked = true
		case r := <-s.displaced:
			s.restart(ctx, r)
			continue
		case <-ticker.C:
		}
		if next, changed := secrets.look(s.config.Origin, asked); changed {
			s.apply(ctx, next)
		}
		if edits != nil {
			s.lookAtFile(ctx, edits, asked)
		}
	}
}

// fileWatch is what the supervisor remembers of the config file.
type fileWatch struct {
	*File
	// seen is the content at the last look, and tried the last that was applied or refused.
	seen, tried []byte
	// refusedWith has the secrets with which that content was refused. It is tried again when one of them changes.
	refusedWith      config.Secrets
	valid            prometheus.Gauge
	applied, refused prometheus.Counter
}

func (s *supervisor) watchFile(file *File) *fileWatch {
	factory := promauto.With(s.registry)
	valid := factory.NewGauge(prometheus.GaugeOpts{Name: "relay_config_valid", Help: "0 while the config file is refused and an earlier one is in force."})
	reloads := factory.NewCounterVec(prometheus.CounterOpts{Name: "relay_config_reloads_total", Help: "Times that the config file was read again, and was applied or refused."}, []string{"result"})
	valid.Set(1)
	return &fileWatch{
		File: file, seen: file.Loaded, tried: file.Loaded,
		valid: valid, applied: reloads.WithLabelValues("applied"), refused: reloads.WithLabelValues("refused"),
	}
}

func (s *supervisor) lookAtFile(ctx context.Context, w *fileWatch, asked bool) {
	content, err := config.ReadFile(w.Path)
	settled := bytes.Equal(content, w.seen)
	w.seen = content
	if !asked && (!settled || bytes.Equal(content, w.tried) && len(w.refusedWith.Changed()) == 0) {
		return
	}
	var next config.Config
	if w.tried = content; err == nil {
		err = panics.Catch(func() (err error) {
			next, err = s.config.Origin.WithText(content)
			return err
		})
	}
	if w.refusedWith = nil; err != nil {
		w.refusedWith = next.Origin.Secrets
		w.valid.Set(0)
		s.refused.Store(true)
		w.refused.Inc()
		s.log.Error("the config was not reloaded, and the running one stays in force", "reason", err)
		return
	}
	if next.Listen != w.Listen {
		s.log.Warn("a change of listen needs a restart")
	}
	s.apply(ctx, next)
	w.valid.Set(1)
	s.refused.Store(false)
	w.applied.Inc()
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
	s.config.Pipelines, s.config.Origin, s.routes = next.Pipelines, next.Origin, routes
	s.mutex.Unlock()
	s.stopChores()
	s.startChores(ctx)
	s.log.Info("reloaded the config", "routes", len(routes), "started", started, "stopped", stopped)
}
