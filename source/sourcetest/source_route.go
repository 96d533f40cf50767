package sourcetest

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit"
)

const (
	// generation is not 1, so that a source that ignores it is caught.
	generation = 0x2a
	// A batch has room for about four small events.
	smallEvent = 1000
	batchBytes = 6000
)

// opener is Source.Open or History.Read.
type opener func(context.Context, relay.ReadOptions) (relay.Reader, error)

// reading is one open reader. It checks each batch against the rules that hold for all batches.
type reading struct {
	test   *sourceTest
	reader relay.Reader
	// ctx ends if the reader calls ReadOptions.Fail, or takes too long.
	ctx    context.Context
	closed bool

	// inherited is ReadOptions.Settled, until the reader has caught up.
	inherited []relay.Mark
	// events are those that the reader has returned, apart from inherited ones.
	events   []*relay.Event
	position relay.Position
	caughtUp bool
}

var errTooSlow = errors.New("the suite gave up after " + testkit.Patience.String())

// tryOpen fills in the options that are the same for all readers.
func (s *sourceTest) tryOpen(open opener, options relay.ReadOptions) (*reading, error) {
	ctx, fail := context.WithCancelCause(s.Context())
	timer := time.AfterFunc(testkit.Patience, func() { fail(errTooSlow) })
	s.Cleanup(func() { timer.Stop() })
	options.Generation = generation
	options.BatchBytes = batchBytes
	options.Lease = 10 * time.Second
	options.Log = slog.New(slog.DiscardHandler)
	options.Report = func(relay.Metric, float64) {}
	options.Fail = fail
	reader, err := open(ctx, options)
	if err != nil {
		return nil, err
	}
	r := &reading{test: s, reader: reader, ctx: ctx, inherited: options.Settled, position: options.From}
	s.Cleanup(r.close)
	return r, nil
}

func (s *sourceTest) open(open opener, options relay.ReadOptions) *reading {
	s.Helper()
	r, err := s.tryOpen(open, options)
	s.succeeded("opening a reader at "+string(options.From), err)
	return r
}

func (r *reading) close() {
	if !r.closed {
		r.closed = true
		r.reader.Close()
	}
}

// tryNext reads one batch.
func (r *reading) tryNext() error {
	r.test.Helper()
	batch, err := r.reader.Next(r.ctx)
	if r.ctx.Err() != nil {
		return context.Cause(r.ctx)
	}
	if err != nil {
		return err
	}
	r.test.expectValidBatch(batch)
	for _, event := range batch.Events {
		if !slices.Contains(r.inherited, event.Mark) {
			r.events = append(r.events, event)
		}
	}
	r.position = batch.Position
	if batch.CaughtUp {
		r.caughtUp = true
		r.inherited = nil
	}
	return nil
}

// readUntil reads batches until done is true. The goal completes "waiting until".
func (r *reading) readUntil(goal string, done func() bool) {
	r.test.Helper()
	for !done() {
		if err := r.tryNext(); err != nil {
			r.test.Fatalf("%v, while waiting until %s; the reader had returned %d events, and was at %s", err, goal, len(r.events), r.position)
		}
	}
}

// readEvents reads until the reader has returned at least so many committed events, or has passed all that there are.
func (r *reading) readEvents(count int, end relay.Position) {
	r.test.Helper()
	r.readUntil("the reader returns more events", func() bool {
		return len(r.test.committedOnly(r.events)) >= count || r.test.source.Reached(r.position, end)
	})
}

// readToEnd reads all that has been committed, and returns all that the reader has returned since it was opened.
func (r *reading) readToEnd() []*relay.Event {
	r.test.Helper()
	end := r.test.end()
	// A source with ConsumedBy may have events left although its checkpoint has reached the end.
	r.readUntil("a batch has CaughtUp and a position that has Reached Source.End", func() bool {
		return r.caughtUp && r.test.source.Reached(r.position, end)
	})
	return r.events
}

// readToEOF reads a reader that has an end.
func (r *reading) readToEOF() []*relay.Event {
	r.test.Helper()
	for {
		err := r.tryNext()
		if err == io.EOF { //nolint:errorlint // The route takes a wrapped EOF for a broken connection.
			return r.events
		}
		if err != nil {
			r.test.Fatalf("%v, while waiting for io.EOF itself; the reader had returned %d events, and was at %s", err, len(r.events), r.position)
		}
	}
}

// progress is the checkpoint at which all events that the reader has returned are settled.
func (r *reading) progress() relay.Committed {
	settled := slices.Clone(r.inherited)
	if awaitingRemoval := r.reader.Features().AwaitingRemoval; awaitingRemoval != nil {
		settled = append(settled, awaitingRemoval(r.position)...)
	}
	slices.SortFunc(settled, relay.Mark.Compare)
	return relay.Committed{Position: r.position, Settled: slices.Compact(settled)}
}

// route imitates the leader of a route: it holds the lease, stores checkpoints, and opens readers at the stored one.
type route struct {
	test  *sourceTest
	name  string
	start relay.Point
	store relay.Store
	lease relay.Lease
	// stored is the checkpoint in the store.
	stored relay.Checkpoint
	parked []relay.ParkedStub
}

// startRoute stores a new route's first checkpoint.
func (s *sourceTest) startRoute(name string, start relay.Point) *route {
	s.Helper()
	r := &route{test: s, name: name, start: start}
	r.acquire()
	position, err := s.source.Start(s.Context(), name, start)
	s.succeeded("Source.Start", err)
	s.expectJSONObject(position)
	r.save(relay.Committed{Position: position})
	return r
}

func (r *route) acquire() {
	s := r.test
	s.Helper()
	r.store = s.source.Store(r.name)
	s.Cleanup(r.store.Close)
	lease, record, err := r.store.Acquire(s.Context(), "sourcetest", longLease)
	s.succeeded("Store.Acquire", err)
	if r.stored.Position != "" && record.Position == "" {
		s.under("Source.Store keeps a checkpoint across a restart").Fatalf("the route has no checkpoint after Fixture.NewSource")
	}
	r.lease = lease
	r.stored = record.Checkpoint
}

// restart imitates a new process. The caller has closed its reader.
func (r *route) restart() {
	r.test.Helper()
	r.store.Close()
	r.test.restart()
	r.acquire()
}

func (r *route) options() relay.ReadOptions {
	return relay.ReadOptions{Route: r.name, From: r.stored.Position, Settled: r.stored.Settled, Parked: r.parked, Start: r.start}
}

func (r *route) open() *reading {
	r.test.Helper()
	return r.test.open(r.test.source.Open, r.options())
}

// save stores a checkpoint, with any events to park, and does not tell the reader.
func (r *route) save(progress relay.Committed, park ...relay.ParkedEvent) {
	r.test.Helper()
	r.stored.Position = progress.Position
	r.stored.Settled = progress.Settled
	r.stored.Generation = generation
	r.stored.LastParked += uint64(len(park))
	_, err := r.store.Renew(r.test.Context(), r.lease, relay.StoreWrite{Park: park, Checkpoint: new(r.stored)})
	r.test.succeeded("Store.Renew", err)
}

// checkpoint settles all that a reader has returned, and tells the reader.
func (r *route) checkpoint(from *reading, park ...relay.ParkedEvent) {
	r.test.Helper()
	progress := from.progress()
	progress.Parked = r.parked
	r.save(progress, park...)
	from.reader.Commit(progress)
}
