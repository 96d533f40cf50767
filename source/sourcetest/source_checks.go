package sourcetest

import (
	"errors"
	"reflect"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/testkit"
)

const foreignPosition relay.Position = `{"kind": "another-source", "version": 1}`

func (s *sourceTest) everyEvent() {
	route := s.startRoute(routeName, relay.Earliest)
	want := s.commit(20)
	reading := route.open()
	s.expectEvents(reading.readToEnd(), want)
	route.checkpoint(reading)
	want = append(want, s.commit(20)...)
	s.expectEvents(reading.readToEnd(), want)

	// The route relies on an idle reader to return now and then.
	s.under("Next returns an empty batch when the source is idle").succeeded("Reader.Next", reading.tryNext())
	s.expectEvents(reading.events, want)
}

func (s *sourceTest) startAtEarliest() {
	want := s.commit(5)
	// A process may die after Start, and before it has stored the position.
	_, err := s.source.Start(s.Context(), routeName, relay.Earliest)
	s.succeeded("Source.Start", err)
	s.restart()
	route := s.startRoute(routeName, relay.Earliest)
	want = append(want, s.commit(5)...)
	s.expectEvents(route.open().readToEnd(), want)
}

func (s *sourceTest) startAtLatest() {
	if s.source.Features().ConsumedBy != "" {
		if _, err := s.source.Start(s.Context(), routeName, relay.Latest); err == nil {
			s.under("a source with ConsumedBy refuses to start at Latest").Fatalf("Start returned no error")
		}
		return
	}
	const lateRoute = "app/late"
	s.commit(5)
	s.setUp(routeName, lateRoute)
	route := s.startRoute(lateRoute, relay.Latest)
	want := s.commit(5)
	s.expectEvents(route.open().readToEnd(), want)
}

func (s *sourceTest) reached() {
	route := s.startRoute(routeName, relay.Earliest)
	want := s.commit(20)
	end := s.end()
	for _, position := range []relay.Position{route.stored.Position, "", foreignPosition} {
		if s.source.Reached(position, end) {
			s.Fatalf("the position %q has Reached %s, although %d events lie before that end", position, end, len(want))
		}
	}
	reading := route.open()
	reading.readUntil("a position has Reached Source.End", func() bool { return s.source.Reached(reading.position, end) })
	s.expectEvents(reading.events, want)

	s.commit(1)
	if later := s.end(); s.source.Reached(reading.position, later) {
		s.Fatalf("the position %s has Reached %s, although an event was committed between the two", reading.position, later)
	}
}

func (s *sourceTest) until() {
	route := s.startRoute(routeName, relay.Earliest)
	// The second reader has nothing to return.
	for _, count := range []int{20, 0} {
		want := s.commit(count)
		options := route.options()
		options.Until = s.end()
		reading := s.open(s.source.Open, options)
		s.expectEvents(reading.readToEOF(), want)
		if !s.source.Reached(reading.position, options.Until) {
			s.Fatalf("the reader returned io.EOF at %s, which has not Reached %s", reading.position, options.Until)
		}
		route.checkpoint(reading)
		reading.close()
	}
}

func (s *sourceTest) caughtUp() {
	route := s.startRoute(routeName, relay.Earliest)
	// The first reader has nothing to return.
	for _, count := range []int{0, 20} {
		want := s.commit(count)
		reading := route.open()
		reading.readUntil("a batch has CaughtUp", func() bool { return reading.caughtUp })
		s.expectEvents(reading.events, want)
		route.checkpoint(reading)
		reading.close()
	}
}

func (s *sourceTest) largeEvent() {
	route := s.startRoute(routeName, relay.Earliest)
	var want []relay.Event
	for _, size := range []int{0, smallEvent, 2 * batchBytes, 0, smallEvent, 2 * batchBytes} {
		want = append(want, s.newEvent(size))
	}
	s.succeeded("Fixture.Commit", s.fixture.Commit(s.Context(), slices.Clone(want)))
	s.expectEvents(route.open().readToEnd(), want)
}

func (s *sourceTest) stable() {
	route := s.startRoute(routeName, relay.Earliest)
	want := s.commit(20)
	first := route.open()
	first.readEvents(1, s.end())
	settled := len(first.events)
	progress := first.progress()
	s.expectEvents(first.readToEnd(), want)
	first.close()

	// The second reader starts at another position, so it cannot get the same values by counting from its start.
	route.save(progress)
	route.restart()
	second := route.open().readToEnd()
	s.expectSame(first.events, second, "ID", idOf)
	s.expectSame(first.events, second, "Mark", markOf)
	s.expectSame(first.events, second, "Sequence", sequenceOf)
	s.expectEvents(slices.Concat(first.events[:settled], second), want)
}

func (s *sourceTest) resuming() {
	s.resumeAfterEveryBatch(14, func(position relay.Position) relay.Position { return position })
}

