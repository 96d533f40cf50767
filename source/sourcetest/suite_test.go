package sourcetest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/relay/relay"
)

func TestMemoryStore(t *testing.T) { RunStore(t, new(MemoryStores).Store) }

func TestMemorySource(t *testing.T) {
	Run(t, func(*testing.T) Fixture { return newFake().fixture() })
}

// failureCatcher is a test that records its failure instead of reporting it.
type failureCatcher struct {
	testing.TB
	failure string
}

func (c *failureCatcher) Fatalf(format string, arguments ...any) {
	c.failure = fmt.Sprintf(format, arguments...)
	runtime.Goexit()
}

// failureOf runs a check on a simulated clock, so that a check that has to give up takes no time.
func failureOf(t *testing.T, check func(testing.TB)) string {
	var catcher failureCatcher
	synctest.Test(t, func(t *testing.T) {
		catcher.TB = t
		done := make(chan struct{})
		go func() {
			defer close(done)
			check(&catcher)
		}()
		<-done
	})
	return catcher.failure
}

// fake is a MemorySource with hooks that break it, or give it features.
type fake struct {
	*MemorySource
	features  relay.SourceFeatures
	onStart   func(relay.Point) relay.Point
	onReached func(bool) bool
	onOpen    func(*relay.ReadOptions) error
	onBatch   func(*fakeReader, *relay.Batch, error) error
	onCommit  func(*fakeReader, relay.Committed)
	onClose   func(*fakeReader)
	// awaitingRemoval is the readers' feature.
	awaitingRemoval func(relay.Position) []relay.Mark
	onFixture       func(*Fixture)
	// removed has the numbers of the events that no reader returns any more.
	removed map[uint64]bool
}

type fakeReader struct {
	relay.Reader
	source   *fake
	options  relay.ReadOptions
	returned []*relay.Event
	closed   bool
}

func newFake() *fake { return &fake{MemorySource: &MemorySource{}, removed: map[uint64]bool{}} }

func (f *fake) fixture() Fixture {
	fixture := Fixture{
		NewSource: func() (relay.Source, error) { return f, nil },
		Commit: func(_ context.Context, events []relay.Event) error {
			f.Append(events...)
			return nil
		},
	}
	if f.onFixture != nil {
		f.onFixture(&fixture)
	}
	return fixture
}

func (f *fake) Features() relay.SourceFeatures { return f.features }

func (f *fake) Start(ctx context.Context, route string, at relay.Point) (relay.Position, error) {
	if f.onStart != nil {
		at = f.onStart(at)
	}
	return f.MemorySource.Start(ctx, route, at)
}

func (f *fake) Reached(at, end relay.Position) bool {
	if f.onReached != nil {
		return f.onReached(f.MemorySource.Reached(at, end))
	}
	return f.MemorySource.Reached(at, end)
}

func (f *fake) Open(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	if f.onOpen != nil {
		if err := f.onOpen(&options); err != nil {
			return nil, err
		}
	}
	reader, err := f.MemorySource.Open(ctx, options)
	return &fakeReader{Reader: reader, source: f, options: options}, err
}

func (r *fakeReader) Next(ctx context.Context) (relay.Batch, error) {
	batch, err := r.Reader.Next(ctx)
	batch.Events = slices.DeleteFunc(batch.Events, func(event *relay.Event) bool { return r.source.removed[event.Mark.Minor] })
	if r.source.onBatch != nil {
		err = r.source.onBatch(r, &batch, err)
	}
	r.returned = append(r.returned, batch.Events...)
	return batch, err
}

func (r *fakeReader) Commit(committed relay.Committed) {
	if r.source.onCommit != nil {
		r.source.onCommit(r, committed)
	}
}

func (r *fakeReader) Features() relay.ReaderFeatures {
	return relay.ReaderFeatures{AwaitingRemoval: r.source.awaitingRemoval}
}

func (r *fakeReader) Close() {
	r.closed = true
	if r.source.onClose != nil {
		r.source.onClose(r)
	}
}

func (r *fakeReader) removeReturned() {
	for _, event := range r.returned {
		r.source.removed[event.Mark.Minor] = true
	}
}

// eachEvent has a function change every event. It gives the function the number of events that the reader returned before.
func eachEvent(change func(event *relay.Event, before int)) func(*fake) {
	return func(f *fake) {
		f.onBatch = func(r *fakeReader, batch *relay.Batch, err error) error {
			for i, event := range batch.Events {
				change(event, len(r.returned)+i)
			}
			return err
		}
	}
}

