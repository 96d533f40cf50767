package sourcetest

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/relay/relay"
)

// Fixture is one empty database, and the ways to write to it and to read it. NewSource and Commit are required.
type Fixture struct {
	// NewSource returns a source that reads the database. The suite calls it again wherever it imitates a restart of relay.
	// If the source has a Provisioner, the suite calls its Setup before the first Commit.
	NewSource func() (relay.Source, error)
	// Commit durably writes events in order, as an application would. Each has an ID that is a UUID, an AggregateType,
	// an AggregateID, a Type, and a Payload that is a JSON object. To check that the source never returns work
	// that was rolled back, have Commit also write other events and roll them back.
	Commit func(ctx context.Context, events []relay.Event) error

	// Identify is for a source that makes up its own ids and payloads, as one that captures row changes does. It returns the ID
	// that Commit was given for an event, or "" for an event that no Commit caused, such as a row of a snapshot.
	// If Identify is nil, the source must return each event's fields as they were committed.
	Identify func(event *relay.Event) string
	// Discard removes the committed events behind the source's back, as a retention limit or a TRUNCATE would.
	// If it is nil, the suite does not check that the source reports a gap.
	Discard func(ctx context.Context) error
	// CommitStub commits an event so that the source cannot load it, and returns it as a stub with a Fault.Ref. The event's payload
	// has 1 MiB, so a lower size limit is enough. After repair, the next source from NewSource must be able to load the event.
	// If CommitStub is nil, the suite does not check Fetch.
	CommitStub func(ctx context.Context, event relay.Event) (repair func() error, err error)
}

type sourceCheck struct {
	name, rule string
	run        func(*sourceTest)
}

var sourceChecks = []sourceCheck{
	{"EveryEventOnceAndInOrder", "an open reader returns the events that were committed before it was opened, and later ones",
		(*sourceTest).everyEvent},
	{"StartAtEarliest", "a route that starts at Earliest gets every event that the source has", (*sourceTest).startAtEarliest},
	{"StartAtLatest", "a route that starts at Latest gets only later events", (*sourceTest).startAtLatest},
	{"Reached", "Reached is true only if every event before the end is before the position", (*sourceTest).reached},
	{"UntilEndsWithEOF", "a reader with Until returns every event before that position, and then io.EOF", (*sourceTest).until},
	{"CaughtUp", "a reader sets CaughtUp, but only once it has returned every event that was committed before it was opened",
		(*sourceTest).caughtUp},
	{"BatchBytes", "an event that is larger than BatchBytes comes in a batch of its own", (*sourceTest).largeEvent},
	{"StableAcrossRestarts", "an event has the same ID, Mark and Sequence each time that it is read", (*sourceTest).stable},
	{"ResumesAfterEveryBatch", "a reader that is opened at a batch's position returns all later events and no earlier one",
		(*sourceTest).resuming},
	{"PositionsSurviveReorderedKeys", "a position keeps its meaning if a store reorders its keys and changes its spacing",
		(*sourceTest).reorderedKeys},
	{"KeepsEventsUntilCommit", "a source discards an event only after Reader.Commit has passed it", (*sourceTest).keepsUncommitted},
	{"CommitAfterClose", "any goroutine may call Reader.Commit, even after Close, and Commit does not block", (*sourceTest).commitAfterClose},
	{"ReaderWithoutRouteChangesNothing", "a reader with no route changes nothing", (*sourceTest).readerWithoutRoute},
	{"ForeignPositionIsAGap", "Open returns a *GapError for a position that the source did not make", (*sourceTest).foreignPosition},
	{"DiscardedEventsAreAGap", "a source reports a *GapError if events after the position are gone", (*sourceTest).discarded},
	{"Provisioner", "Setup and Teardown are safe to repeat", (*sourceTest).provisioner},
	{"Check", "Check and CheckRoute report no failure for a source that works", (*sourceTest).doctor},
	{"History", "a History returns the events of a range as the route read them, and then io.EOF", (*sourceTest).history},
	{"Fetch", "Fetch returns a stub until the event is repaired, and then the event, with the stub's Sequence", (*sourceTest).fetch},
	{"ConsumedBy", "a source with ConsumedBy lists settled events in AwaitingRemoval until it has removed them", (*sourceTest).consuming},
}

