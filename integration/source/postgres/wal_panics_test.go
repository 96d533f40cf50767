package postgres_test

import (
	"errors"
	"log/slog"
	"sync/atomic"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

func TestPanicOnTheWatcherFailsOnlyItsReader(t *testing.T) {
	onWAL(t, "SELECT", func(w *wal) {
		w.begin(postgres.WALConfig{Capture: "messages"}, relay.Latest)
		var opened atomic.Bool
		failed := make(chan error, 1)
		reader := testkit.Must(w.source.Open(w.t.Context(), relay.ReadOptions{
			Route: w.route, From: w.at, BatchBytes: 1 << 20, Lease: time.Second, Log: slog.New(slog.DiscardHandler),
			Fail: func(err error) { failed <- err },
			Report: func(relay.Metric, float64) {
				if opened.Load() {
					panic("a bug")
				}
			},
		}))(w.t)
		defer reader.Close()
		opened.Store(true)
		if err := <-failed; !errors.Is(err, panics.ErrPanic) {
			w.t.Error(err)
		}
	})
}
