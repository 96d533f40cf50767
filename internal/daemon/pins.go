package daemon

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/route"
)

// costsEvery is how often the source is asked what unchanged pins cost.
const costsEvery = 15 * time.Second

// pins drops the saved checkpoints and interrupted replays that have expired, and shows
// what the others cost. It learns of them from the routes' notes, so none costs nothing.
type pins struct {
	log                   *slog.Logger
	bytes, rows, lifetime *prometheus.GaugeVec

	mutex  sync.Mutex
	tended map[string]tending
}

// tending is what a route's notes listed when it was last looked at, and when to look again.
type tending struct {
	listed []admin.Pin
	next   time.Time
}

func newPins(factory promauto.Factory, log *slog.Logger) *pins {
	labels := []string{"route", "name"}
	return &pins{
		log: log, tended: map[string]tending{},
		bytes: factory.NewGaugeVec(prometheus.GaugeOpts{
			Name: "relay_pin_retained_bytes", Help: "WAL that a saved checkpoint keeps on the server's disk.",
		}, labels),
		rows: factory.NewGaugeVec(prometheus.GaugeOpts{
			Name: "relay_pin_retained_rows", Help: "About how many rows of a polled outbox a saved checkpoint keeps from being pruned.",
		}, labels),
		lifetime: factory.NewGaugeVec(prometheus.GaugeOpts{
			Name: "relay_pin_expires_in_seconds", Help: "Time until a saved checkpoint or an interrupted replay is dropped.",
		}, labels),
	}
}

func (p *pins) tend(ctx context.Context, configuration config.Config, routes []*runner) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	listings, keys := map[string][]admin.Pin{}, map[string]string{}
	for _, r := range routes {
		key := r.key.Load()
		if key == nil {
			continue
		}
		if listed := admin.PinsIn(*key, r.Notes()); listed != nil {
			listings[r.config.Name], keys[r.config.Name] = listed, *key
		}
	}
	for name := range p.tended {
		if listings[name] == nil {
			p.forget(name)
			delete(p.tended, name)
		}
	}
	if len(listings) == 0 {
		return
	}
	for _, line := range configuration.Routes() {
		listed, last := listings[line.Name], p.tended[line.Name]
		if listed == nil || slices.Equal(listed, last.listed) && time.Now().Before(last.next) {
			continue
		}
		line.Key = keys[line.Name]
		next := time.Now().Add(costsEvery)
		for _, kept := range listed {
			if kept.Expires.After(time.Now()) && kept.Expires.Before(next) {
				next = kept.Expires
			}
		}
		p.tended[line.Name] = tending{listed, next}
		if err := panics.Catch(func() error { return p.look(ctx, line) }); err != nil && ctx.Err() == nil {
			p.log.Warn("cannot tend the saved checkpoints", "route", line.Name, "reason", err)
		}
	}
}

func (p *pins) forget(route string) {
	for _, gauges := range []*prometheus.GaugeVec{p.bytes, p.rows, p.lifetime} {
		gauges.DeletePartialMatch(prometheus.Labels{"route": route})
	}
}

func (p *pins) look(ctx context.Context, line route.Config) error {
	remaining, err := admin.ExpirePins(ctx, line, p.log)
	if err != nil {
		return err
	}
	p.forget(line.Name)
	for _, each := range remaining {
		p.lifetime.WithLabelValues(line.Name, each.Pin.Name).Set(max(0, time.Until(each.Pin.Expires).Seconds()))
		if bytes := each.Cost.WALBytes; bytes != nil {
			p.bytes.WithLabelValues(line.Name, each.Pin.Name).Set(float64(*bytes))
		}
		if rows := each.Cost.Rows; rows != nil {
			p.rows.WithLabelValues(line.Name, each.Pin.Name).Set(float64(*rows))
		}
	}
	return nil
}