func eachBatch(change func(*relay.Batch)) func(*fake) {
	return func(f *fake) {
		f.onBatch = func(_ *fakeReader, batch *relay.Batch, err error) error {
			change(batch)
			return err
		}
	}
}

func eachOpen(change func(*relay.ReadOptions)) func(*fake) {
	return func(f *fake) {
		f.onOpen = func(options *relay.ReadOptions) error {
			change(options)
			return nil
		}
	}
}

func shiftPosition(by int) func(*fake) {
	return eachOpen(func(options *relay.ReadOptions) {
		if count, _ := parseMemoryPosition(options.From); count > 0 && count < 14 {
			options.From = memoryPosition(count + by)
		}
	})
}

// fakeProvisioner reports that it has created or dropped something each time, if it is told to.
type fakeProvisioner struct {
	relay.Provisioner
	creates, drops bool
}

func (fakeProvisioner) CheckSetup(context.Context, []string, *relay.Survey) error { return nil }
func (p fakeProvisioner) Teardown(context.Context, string) (bool, error)          { return p.drops, nil }

func (fakeProvisioner) PlanTeardown(context.Context, []string) (relay.TeardownPlan, error) {
	return relay.TeardownPlan{}, nil
}

func (p fakeProvisioner) Setup(ctx context.Context, _ []string) ([]string, error) {
	if p.creates {
		relay.RecordCreated(ctx, "table", "outbox")
	}
	return nil, nil
}

// endlessHistory reads every range up to the latest event.
type endlessHistory struct {
	relay.History
	source *fake
}

func (endlessHistory) Pin(context.Context, string, string) error { return nil }
func (endlessHistory) Progress(relay.Position) float64           { return 0 }

func (endlessHistory) Cost(context.Context, relay.Savepoint) (relay.SavepointCost, error) {
	return relay.SavepointCost{}, nil
}

func (endlessHistory) Plan(_ context.Context, request relay.RangeRequest) (relay.Range, error) {
	return relay.Range{Position: request.Position(request.From)}, nil
}

func (h endlessHistory) Read(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	options.Until, _ = h.source.End(ctx)
	return h.source.Open(ctx, options)
}

func withFetch(fetch func(stub *relay.Event) *relay.Event) func(*fake) {
	return func(f *fake) {
		f.features.Fetch = func(_ context.Context, stub *relay.Event) (*relay.Event, error) { return fetch(stub), nil }
		f.onFixture = func(fixture *Fixture) {
			fixture.CommitStub = func(_ context.Context, event relay.Event) (func() error, error) {
				event.Fault = &relay.Fault{Err: errors.New("too large"), Ref: "1"}
				f.Append(event)
				return func() error { return nil }, nil
			}
		}
	}
}

