package daemon

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/time/rate"

	"github.com/relay/relay/internal/matching"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/spec"
)

// holds tells every source of the config which routes need its events. That comes before
// any pipeline is pruned, since two pipelines may reach one table by different URLs.
type holds struct {
	mutex   sync.Mutex
	matcher *matching.Matcher
	pending []spec.Pipeline
}

// register carries on from the pipeline at which it last failed.
func (h *holds) register(ctx context.Context) error {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	for len(h.pending) > 0 {
		if err := h.hold(ctx, h.pending[0]); err != nil {
			return fmt.Errorf("pipeline %s has not yet said which rows it needs: %w", h.pending[0].Name, err)
		}
		h.pending = h.pending[1:]
	}
	return nil
}

func (h *holds) hold(ctx context.Context, pipeline spec.Pipeline) error {
	retention := pipeline.Source.Features().Retention
	if retention == nil {
		return nil
	}
	matched := h.matcher.Pipeline(ctx, pipeline)
	if matched.Unmatched != nil {
		return matched.Unmatched
	}
	return retention.Hold(ctx, matched.RouteKeys())
}

// pruner applies one pipeline's retention.
type pruner struct {
	pipeline string
	period   time.Duration
	holds    *holds
	prune    func(context.Context) (rows int64, holder string, err error)
	pruned   prometheus.Counter
	log      *slog.Logger
	warnings rate.Sometimes
	// holder is the route that has kept all rows from being pruned since heldSince.
	holder    string
	heldSince time.Time
}

// pruners returns one for each pipeline that has a retention.
func (d *Daemon) pruners(set *routeSet) (pruners []*pruner) {
	shared := &holds{matcher: set.matcher, pending: set.config.Pipelines}
	for _, pipeline := range set.config.Pipelines {
		source := pipeline.Source.Features().Retention
		if source == nil {
			continue
		}
		if retention, prune := source.Pruner(); retention > 0 {
			pruners = append(pruners, &pruner{
				pipeline: pipeline.Name,
				period:   min(max(retention/4, time.Second), time.Minute),
				holds:    shared,
				prune:    prune,
				pruned:   d.pruned.WithLabelValues(pipeline.Name),
				log:      d.log.With("pipeline", pipeline.Name),
				warnings: rate.Sometimes{Interval: 10 * time.Minute},
			})
		}
	}
	return pruners
}

func (p *pruner) pruneOnce(ctx context.Context) {
	var rows int64
	var holder string
	err := panics.Catch(func() error {
		err := p.holds.register(ctx)
		if err == nil {
			rows, holder, err = p.prune(ctx)
		}
		return err
	})
	p.pruned.Add(float64(rows))
	if holder != p.holder || rows > 0 {
		p.holder = holder
		p.heldSince = time.Now()
	}
	switch {
	case ctx.Err() != nil:
	case err != nil:
		p.warnings.Do(func() { p.log.Warn("cannot prune", "reason", err) })
	case holder != "" && time.Since(p.heldSince) > time.Minute:
		p.warnings.Do(func() {
			p.log.Warn("rows past their retention are kept for a route that has not passed them; "+
				"look for a stuck sink or a long transaction, or run `relay teardown` if the route is gone for good", "route", holder)
		})
	}
}
