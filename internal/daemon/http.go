package daemon

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	dto "github.com/prometheus/client_model/go"

	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/statuspage"
)

func (d *Daemon) registerEndpoints() {
	d.mux = http.NewServeMux()
	d.mux.Handle("GET /metrics", promhttp.HandlerFor(d, promhttp.HandlerOpts{MaxRequestsInFlight: 8}))
	d.mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { writeText(w, http.StatusOK, "ok\n") })
	d.mux.HandleFunc("GET /readyz", d.serveReadiness)
	d.page = statuspage.New(d.mux, d.observe)
}

// ServeHTTP serves the status page, /metrics, /healthz and /readyz. All are read-only, and none reaches a database.
func (d *Daemon) ServeHTTP(w http.ResponseWriter, r *http.Request) { d.mux.ServeHTTP(w, r) }

// Gather implements prometheus.Gatherer, for the Registry and the current routes.
func (d *Daemon) Gather() ([]*dto.MetricFamily, error) {
	all := prometheus.Gatherers{d.Registry}
	for _, r := range d.current.Load().runners {
		all = append(all, r.registry)
	}
	return all.Gather()
}

func (d *Daemon) serveReadiness(w http.ResponseWriter, _ *http.Request) {
	code := http.StatusOK
	var body strings.Builder
	for _, r := range d.current.Load().runners {
		status := r.route.Status()
		if !status.Ready() {
			code = http.StatusServiceUnavailable
		}
		fmt.Fprintf(&body, "%s %s", status.Route, status.State)
		if status.Reason != "" {
			fmt.Fprintf(&body, " %q", status.Reason)
		}
		if status.Conflict != "" {
			fmt.Fprintf(&body, " %q", status.Conflict)
		}
		body.WriteByte('\n')
	}
	writeText(w, code, body.String())
}

func writeText(w http.ResponseWriter, code int, text string) {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(code)
	_, _ = w.Write([]byte(text)) // An error means that the client has gone.
}

func (d *Daemon) observe() statuspage.Observation {
	set := d.current.Load()
	seen := statuspage.Observation{
		Instance:      d.host.Holder,
		Version:       d.options.Version,
		Pool:          d.host.Pool.Usage(),
		Pipelines:     set.config.Pipelines,
		ConfigPath:    d.options.ConfigPath,
		Shorthand:     d.options.Shorthand,
		ConfigRefused: d.ConfigRefused.Load(),
		OrphanedSlots: int(d.orphans.Load()),
	}
	for _, r := range set.runners {
		seen.Routes = append(seen.Routes, r.route.Stats())
	}
	return seen
}

// samplePage keeps the history for the status page's plots, until ctx ends.
func (d *Daemon) samplePage(ctx context.Context) {
	for {
		panics.Log(d.log, "sampling for the status page", func() { d.page.Sample(time.Now()) })
		if !backoff.Sleep(ctx, statuspage.SampleEvery) {
			return
		}
	}
}