func TestBrokenSourceFailsWithItsRule(t *testing.T) {
	const every = "EveryEventOnceAndInOrder"
	for name, c := range map[string]struct {
		check, message string
		breakIt        func(*fake)
	}{
		"loses an event":   {every, "did not return event", func(f *fake) { f.removed[7] = true }},
		"invents an event": {every, "never committed", func(f *fake) { f.Append(relay.Event{}) }},
		"repeats an event": {every, "twice", eachBatch(func(b *relay.Batch) {
			if len(b.Events) > 1 {
				b.Events[1] = b.Events[0]
			}
		})},
		"reorders events":        {every, "in the order in which", eachBatch(func(b *relay.Batch) { slices.Reverse(b.Events) })},
		"garbles a payload":      {every, "as it was committed", eachEvent(func(e *relay.Event, _ int) { e.Payload = e.Payload[1:] })},
		"drops the type":         {every, "as it was committed", eachEvent(func(e *relay.Event, _ int) { e.Type = "" })},
		"sets no time":           {every, "an ID and a Time", eachEvent(func(e *relay.Event, _ int) { e.Time = time.Time{} })},
		"sets no mark":           {every, "the same Mark", eachEvent(func(e *relay.Event, _ int) { e.Mark = relay.Mark{} })},
		"ignores the generation": {every, "begins with ReadOptions.Generation", eachOpen(func(o *relay.ReadOptions) { o.Generation = 1 })},
		"does not pad sequences": {every, "rise bytewise", eachEvent(func(e *relay.Event, n int) { e.Sequence = e.Sequence[:9] + strconv.Itoa(n) })},
		"has a bare position":    {every, "a JSON object", eachBatch(func(b *relay.Batch) { b.Position = "17" })},
		"ignores BatchBytes":     {"BatchBytes", "at most ReadOptions.BatchBytes", eachOpen(func(o *relay.ReadOptions) { o.BatchBytes = 1 << 20 })},
		"counts marks from its start": {"StableAcrossRestarts", "had the Mark",
			eachEvent(func(e *relay.Event, n int) { e.Mark.Minor = uint64(n) })},
		"counts sequences from its start": {"StableAcrossRestarts", "had the Sequence", eachEvent(func(e *relay.Event, n int) {
			e.Sequence = string(relay.AppendSequence(nil, generation, relay.PhaseStream, uint64(n), 0))
		})},
		"counts ids from its start": {"StableAcrossRestarts", "had the ID", func(f *fake) {
			f.onFixture = func(fixture *Fixture) { fixture.Identify = func(e *relay.Event) string { return e.Replay } }
			eachEvent(func(e *relay.Event, n int) { e.Replay, e.ID = e.ID, strconv.Itoa(n) })(f)
		}},
		"resumes too early": {"ResumesAfterEveryBatch", "twice", shiftPosition(-1)},
		"resumes too late":  {"ResumesAfterEveryBatch", "did not return event", shiftPosition(1)},
		"parses its position as text": {"PositionsSurviveReorderedKeys", "reorders its keys", eachOpen(func(o *relay.ReadOptions) {
			if !strings.HasPrefix(string(o.From), `{"kind":`) {
				o.From = ""
			}
		})},
		"always starts at Latest":   {"StartAtEarliest", "did not return", func(f *fake) { f.onStart = func(relay.Point) relay.Point { return relay.Latest } }},
		"always starts at Earliest": {"StartAtLatest", "before the position", func(f *fake) { f.onStart = func(relay.Point) relay.Point { return relay.Earliest } }},
		"has always reached":        {"Reached", "lie before that end", func(f *fake) { f.onReached = func(bool) bool { return true } }},
		"has never reached":         {"Reached", "gave up", func(f *fake) { f.onReached = func(bool) bool { return false } }},
		"ignores Until":             {"UntilEndsWithEOF", "waiting for io.EOF", eachOpen(func(o *relay.ReadOptions) { o.Until = "" })},
		"wraps io.EOF": {"UntilEndsWithEOF", "io.EOF itself", func(f *fake) {
			f.onBatch = func(_ *fakeReader, _ *relay.Batch, err error) error {
				if errors.Is(err, io.EOF) {
					return fmt.Errorf("reading: %w", err)
				}
				return err
			}
		}},
		"is always caught up": {"CaughtUp", "did not return", eachBatch(func(b *relay.Batch) { b.CaughtUp = true })},
		"is never caught up":  {"CaughtUp", "until a batch has CaughtUp", eachBatch(func(b *relay.Batch) { b.CaughtUp = false })},
		"discards what it has read": {"KeepsEventsUntilCommit", "only after Reader.Commit",
			func(f *fake) { f.onClose = (*fakeReader).removeReturned }},
		"discards too much at Commit": {"KeepsEventsUntilCommit", "only after Reader.Commit",
			func(f *fake) { f.onCommit = func(r *fakeReader, _ relay.Committed) { r.removeReturned() } }},
		"panics at Commit after Close": {"CommitAfterClose", "Commit after Close failed", func(f *fake) {
			f.onCommit = func(r *fakeReader, _ relay.Committed) {
				if r.closed {
					panic("send on closed channel")
				}
			}
		}},
		"discards without a route": {"ReaderWithoutRouteChangesNothing", "changes nothing", func(f *fake) {
			f.onCommit = func(r *fakeReader, _ relay.Committed) { r.removeReturned() }
		}},
		"starts afresh at a foreign position": {"ForeignPositionIsAGap", "*GapError",
			eachOpen(func(o *relay.ReadOptions) { o.From = memoryPosition(0) })},
		"skips discarded events": {"DiscardedEventsAreAGap", "were discarded", func(f *fake) {
			f.onFixture = func(fixture *Fixture) {
				fixture.Discard = func(context.Context) error {
					f.removed = map[uint64]bool{4: true, 5: true, 6: true}
					return nil
				}
			}
		}},
		"forgets its checkpoints": {"ResumesAfterEveryBatch", "keeps a checkpoint", func(f *fake) {
			f.onClose = func(*fakeReader) { clear(f.stores.routes) }
		}},
		"creates again": {"Provisioner", "second Setup created", func(f *fake) { f.features.Provisioner = fakeProvisioner{creates: true} }},
		"drops again":   {"Provisioner", "second Teardown", func(f *fake) { f.features.Provisioner = fakeProvisioner{drops: true} }},
		"fails its own check": {"Check", "the check table failed", func(f *fake) {
			f.features.Check = func(_ context.Context, report *relay.Report, _ relay.Usage) { report.Fail("table", "no table") }
		}},
		"has a History and no Provisioner": {"History", "has a Provisioner", func(f *fake) { f.features.History = endlessHistory{source: f} }},
		"reads past a range's end": {"History", "events of a range", func(f *fake) {
			f.features = relay.SourceFeatures{History: endlessHistory{source: f}, Provisioner: fakeProvisioner{}}
		}},
		"never fetches":              {"Fetch", "Fetch after the repair", withFetch(func(stub *relay.Event) *relay.Event { return stub })},
		"fetches with a new place":   {"Fetch", "the stub has the sequence", withFetch(func(*relay.Event) *relay.Event { return &relay.Event{} })},
		"consumes and starts late":   {"StartAtLatest", "refuses to start", func(f *fake) { f.features.ConsumedBy = "delete" }},
		"consumes and lists nothing": {"ConsumedBy", "no AwaitingRemoval", func(f *fake) { f.features.ConsumedBy = "delete" }},
		"consumes and lists too few": {"ConsumedBy", "lists 0 of the 10", func(f *fake) {
			f.features.ConsumedBy = "delete"
			f.awaitingRemoval = func(relay.Position) []relay.Mark { return nil }
		}},
	} {
		t.Run(name, func(t *testing.T) {
			check := sourceChecks[slices.IndexFunc(sourceChecks, func(check sourceCheck) bool { return check.name == c.check })]
			failure := failureOf(t, func(t testing.TB) {
				source := newFake()
				c.breakIt(source)
				check.runOn(t, source.fixture())
			})
			if !strings.Contains(failure, "rule: ") || !strings.Contains(failure, c.message) {
				t.Errorf("%s reported %q, want a rule and %q", c.check, failure, c.message)
			}
		})
	}
}

