package daemon

import (
	"cmp"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	dto "github.com/prometheus/client_model/go"

	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/statuspage"
)

// serve starts the read-only HTTP endpoints. Unless the port is required,
// finding it taken costs only a warning, so that a standby can share a host.
func (d *Daemon) serve(required bool) (stop func(), err error) {
	address := cmp.Or(d.config.Listen, config.DefaultListen)
	if address == config.ListenOff {
		return func() {}, nil
	}
	listener, err := net.Listen("tcp", address) //nolint:noctx // Binding does not wait.
	if err != nil {
		err = fmt.Errorf("cannot serve metrics and health: %w; choose another address with --listen or the key listen", err)
		if required {
			return nil, err
		}
		d.log.Warn(err.Error())
		return func() {}, nil
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(prometheus.GathererFunc(d.gather), promhttp.HandlerOpts{MaxRequestsInFlight: 8}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { writeText(w, http.StatusOK, "ok\n") })
	mux.HandleFunc("GET /readyz", d.serveReadiness)
	stopPage := statuspage.Serve(mux, d.observe)
	server := &http.Server{
		Handler:        mux,
		ReadTimeout:    10 * time.Second,
		WriteTimeout:   30 * time.Second,
		IdleTimeout:    2 * time.Minute,
		MaxHeaderBytes: 16 << 10,
		ErrorLog:       slog.NewLogLogger(d.log.Handler(), slog.LevelWarn),
	}
	go func() { _ = server.Serve(listener) }() // It retries what it can, and otherwise ends with Close.
	d.log.Info("serving the status page, /metrics, /healthz and /readyz", "address", listener.Addr().String())
	return func() {
		_ = server.Close()
		stopPage()
	}, nil
}

func (d *Daemon) gather() ([]*dto.MetricFamily, error) {
	all := prometheus.Gatherers{d.registry}
	for _, r := range d.currentRoutes() {
		all = append(all, r.registry)
	}
	return all.Gather()
}

func (d *Daemon) serveReadiness(w http.ResponseWriter, _ *http.Request) {
	code := http.StatusOK
	var body strings.Builder
	for _, r := range d.currentRoutes() {
		status := r.Status()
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
	_, _ = w.Write([]byte(text)) // The client has gone.
}
