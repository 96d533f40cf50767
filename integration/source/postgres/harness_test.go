package postgres_test

import (
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// managedSource gives a test direct access to the features that every Postgres source has.
type managedSource struct {
	relay.Source
	relay.Provisioner
	relay.Retention
}

func managed(source relay.Source) managedSource {
	return managedSource{source, source.Features().Provisioner, source.Features().Retention}
}

// outbox is a polled table in a database of its own.
type outbox struct {
	*testbed.Database
	t          *testing.T
	source     managedSource
	batchBytes int
	// parked is what the route tells its reader.
	parked []relay.ParkedStub
}

func newOutbox(t *testing.T) *outbox {
	return outboxIn(t, testbed.NewDatabase(t, testbed.SharedPostgres(t)))
}

func outboxIn(t *testing.T, database *testbed.Database) *outbox {
	o := &outbox{Database: database, t: t, batchBytes: 4 << 20}
	o.configure(postgres.PollConfig{})
	testkit.Must(o.source.Setup(t.Context(), nil))(t)
	o.Exec("ALTER TABLE outbox SET (autovacuum_enabled = false)")
	return o
}

func (o *outbox) configure(config postgres.PollConfig) {
	if config.URL == "" {
		config.URL = o.URL
	}
	config.PollInterval = time.Millisecond
	o.source = managed(testkit.Must(postgres.NewPoll(config))(o.t))
}

// insert writes one event for each name, which is its type.
func insert(names ...string) string {
	return fmt.Sprintf("INSERT INTO outbox (aggregate_type, aggregate_id, event_type) SELECT 'flight', '1', unnest('{%s}'::text[]);", strings.Join(names, ","))
}

func insertMany(count int) string {
	return fmt.Sprintf("INSERT INTO outbox (aggregate_type, aggregate_id, event_type) SELECT 'flight', '1', n FROM generate_series(1, %d) n;", count)
}

func (o *outbox) locate(point relay.Point) relay.Position {
	o.t.Helper()
	if point == relay.Latest {
		return testkit.Must(o.source.End(o.t.Context()))(o.t) // Delete and mark cannot start there.
	}
	return testkit.Must(o.source.Start(o.t.Context(), "", point))(o.t)
}

type reader struct {
	relay.Reader
	outbox *outbox
	at     relay.Position
}

func (o *outbox) tryOpen(from, until relay.Position) (*reader, error) {
	opened, err := o.source.Open(o.t.Context(), relay.ReadOptions{From: from, Until: until, Generation: 1, BatchBytes: o.batchBytes, Log: slog.New(slog.DiscardHandler)})
	if err == nil {
		o.t.Cleanup(opened.Close)
	}
	return &reader{opened, o, from}, err
}

func (o *outbox) open(from relay.Position) *reader {
	o.t.Helper()
	return testkit.Must(o.tryOpen(from, ""))(o.t)
}

func (o *outbox) expectGap(from relay.Position, reason string) {
	o.t.Helper()
	if _, err := o.tryOpen(from, ""); !errors.Is(err, relay.ErrGap) || !strings.Contains(err.Error(), reason) {
		o.t.Fatalf("got %v, want a gap that says %q", err, reason)
	}
}

func (r *reader) next() []*relay.Event {
	r.outbox.t.Helper()
	batch := testkit.Must(r.Next(r.outbox.t.Context()))(r.outbox.t)
	r.at = batch.Position
	return batch.Events
}

// catchUp reads all that has been committed.
func (r *reader) catchUp() []*relay.Event {
	r.outbox.t.Helper()
	var events []*relay.Event
	for end, deadline := r.outbox.locate(relay.Latest), time.Now().Add(testkit.Patience); !r.outbox.source.Reached(r.at, end); {
		if events = append(events, r.next()...); time.Now().After(deadline) {
			r.outbox.t.Fatalf("stuck at %s", r.at)
		}
	}
	return events
}

func names(events []*relay.Event) string {
	types := make([]string, len(events))
	for i, event := range events {
		types[i] = event.Type
	}
	return strings.Join(types, " ")
}

func (r *reader) expect(want string) []*relay.Event {
	r.outbox.t.Helper()
	events := r.catchUp()
	if got := names(events); got != want {
		r.outbox.t.Fatalf("read [%.300s], want [%.300s]", got, want)
	}
	return events
}

func (o *outbox) store(route string) relay.Store {
	store := testkit.Must(postgres.NewStores(postgres.StoresConfig{URL: o.URL}))(o.t).Store(route)
	o.t.Cleanup(store.Close)
	return store
}

// rowsTouchedBy counts the rows and index entries that work makes Postgres read.
// The work must close its connections, which is when they report.
func (o *outbox) rowsTouchedBy(work func()) int64 {
	touched := func() int64 {
		testkit.Eventually(o.t, "relay's connections have gone", func() bool {
			return o.Number("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'relay' AND datname = current_database()") == 0
		})
		return o.Number(`SELECT seq_tup_read + (SELECT sum(idx_tup_read)::bigint FROM pg_stat_user_indexes i WHERE i.relid = t.relid)
			FROM pg_stat_user_tables t WHERE relname = 'outbox'`)
	}
	before := touched()
	work()
	return touched() - before
}
