package sourcetest

import (
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
)

func (s *sourceTest) provisioner() {
	provisioner := s.source.Features().Provisioner
	routes := []string{routeName}
	route := s.startRoute(routeName, relay.Earliest)
	want := s.commit(5)

	s.succeeded("CheckSetup after Setup", provisioner.CheckSetup(s.Context(), routes, &relay.Survey{}))
	ctx, recorder := relay.WithRecorder(s.Context())
	_, err := provisioner.Setup(ctx, routes)
	s.succeeded("the second Setup", err)
	if created := recorder.Objects(); len(created) > 0 {
		s.Fatalf("the second Setup created %v", created)
	}
	route.restart()
	reading := route.open()
	s.expectEvents(reading.readToEnd(), want)
	reading.close()
	s.succeeded("Store.Release", route.store.Release(s.Context(), route.lease))

	plan, err := provisioner.PlanTeardown(s.Context(), routes)
	s.succeeded("PlanTeardown", err)
	s.succeeded("PlanTeardown", plan.Refusal)
	_, err = provisioner.Teardown(s.Context(), routeName)
	s.succeeded("Teardown", err)
	if dropped, err := provisioner.Teardown(s.Context(), routeName); dropped || err != nil {
		s.Fatalf("the second Teardown returned %t, %v; want false and no error", dropped, err)
	}
}

func (s *sourceTest) doctor() {
	features := s.source.Features()
	route := s.startRoute(routeName, relay.Earliest)
	want := s.commit(3)
	var report relay.Report
	if features.Check != nil {
		usage := relay.Usage{Routes: []string{routeName}, Known: []string{routeName}}
		if features.SlotPerRoute {
			usage.WithSlots = usage.Known
		}
		features.Check(s.Context(), &report, usage)
	}
	if features.CheckRoute != nil {
		features.CheckRoute(s.Context(), &report, routeName, route.stored.Position)
	}
	for _, finding := range report.Findings() {
		if finding.Level == relay.LevelFailure {
			s.Fatalf("the check %s failed: %s", finding.Check, finding.Message)
		}
	}
	s.expectEvents(route.open().readToEnd(), want)
}

// history saves a checkpoint as `relay checkpoint save` does. It then replays from there, and resets the route to there.
func (s *sourceTest) history() {
	features := s.source.Features()
	history := features.History
	if features.Provisioner == nil {
		s.under("a source with a History has a Provisioner").Fatalf("SourceFeatures.Provisioner is nil")
	}
	route := s.startRoute(routeName, relay.Earliest)
	s.commit(5)
	first := route.open()
	first.readToEnd()
	route.checkpoint(first)
	first.close()
	savepoint := s.saveCheckpoint(history, route)

	want := s.commit(10)
	request := relay.RangeRequest{Route: routeName, Live: route.stored.Position, Start: relay.Earliest, Pins: []relay.Savepoint{savepoint}}
	pending := s.readRange(history, request, relay.Bound{Named: relay.AtCheckpoint}, relay.Bound{Named: relay.Latest})
	s.expectEvents(pending, want)

	live := route.open()
	s.expectEvents(live.readToEnd(), want)
	s.expectSame(live.events, pending, "ID", idOf)
	route.checkpoint(live)
	live.close()
	later := s.commit(3)
	request.Live = route.stored.Position
	replayed := s.readRange(history, request, relay.Bound{Position: savepoint.Position}, relay.Bound{Named: relay.AtCheckpoint})
	s.expectEvents(replayed, want)
	s.expectSame(live.events, replayed, "ID", idOf)
	s.expectSame(live.events, replayed, "Sequence", sequenceOf)

	request.From = relay.Bound{Position: savepoint.Position}
	position, err := history.Move(s.Context(), request, func() error { return nil })
	s.succeeded("History.Move", err)
	route.save(relay.Committed{Position: position})
	s.expectEvents(route.open().readToEnd(), append(want, later...))
}

