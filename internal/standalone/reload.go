package standalone

import (
	"bytes"
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/daemon"
	"github.com/relay/relay/internal/panics"
)

// A change is applied once two polls in a row have read the same content, since the file may be half written.
const pollEvery = 500 * time.Millisecond

// reloader gives a daemon a new config when the config file, or a file that it names, has changed.
type reloader struct {
	daemon  *daemon.Daemon
	options Options
	secrets secretWatch
	// origin is that of the config in force, and listen is what the file said at the start.
	origin config.Origin
	listen string

	// lastRead is the config file's content at the last poll, and lastTried the last that was applied or refused.
	lastRead, lastTried []byte
	// refusedWith has the secrets with which that content was refused. It is tried again when one of them changes.
	refusedWith config.Secrets

	// The metrics exist only if there is a config file.
	valid            prometheus.Gauge
	applied, refused prometheus.Counter
}

func newReloader(d *daemon.Daemon, file config.File, options Options) *reloader {
	r := &reloader{
		daemon: d, options: options, secrets: secretWatch{log: options.Log},
		origin: file.Origin, listen: file.Listen, lastRead: file.Text, lastTried: file.Text,
	}
	if options.Path == "" {
		return r
	}
	factory := promauto.With(d.Registry)
	r.valid = factory.NewGauge(prometheus.GaugeOpts{
		Name: "relay_config_valid", Help: "0 while the config file is refused and an earlier one is in force.",
	})
	r.valid.Set(1)
	reloads := factory.NewCounterVec(prometheus.CounterOpts{
		Name: "relay_config_reloads_total", Help: "Times that the config file was read again, and was applied or refused.",
	}, []string{"result"})
	r.applied = reloads.WithLabelValues("applied")
	r.refused = reloads.WithLabelValues("refused")
	return r
}

// run returns when ctx ends.
func (r *reloader) run(ctx context.Context) {
	ticker := time.NewTicker(pollEvery)
	defer ticker.Stop()
	for {
		atOnce := false
		select {
		case <-ctx.Done():
			return
		case <-r.options.Hangups:
			atOnce = true
		case <-ticker.C:
		}
		if next, changed := r.secrets.poll(r.origin, atOnce); changed {
			r.apply(ctx, next)
		}
		if r.options.Path != "" {
			r.pollFile(ctx, atOnce)
		}
	}
}

func (r *reloader) apply(ctx context.Context, next config.File) {
	r.daemon.Reload(ctx, next.Config)
	r.origin = next.Origin
}

func (r *reloader) pollFile(ctx context.Context, atOnce bool) {
	content, err := config.ReadFile(r.options.Path)
	settled := bytes.Equal(content, r.lastRead)
	r.lastRead = content
	isNew := !bytes.Equal(content, r.lastTried) || len(r.refusedWith.Changed()) > 0
	if due := atOnce || settled && isNew; !due {
		return
	}
	r.lastTried = content
	var next config.File
	if err == nil {
		next, err = catchParse(r.origin.WithText, content)
	}
	if err != nil {
		r.refusedWith = next.Origin.Secrets
		r.valid.Set(0)
		r.daemon.ConfigRefused.Store(true)
		r.refused.Inc()
		r.options.Log.Error("the config was not reloaded, and the running one stays in force", "reason", err)
		return
	}
	if next.Listen != r.listen {
		r.options.Log.Warn("a change of listen needs a restart")
	}
	r.apply(ctx, next)
	r.refusedWith = nil
	r.valid.Set(1)
	r.daemon.ConfigRefused.Store(false)
	r.applied.Inc()
}

// catchParse keeps a panic in an adapter's constructor from ending the routes that are running.
func catchParse[Input any](parse func(Input) (config.File, error), input Input) (next config.File, err error) {
	err = panics.Catch(func() error {
		next, err = parse(input)
		return err
	})
	return next, err
}