func (s *sourceTest) reorderedKeys() {
	s.resumeAfterEveryBatch(7, func(position relay.Position) relay.Position { return relay.Position(reverseKeys([]byte(position))) })
}

// resumeAfterEveryBatch restarts after each batch that has events. It passes each stored position through rewrite.
func (s *sourceTest) resumeAfterEveryBatch(count int, rewrite func(relay.Position) relay.Position) {
	route := s.startRoute(routeName, relay.Earliest)
	want := s.commit(count)
	end := s.end()
	var got []*relay.Event
	for range count {
		route.stored.Position = rewrite(route.stored.Position)
		reading := route.open()
		reading.readEvents(1, end)
		got = append(got, reading.events...)
		route.checkpoint(reading)
		reading.close()
		route.restart()
		if len(s.committedOnly(got)) >= count {
			break
		}
	}
	route.stored.Position = rewrite(route.stored.Position)
	want = append(want, s.commit(3)...)
	last := route.open()
	s.expectEvents(append(got, last.readToEnd()...), want)
	if !s.source.Reached(rewrite(last.position), end) {
		s.Fatalf("the position %s has not Reached the earlier end %s", rewrite(last.position), end)
	}
}

func (s *sourceTest) keepsUncommitted() {
	route := s.startRoute(routeName, relay.Earliest)
	want := s.commit(20)
	first := route.open()
	s.expectEvents(first.readToEnd(), want)
	first.close()

	// The route has read everything, and the sink has taken only the first event.
	route.restart()
	second := route.open()
	s.expectEvents(second.readToEnd(), want)
	delivered := s.committedOnly(second.events)[0]
	progress := relay.Committed{Position: route.stored.Position, Settled: []relay.Mark{delivered.Mark}}
	route.save(progress)
	second.reader.Commit(progress)
	second.readToEnd()
	second.close()

	route.restart()
	s.expectEvents(append([]*relay.Event{delivered}, route.open().readToEnd()...), want)
}

func (s *sourceTest) commitAfterClose() {
	route := s.startRoute(routeName, relay.Earliest)
	s.commit(10)
	reading := route.open()
	reading.readToEnd()
	reading.close()
	progress := reading.progress()
	route.save(progress)
	done := make(chan error, 1)
	go func() {
		done <- panics.Catch(func() error {
			// A Commit that sends on a buffered channel blocks only when that is full.
			for range 100 {
				reading.reader.Commit(progress)
			}
			return nil
		})
	}()
	select {
	case err := <-done:
		s.succeeded("Commit after Close", err)
	case <-time.After(testkit.Patience):
		s.Fatalf("Commit has not returned within %s", testkit.Patience)
	}
	want := s.commit(3)
	route.restart()
	s.expectEvents(route.open().readToEnd(), want)
}

func (s *sourceTest) readerWithoutRoute() {
	route := s.startRoute(routeName, relay.Earliest)
	want := s.commit(10)
	before, err := route.store.Load(s.Context())
	s.succeeded("Store.Load", err)

	reading := s.open(s.source.Open, relay.ReadOptions{From: route.stored.Position})
	// With a History, the commands use such a reader only to check the position.
	if s.source.Features().History == nil {
		s.expectEvents(reading.readToEnd(), want)
		reading.reader.Commit(reading.progress())
		s.open(s.source.Open, relay.ReadOptions{From: s.end()}).close()
	}
	reading.close()

	after, err := route.store.Load(s.Context())
	s.succeeded("Store.Load", err)
	if !reflect.DeepEqual(before, after) {
		s.Fatalf("the route's record was %+v, and now is %+v", before, after)
	}
	s.expectEvents(route.open().readToEnd(), want)
}

func (s *sourceTest) foreignPosition() {
	s.startRoute(routeName, relay.Earliest)
	for _, name := range []string{routeName, ""} {
		_, err := s.tryOpen(s.source.Open, relay.ReadOptions{Route: name, From: foreignPosition, Start: relay.Earliest})
		if !isGap(err) {
			s.Fatalf("Open at %s gave %v", foreignPosition, err)
		}
	}
}

func isGap(err error) bool {
	_, found := errors.AsType[*relay.GapError](err)
	return found
}

func (s *sourceTest) discarded() {
	route := s.startRoute(routeName, relay.Earliest)
	s.commit(3)
	first := route.open()
	first.readToEnd()
	route.checkpoint(first)
	first.close()
	lost := s.commit(3)
	s.succeeded("Fixture.Discard", s.fixture.Discard(s.Context()))

	route.restart()
	reading, err := s.tryOpen(s.source.Open, route.options())
	for err == nil && !reading.caughtUp {
		err = reading.tryNext()
	}
	if !isGap(err) {
		s.Fatalf("%d unread events were discarded, and reading gave %v", len(lost), err)
	}
}