func (s *sourceTest) saveCheckpoint(history relay.History, route *route) relay.Savepoint {
	s.Helper()
	savepoint := relay.Savepoint{Name: "saved", Holder: routeName + "@saved", Position: route.stored.Position, Saved: time.Now()}
	s.succeeded("History.Pin", history.Pin(s.Context(), routeName, savepoint.Holder))
	store := s.source.Store(savepoint.Holder)
	defer store.Close()
	s.succeeded("Store.Reset", store.Reset(s.Context(), route.stored))
	cost, err := history.Cost(s.Context(), savepoint)
	s.succeeded("History.Cost", err)
	if cost.Lost != "" {
		s.Fatalf("a new savepoint is lost: %s", cost.Lost)
	}
	return savepoint
}

func (s *sourceTest) readRange(history relay.History, request relay.RangeRequest, from, to relay.Bound) []*relay.Event {
	s.Helper()
	request.From = from
	request.To = to
	planned, err := history.Plan(s.Context(), request)
	s.succeeded("History.Plan", err)
	reading := s.open(history.Read, relay.ReadOptions{From: planned.Position})
	defer reading.close()
	events := reading.readToEOF()
	if first, last := history.Progress(planned.Position), history.Progress(reading.position); first < 0 || first > last || last > 1 {
		s.under("History.Progress rises from 0 to 1").Fatalf("it is %v at the start of a range, and %v at the end", first, last)
	}
	return events
}

// fetch parks a stub, and fetches its event after the checkpoint has passed it. The source must keep the event meanwhile.
func (s *sourceTest) fetch() {
	route := s.startRoute(routeName, relay.Earliest)
	reading := route.open()
	reading.readToEnd()
	want := s.newEvent(1 << 20)
	repair, err := s.fixture.CommitStub(s.Context(), want)
	s.succeeded("Fixture.CommitStub", err)
	events := reading.readToEnd()
	if len(events) != 1 || events[0].Err() == nil || events[0].Ref() == "" {
		s.Fatalf("after CommitStub, the source returned %d events, want one with a Fault that has an Err and a Ref", len(events))
	}
	parked := state.NewParked(1, events[0], events[0].Err().Error(), time.Now())
	stub, err := state.Event(parked)
	s.succeeded("decoding the parked stub", err)
	route.parked = []relay.ParkedStub{{Ordinal: parked.Ordinal, Ref: parked.Ref, ID: stub.ID, Event: new(*stub)}}
	route.parked[0].Event.Payload = nil
	route.checkpoint(reading, parked)
	fetchParked := func() *relay.Event {
		s.Helper()
		fetched, err := s.source.Features().Fetch(s.Context(), stub)
		s.succeeded("Fetch", err)
		if fetched.Sequence != stub.Sequence {
			s.Fatalf("the stub has the sequence %q, and Fetch returned %q", stub.Sequence, fetched.Sequence)
		}
		return fetched
	}
	if fetchParked().Ref() == "" {
		s.Fatalf("before the repair, Fetch returned an event with no Fault.Ref")
	}
	reading.close()

	s.succeeded("the repair", repair())
	route.restart()
	reading = route.open()
	reading.readToEnd()
	route.checkpoint(reading)
	fetched := fetchParked()
	s.succeeded("Fetch after the repair", fetched.Err())
	s.expectEvents([]*relay.Event{fetched}, []relay.Event{want})
}

func (s *sourceTest) consuming() {
	route := s.startRoute(routeName, relay.Earliest)
	want := s.commit(10)
	first := route.open()
	if first.reader.Features().AwaitingRemoval == nil {
		s.Fatalf("the route's reader has no AwaitingRemoval")
	}
	s.expectEvents(first.readToEnd(), want)
	// The process dies after it has stored the checkpoint, and before it calls Commit.
	route.save(first.progress())
	first.close()
	if len(route.stored.Settled) < len(want) {
		s.Fatalf("AwaitingRemoval lists %d of the %d events that were read and not committed", len(route.stored.Settled), len(want))
	}

	route.restart()
	second := route.open()
	s.expectEvents(second.readToEnd(), nil)
	route.checkpoint(second)
	second.readUntil("AwaitingRemoval is empty after Commit", func() bool { return len(second.progress().Settled) == 0 })
	route.checkpoint(second)
	second.close()

	route.restart()
	s.expectEvents(route.open().readToEnd(), nil)
}
