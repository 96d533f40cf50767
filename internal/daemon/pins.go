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
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/route"
)

// costsEvery is how often the source is asked what unchanged pins cost.
const costsEvery = 15 * time.Second

// pins drops the savepoints and interrupted replays that have expired, and shows what the source keeps
// for the others. It learns of them from the routes' notes, so a route without pins costs no query.
type pins struct {
	log                   *slog.Logger
	bytes, rows, lifetime *prometheus.GaugeVec

	// refreshing guards checks, which is by route. It is held during queries.
	refreshing sync.Mutex
	checks     map[string]pinCheck
}

// pinCheck is what a route's notes listed at the last check, and when the next check is due.
type pinCheck struct {
	listed []admin.Pin
	due    time.Time
	// walBytes has the bytes of WAL that each pin keeps. It does not change once it is stored.
	walBytes map[string]float64
}

func newPins(factory promauto.Factory, log *slog.Logger) *pins {
	labels := []string{"route", "name"}
	return &pins{
		log:    log,
		checks: map[string]pinCheck{},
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

// refresh checks each route whose pins have changed or are due.
func (p *pins) refresh(ctx context.Context, set *routeSet) {
	p.refreshing.Lock()
	defer p.refreshing.Unlock()
	hasPins := map[string]bool{}
	// A runner's own config may be from before a reload.
	for i, settings := range set.config.Routes() {
		key := set.runners[i].key.Load()
		if key == nil {
			continue
		}
		settings.Key = *key
		if listed := admin.PinsIn(*key, set.runners[i].route.Notes()); listed != nil {
			hasPins[settings.Name] = true
			p.checkIfDue(ctx, settings, listed)
			set.runners[i].route.ShowPins(p.checks[settings.Name].walBytes)
		} else {
			set.runners[i].route.ShowPins(nil)
		}
	}
	for name := range p.checks {
		if !hasPins[name] {
			p.show(name, nil)
			delete(p.checks, name)
		}
	}
}

func (p *pins) checkIfDue(ctx context.Context, settings route.Config, listed []admin.Pin) {
	now := time.Now()
	if last := p.checks[settings.Name]; slices.Equal(listed, last.listed) && now.Before(last.due) {
		return
	}
	due := now.Add(costsEvery)
	for _, pin := range listed {
		if pin.Expires.After(now) && pin.Expires.Before(due) {
			due = pin.Expires
		}
	}
	p.checks[settings.Name] = pinCheck{listed: listed, due: due, walBytes: p.checks[settings.Name].walBytes}
	err := panics.Catch(func() error {
		remaining, err := admin.ExpirePins(ctx, settings, p.log)
		if err == nil {
			p.checks[settings.Name] = pinCheck{listed: listed, due: due, walBytes: p.show(settings.Name, remaining)}
		}
		return err
	})
	if err != nil && ctx.Err() == nil {
		p.log.Warn("cannot tend the saved checkpoints", "route", settings.Name, "reason", err)
	}
}

// show replaces what the metrics say of a route's pins, and returns the bytes of WAL that each keeps.
func (p *pins) show(routeName string, costs []admin.PinCost) map[string]float64 {
	for _, gauges := range []*prometheus.GaugeVec{p.bytes, p.rows, p.lifetime} {
		gauges.DeletePartialMatch(prometheus.Labels{"route": routeName})
	}
	walBytes := map[string]float64{}
	for _, each := range costs {
		name := each.Pin.Name
		p.lifetime.WithLabelValues(routeName, name).Set(max(0, time.Until(each.Pin.Expires).Seconds()))
		if bytes := each.Cost.WALBytes; bytes != nil {
			walBytes[name] = float64(*bytes)
			p.bytes.WithLabelValues(routeName, name).Set(walBytes[name])
		}
		if rows := each.Cost.Rows; rows != nil {
			p.rows.WithLabelValues(routeName, name).Set(float64(*rows))
		}
	}
	return walBytes
}