// Run checks a source against the contract of relay.Source, with one subtest for each rule. Each subtest calls newFixture once,
// and newFixture may call t.Parallel. Run first makes one more fixture to learn the source's features, and leaves out the
// rules that do not apply.
//
// The suite reads as a route does. It stores its checkpoints in Source.Store, and only then calls Reader.Commit.
// It does not check the store itself; see RunStore.
func Run(t *testing.T, newFixture func(t *testing.T) Fixture) {
	t.Helper()
	t.Run("Rules", func(t *testing.T) {
		probe := newSourceTest(t, newFixture(t), "a Fixture makes a source")
		for _, check := range sourceChecks {
			if !check.appliesTo(probe.fixture, probe.source.Features()) {
				t.Logf("the rule %s does not apply", check.name)
				continue
			}
			t.Run(check.name, func(t *testing.T) { check.runOn(t, newFixture(t)) })
		}
	})
}

func (c sourceCheck) appliesTo(fixture Fixture, features relay.SourceFeatures) bool {
	switch c.name {
	case "DiscardedEventsAreAGap":
		return fixture.Discard != nil
	case "Provisioner":
		return features.Provisioner != nil
	case "Check":
		return features.Check != nil || features.CheckRoute != nil
	case "History":
		return features.History != nil
	case "Fetch":
		return features.Fetch != nil && fixture.CommitStub != nil
	case "ConsumedBy":
		return features.ConsumedBy != ""
	}
	return true
}

func (c sourceCheck) runOn(t testing.TB, fixture Fixture) {
	s := newSourceTest(t, fixture, c.rule)
	s.setUp(routeName)
	c.run(s)
}

func newSourceTest(t testing.TB, fixture Fixture, rule string) *sourceTest {
	if fixture.NewSource == nil || fixture.Commit == nil {
		t.Fatalf("a Fixture needs NewSource and Commit")
	}
	s := &sourceTest{ruleTest: ruleTest{TB: t, rule: rule}, fixture: fixture}
	s.restart()
	return s
}

const routeName = "app/sink"

// sourceTest is one check's run, on a fixture of its own.
type sourceTest struct {
	ruleTest
	fixture Fixture
	source  relay.Source
	// made counts the events that newEvent has returned.
	made int
}

// restart replaces the source, so that the new one has nothing in memory.
func (s *sourceTest) restart() {
	s.Helper()
	source, err := s.fixture.NewSource()
	s.succeeded("Fixture.NewSource", err)
	s.source = source
}

func (s *sourceTest) setUp(routes ...string) {
	s.Helper()
	if provisioner := s.source.Features().Provisioner; provisioner != nil {
		_, err := provisioner.Setup(s.Context(), routes)
		s.succeeded("Provisioner.Setup", err)
	}
}

func (s *sourceTest) end() relay.Position {
	s.Helper()
	end, err := s.source.End(s.Context())
	s.succeeded("Source.End", err)
	s.expectJSONObject(end)
	return end
}

// newEvent returns the next event of one of three aggregates, with so many bytes of text in its payload.
func (s *sourceTest) newEvent(size int) relay.Event {
	s.made++
	return relay.Event{
		// The ids fall, so that a source that sorts by id is caught.
		ID:            fmt.Sprintf("%08x-0000-4000-8000-%012d", 0xffffffff-uint32(s.made), s.made),
		AggregateType: "order",
		AggregateID:   fmt.Sprintf("order-%d", s.made%3),
		Type:          "OrderChanged",
		Payload:       fmt.Appendf(nil, `{"n": %d, "text": "é%s"}`, s.made, strings.Repeat("x", size)),
	}
}

// commit commits and returns new events. It puts several in each call of Fixture.Commit, so that batches end inside transactions.
func (s *sourceTest) commit(count int) []relay.Event {
	s.Helper()
	const perTransaction = 7
	var events []relay.Event
	for len(events) < count {
		transaction := make([]relay.Event, min(perTransaction, count-len(events)))
		for i := range transaction {
			transaction[i] = s.newEvent(smallEvent)
		}
		events = append(events, transaction...)
		s.succeeded("Fixture.Commit", s.fixture.Commit(s.Context(), transaction))
	}
	return events
}

// committedID returns the ID under which an event was committed, or "" if no Commit caused the event.
func (s *sourceTest) committedID(event *relay.Event) string {
	if s.fixture.Identify != nil {
		return s.fixture.Identify(event)
	}
	return event.ID
}
