package daemon

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/matching"
	"github.com/relay/relay/internal/panics"
)

// holds registers every route of the config before anything is pruned, since
// two pipelines may reach one table by different URLs.
type holds struct {
	mutex   sync.Mutex
	matcher *matching.Matcher
	pending []config.Pipeline
}

func (h *holds) register(ctx context.Context) error {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	for ; len(h.pending) > 0; h.pending = h.pending[1:] {
		pipeline := h.pending[0]
		if source := pipeline.Source.Features().Retention; source != nil {
			pipeline = h.matcher.Pipeline(ctx, pipeline)
			err := pipeline.Unmatched
			if err == nil {
				err = source.Hold(ctx, pipeline.RouteKeys())
			}
			if err != nil {
				return fmt.Errorf("pipeline %s has not yet said which rows it needs: %w", pipeline.Name, err)
			}
		}
	}
	return nil
}

// janitor applies one pipeline's retention.
type janitor struct {
	holds  *holds
	prune  func(context.Context) (int64, string, error)
	await  func(context.Context) bool
	log    *slog.Logger
	pruned prometheus.Counter
	// obstacle is what last kept rows from being pruned, and when that began and was last logged.
	obstacle      string
	since, logged time.Time
}

func (d *Daemon) janitors(configuration config.Config) []*janitor {
	shared := &holds{matcher: d.matcher, pending: configuration.Pipelines}
	var janitors []*janitor
	for _, pipeline := range configuration.Pipelines {
		source := pipeline.Source.Features().Retention
		if source == nil {
			continue
		}
		if retention, prune := source.Pruner(); retention > 0 {
			janitors = append(janitors, &janitor{
				holds: shared, prune: prune,
				await: func(ctx context.Context) bool {
					return d.awaitTick(ctx, min(max(retention/4, time.Second), time.Minute), pipeline.Name)
				},
				log: d.log.With("pipeline", pipeline.Name), pruned: d.pruned.WithLabelValues(pipeline.Name),
			})
		}
	}
	return janitors
}

func (j *janitor) run(ctx context.Context) {
	for j.sweep(ctx); j.await(ctx); {
		j.sweep(ctx)
	}
}

func (j *janitor) sweep(ctx context.Context) {
	var rows int64
	var obstacle string
	err := panics.Catch(func() (err error) {
		if err = j.holds.register(ctx); err == nil {
			rows, obstacle, err = j.prune(ctx)
		}
		return err
	})
	j.pruned.Add(float64(rows))
	if obstacle != j.obstacle || rows > 0 {
		j.obstacle, j.since = obstacle, time.Now()
	}
	switch {
	case ctx.Err() != nil, time.Since(j.logged) < 10*time.Minute:
	case err != nil:
		j.logged = time.Now()
		j.log.Warn("cannot prune", "reason", err)
	case obstacle != "" && time.Since(j.since) > time.Minute:
		j.logged = time.Now()
		j.log.Warn("rows past their retention are kept for a route that has not passed them; "+
			"look for a stuck sink or a long transaction, or run `relay teardown` if the route is gone for good", "route", obstacle)
	}
}
