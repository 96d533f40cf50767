package postgres_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

const walRoute = "app/sink"

// wal is one route's way into a database's WAL. It has at most one reader, which resumes at "at".
type wal struct {
	*testbed.Database
	t          *testing.T
	source     managedSource
	route      string
	batchBytes int

	at      relay.Position
	parked  []relay.ParkedStub
	reader  relay.Reader
	failed  chan error
	metrics sync.Map
}

// onWAL runs the test on each version, in a new database in which the statements have run.
func onWAL(t *testing.T, statements string, test func(*wal)) {
	testbed.OnEachPostgres(t, func(t *testing.T, server *testbed.Postgres) {
		w := newWAL(t, testbed.NewDatabase(t, server))
		w.Exec(statements)
		test(w)
	})
}

func newWAL(t *testing.T, database *testbed.Database) *wal {
	w := &wal{Database: database, t: t, route: walRoute, batchBytes: 4 << 20}
	t.Cleanup(w.close)
	return w
}

func (w *wal) configure(config postgres.WALConfig) {
	if config.URL == "" {
		config.URL = w.URL
	}
	w.source = managed(testkit.Must(postgres.NewWAL(config))(w.t))
}

func (w *wal) trySetUp(config postgres.WALConfig) (string, error) {
	w.configure(config)
	advice, err := w.source.Setup(w.t.Context(), []string{w.route})
	return strings.Join(advice, "\n"), err
}

// begin does what `init` and the start of the first run do.
func (w *wal) begin(config postgres.WALConfig, point relay.Point) {
	w.t.Helper()
	testkit.Must(w.trySetUp(config))(w.t)
	w.at = testkit.Must(w.source.Start(w.t.Context(), w.route, point))(w.t)
}

func (w *wal) restart(point relay.Point) {
	w.t.Helper()
	w.close()
	w.at = testkit.Must(w.source.Features().Restart(w.t.Context(), w.route, point, func() error { return nil }))(w.t)
}

func (w *wal) tryOpen() (err error) {
	w.close()
	failed := make(chan error, 1)
	w.failed = failed
	w.reader, err = w.source.Open(w.t.Context(), relay.ReadOptions{
		Route: w.route, From: w.at, Parked: w.parked, Start: relay.Earliest, Generation: 1, BatchBytes: w.batchBytes, Lease: time.Second, Log: slog.New(slog.DiscardHandler),
		Fail: func(err error) { failed <- err },
		Report: func(metric relay.Metric, value float64) {
			if strings.HasSuffix(metric.Name, "_total") {
				value += w.metric(metric.Name)
			}
			w.metrics.Store(metric.Name, value)
		},
	})
	return err
}

func (w *wal) metric(name string) float64 {
	stored, _ := w.metrics.Load(name)
	value, _ := stored.(float64)
	return value
}

func (w *wal) close() {
	if w.reader != nil {
		w.reader.Close()
		w.reader = nil
	}
}

func (w *wal) tryNext() ([]*relay.Event, error) {
	if w.reader == nil {
		if err := w.tryOpen(); err != nil {
			return nil, err
		}
	}
	ctx, cancel := context.WithTimeout(w.t.Context(), testkit.Patience)
	defer cancel()
	batch, err := w.reader.Next(ctx)
	if err == nil {
		w.at = batch.Position
	}
	return batch.Events, err
}

func (w *wal) next() []*relay.Event {
	w.t.Helper()
	return testkit.Must(w.tryNext())(w.t)
}

// some returns the next batch that has events.
func (w *wal) some() (events []*relay.Event) {
	w.t.Helper()
	testkit.Eventually(w.t, "there are events", func() bool { events = w.next(); return len(events) > 0 })
	return events
}

func (w *wal) catchUp() (events []*relay.Event) {
	w.t.Helper()
	end, deadline := testkit.Must(w.source.End(w.t.Context()))(w.t), time.Now().Add(testkit.Patience)
	for events = w.next(); !w.source.Reached(w.at, end); events = append(events, w.next()...) {
		if time.Now().After(deadline) {
			w.t.Fatalf("stuck at %s", w.at)
		}
	}
	return events
}

func (w *wal) confirm() {
	w.reader.Commit(relay.Committed{Position: w.at, Parked: w.parked})
}

func (w *wal) expect(want string) []*relay.Event {
	w.t.Helper()
	events := w.catchUp()
	if got := names(events); got != want {
		w.t.Fatalf("read [%.300s], want [%.300s]", got, want)
	}
	return events
}

// expectChanges takes one "type id payload" for each event.
func (w *wal) expectChanges(want ...string) []*relay.Event {
	w.t.Helper()
	events := w.catchUp()
	var got []string
	for _, event := range events {
		if got = append(got, fmt.Sprintf("%s %s %s", event.Type, event.AggregateID, event.Payload)); event.Fault != nil {
			w.t.Errorf("fault: %v", event.Err())
		}
	}
	if got, want := strings.Join(got, "\n"), strings.Join(want, "\n"); got != want {
		w.t.Fatalf("read\n%.3000s\nwant\n%.3000s", got, want)
	}
	return events
}

// expectGap reads until the gap shows.
func (w *wal) expectGap(reason string) {
	w.t.Helper()
	var err error
	testkit.Eventually(w.t, "reading fails", func() bool { _, err = w.tryNext(); return err != nil })
	if w.close(); !errors.Is(err, relay.ErrGap) || !strings.Contains(err.Error(), reason) {
		w.t.Fatalf("got %v, want a gap that says %q", err, reason)
	}
}

func expectRefusal(t *testing.T, err error, fixes ...string) {
	t.Helper()
	for _, fix := range fixes {
		if err == nil || !strings.Contains(err.Error(), fix) {
			t.Fatalf("got %v, want a refusal that says %q", err, fix)
		}
	}
}

func (w *wal) slot() string {
	return testbed.Column[string](w.Database, "SELECT slot FROM relay.slots")[0]
}

// slotNumber reads an expression over the route's row of pg_replication_slots.
func (w *wal) slotNumber(expression string) int64 {
	return w.Number("SELECT (" + expression + ")::bigint FROM pg_replication_slots WHERE database = current_database()")
}

func (w *wal) awaitFreeSlot() {
	testkit.Eventually(w.t, "the slot is free", func() bool { return w.slotNumber("active::int") == 0 })
}
