package postgres_test

import (
	"log/slog"
	"slices"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

// plainOutbox has no txid, and takes what insert writes.
const plainOutbox = `
	CREATE TABLE outbox (id bigserial PRIMARY KEY, aggregate_type text, aggregate_id text, event_type text, payload text, processed_at timestamptz)
		WITH (autovacuum_enabled = false);
	CREATE INDEX ON outbox (id) WHERE processed_at IS NULL;`

// inEachMode runs the test on a plainOutbox.
func inEachMode(t *testing.T, test func(t *testing.T, o *outbox, progress string)) {
	t.Parallel()
	for _, progress := range []string{"delete", "mark"} {
		t.Run(progress, func(t *testing.T) {
			o, _, err := existingTable(t, plainOutbox, postgres.PollConfig{Progress: progress})
			testkit.Check(t, err)
			test(t, o, progress)
		})
	}
}

// remover is a route's reader. The test plays the route.
type remover struct {
	*reader
	failed chan error
}

func (r *remover) Remove(settled []relay.Mark) {
	r.Commit(relay.Committed{Settled: settled, Parked: r.outbox.parked})
}

func (r *remover) Lingering(before relay.Position) []relay.Mark {
	return r.Features().AwaitingRemoval(before)
}

func (o *outbox) tryOpenRoute(route string, from relay.Position, settled ...relay.Mark) (*remover, error) {
	r := &remover{failed: make(chan error, 1)}
	opened, err := o.source.Open(o.t.Context(), relay.ReadOptions{
		Route: route, From: from, Settled: settled, Parked: o.parked, Generation: 1, BatchBytes: o.batchBytes,
		Log: slog.New(slog.DiscardHandler), Report: func(relay.Metric, float64) {}, Fail: func(err error) { r.failed <- err },
	})
	if err == nil {
		o.t.Cleanup(opened.Close)
		r.reader = &reader{opened, o, from}
	}
	return r, err
}

func (o *outbox) openRoute(settled ...relay.Mark) *remover {
	o.t.Helper()
	return testkit.Must(o.tryOpenRoute("route", o.locate(relay.Earliest), settled...))(o.t)
}

func marksOf(events ...*relay.Event) (marks []relay.Mark) {
	for _, event := range events {
		marks = append(marks, event.Mark)
	}
	slices.SortFunc(marks, relay.Mark.Compare)
	return marks
}

// finish settles the events and stops cleanly.
func (r *remover) finish(events ...*relay.Event) {
	r.Remove(marksOf(events...))
	r.Close()
}

func (r *remover) failure() (err error) {
	r.outbox.t.Helper()
	testkit.Eventually(r.outbox.t, "the reader fails", func() bool { return len(r.failed) > 0 })
	return <-r.failed
}

func (o *outbox) pendingRows() string {
	return strings.Join(testbed.Column[string](o.Database, "SELECT event_type FROM outbox WHERE processed_at IS NULL ORDER BY id"), " ")
}

func (o *outbox) expectPending(want string) {
	o.t.Helper()
	if got := o.pendingRows(); got != want {
		o.t.Fatalf("pending are [%.300s], want [%.300s]", got, want)
	}
}

func (o *outbox) awaitPending(want string) {
	o.t.Helper()
	testkit.Eventually(o.t, "pending are ["+want+"]", func() bool { return o.pendingRows() == want })
}