// brokenStore changes each write before a memory store gets it.
type brokenStore struct {
	*memoryStore
	change func(s *memoryStore, lease *relay.Lease, write *relay.StoreWrite)
}

func (s brokenStore) Renew(ctx context.Context, lease relay.Lease, write relay.StoreWrite) (relay.Notes, error) {
	s.change(s.memoryStore, &lease, &write)
	return s.memoryStore.Renew(ctx, lease, write)
}

func TestBrokenStoreFailsWithItsRule(t *testing.T) {
	for name, change := range map[string]func(*memoryStore, *relay.Lease, *relay.StoreWrite){
		"ExpiredHolderIsFenced":       func(s *memoryStore, lease *relay.Lease, _ *relay.StoreWrite) { lease.Epoch = s.all.epochs[s.route] },
		"CheckpointSurvivesAHandover": func(_ *memoryStore, _ *relay.Lease, write *relay.StoreWrite) { write.Checkpoint = nil },
		"ParkingJoinsTheCheckpoint":   func(_ *memoryStore, _ *relay.Lease, write *relay.StoreWrite) { write.Unpark = nil },
		"AmendingBringsNoSkippedEventBack": func(_ *memoryStore, _ *relay.Lease, write *relay.StoreWrite) {
			for i := range write.Park {
				write.Park[i].Amends = false
			}
		},
	} {
		check := storeChecks[slices.IndexFunc(storeChecks, func(check storeCheck) bool { return check.name == name })]
		failure := failureOf(t, func(t testing.TB) {
			var all MemoryStores
			check.runOn(t, func(route string) relay.Store { return brokenStore{&memoryStore{all: &all, route: route}, change} })
		})
		if !strings.Contains(failure, check.rule) {
			t.Errorf("%s reported %q", name, failure)
		}
	}
}

func TestReverseKeys(t *testing.T) {
	const given, want = `{"a":18446744073709551615,"b":[{"c":"\"","d":null},[]],"e":{}}`, `{"e": {}, "b": [{"d": null, "c": "\""}, []], "a": 18446744073709551615}`
	if got := reverseKeys([]byte(given)); string(got) != want {
		t.Errorf("got %s", got)
	}
}
