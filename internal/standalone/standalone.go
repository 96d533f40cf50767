// Package standalone runs a daemon as `relay run` does, in a process of its own. It adds what an
// embedded engine leaves to its program: the HTTP port, the process's metrics, and reloading.
package standalone

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus/collectors"

	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/daemon"
)

// Options come from the command line.
type Options struct {
	Log     *slog.Logger
	Version string
	// Listen, if it is set, replaces the config's.
	Listen string
	// Path is the config file. It is empty if the config cannot be read again.
	Path string
	// Shorthand is set if --source and --sink stand for the config.
	Shorthand bool
	// Hangups ask for the config file and its secrets to be read at once.
	Hangups <-chan os.Signal
}

// Run relays until ctx ends and every route has stopped cleanly. It follows the config file and the files that the config names.
func Run(ctx context.Context, file config.File, options Options) error {
	d := newDaemon(file, options)
	reloads := newReloader(d, file, options)
	address := cmp.Or(options.Listen, file.Listen)
	stopServing, err := serve(d, address, options.Log)
	if err != nil && address != "" {
		return err
	}
	if err != nil {
		options.Log.Warn(err.Error()) // A standby may share a host, and so the default port, with its leader.
	}
	defer stopServing()
	var reloading sync.WaitGroup
	reloading.Go(func() { reloads.run(ctx) })
	d.Run(ctx)
	reloading.Wait()
	return nil
}

// Drain finishes the routes that it can, and returns the errors of the others.
func Drain(ctx context.Context, file config.File, options Options) error {
	d := newDaemon(file, options)
	stopServing, err := serve(d, cmp.Or(options.Listen, file.Listen), options.Log)
	if err != nil {
		options.Log.Warn(err.Error()) // A daemon with the same config may well be running, and have the port.
	}
	defer stopServing()
	return d.Drain(ctx)
}

func newDaemon(file config.File, options Options) *daemon.Daemon {
	d := daemon.New(file.Config, daemon.Options{
		Log: options.Log, Tracing: true, Version: options.Version, ConfigPath: options.Path, Shorthand: options.Shorthand,
	})
	d.Registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return d
}

// serve returns a usable stop even with an error.
func serve(handler http.Handler, address string, log *slog.Logger) (stop func(), err error) {
	if address == config.ListenOff {
		return func() {}, nil
	}
	listener, err := net.Listen("tcp", cmp.Or(address, config.DefaultListen)) //nolint:noctx // Binding does not wait.
	if err != nil {
		return func() {}, fmt.Errorf("cannot serve metrics and health: %w; choose another address with --listen or the key listen", err)
	}
	server := &http.Server{
		Handler:        handler,
		ReadTimeout:    10 * time.Second,
		WriteTimeout:   30 * time.Second,
		IdleTimeout:    2 * time.Minute,
		MaxHeaderBytes: 16 << 10,
		ErrorLog:       slog.NewLogLogger(log.Handler(), slog.LevelWarn),
	}
	go func() { _ = server.Serve(listener) }() // Serve retries what it can, and otherwise ends with Close.
	log.Info("serving the status page, /metrics, /healthz and /readyz", "address", listener.Addr().String())
	return func() { _ = server.Close() }, nil
}
