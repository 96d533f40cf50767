package sinktest

import (
	"context"
	"errors"
	"slices"

	"github.com/relay/relay"
)

// This file has the rules on the optional features.

func (w *writer) prepare() (token string) {
	w.session.t.Helper()
	w.session.must("Prepare", func(ctx context.Context) (err error) {
		token, err = w.features.Transactor.Prepare(ctx)
		return err
	})
	return token
}

func (w *writer) expectCommitted(token string, want bool) {
	w.session.t.Helper()
	var got bool
	w.session.must("Committed", func(ctx context.Context) (err error) {
		got, err = w.features.Transactor.Committed(ctx, token)
		return err
	})
	if got != want {
		w.session.fail("Committed returned %t for an earlier writer's last transaction, want %t", got, want)
	}
}

func testTransactor(s *session) {
	first := s.connect()
	events := newEvents("a", "a", "a", "a")
	first.send(events[0])
	// A writer of another route must not fence this one.
	route := s.options.Route
	s.options.Route += "-other"
	s.connect().close()
	s.options.Route = route
	committed := first.prepare()
	s.must("Commit", first.features.Transactor.Commit)

	second := s.connect()
	second.expectCommitted(committed, true)
	second.send(events[1])
	abandoned := second.prepare()

	third := s.connect()
	if s.try("Commit", second.features.Transactor.Commit) == nil {
		s.fail("a writer committed after a new writer of the same route and scope had connected")
	}
	third.expectCommitted(abandoned, false)
	third.send(events[2])
	third.checkpoint()
	third.send(events[3])
	third.close()
	s.connect() // This ends the open transaction, if Close did not.
	s.expectIDs(s.read(), "e1 e3")
}

func testConfirm(s *session) {
	w := s.connect()
	events := newEvents("a", "a")
	s.must("Confirm before any event", w.features.Confirm)
	w.send(events[0])
	var concurrentErr error
	wait := s.start(s.statement, "Confirm", patience, func(ctx context.Context) { concurrentErr = w.features.Confirm(ctx) })
	s.must("Confirm", w.features.Confirm)
	wait()
	if concurrentErr != nil {
		s.fail("one of two concurrent calls of Confirm failed: %v", concurrentErr)
	}
	s.expectIDs(s.read(), "e1")

	if s.subject.Discard == nil {
		return
	}
	s.subject.Discard()
	if w.call(patience, events[1])[0].Outcome == relay.Accepted && s.try("Confirm", w.features.Confirm) == nil {
		s.fail("Confirm returned nil although the destination dropped event %s", events[1].ID)
	}
}

func testReread(s *session) {
	w := s.connect()
	events := newEvents("a", "a", "a")
	events[2].Replay = "r1"
	w.send(events...)
	w.checkpoint()

	// `relay verify` reads through the passive sink, if there is one.
	if passive := s.subject.Sink.Features().Passive; passive != nil {
		w = s.connectTo(passive())
	}
	destination := w.lane(events[0]).Destination
	if only := w.features.Destination; only != "" && only != destination {
		s.fail("the feature Destination is %q, but Lane gives %q", only, destination)
	}
	reread := func(visit func(relay.Receipt) error) error {
		return s.try("Reread", func(ctx context.Context) error {
			_, err := w.features.Reread(ctx, destination, visit)
			return err
		})
	}
	for range 2 {
		var receipts []relay.Receipt
		err := reread(func(receipt relay.Receipt) error {
			receipts = append(receipts, receipt)
			return nil
		})
		if err != nil || !slices.EqualFunc(receipts, events, isReceiptOf) {
			s.fail("e1, e2 and a replay of e3 are stored, and Reread gave %+v and the error %v", receipts, err)
		}
	}
	visits, stop := 0, errors.New("stop")
	err := reread(func(relay.Receipt) error {
		visits++
		return stop
	})
	if !errors.Is(err, stop) || visits != 1 {
		s.fail("the visitor returned an error, and Reread made %d visits and returned %v", visits, err)
	}
	s.expectIDs(s.read(), "e1 e2 e3")
}

func isReceiptOf(receipt relay.Receipt, event *relay.Event) bool {
	return receipt.ID == event.ID && receipt.Replayed == (event.Replay != "") && (receipt.Written.IsZero() || receipt.Written.Equal(event.Time))
}

func testCheck(s *session) {
	check := s.subject.Sink.Features().Check
	w := s.connect()
	w.send(newEvents("a")...)
	report := &relay.Report{}
	s.start(s.statement, "Check", patience, func(ctx context.Context) { check(ctx, report, s.options) })()
	findings := report.Findings()
	if len(findings) == 0 {
		s.fail("Check reported nothing; report at least relay.CheckConnection")
	}
	for _, finding := range findings {
		if finding.Level == relay.LevelFailure {
			s.fail("Check reported a failure of %s: %s", finding.Check, finding.Message)
		}
	}
	w.checkpoint()
	s.expectIDs(s.read(), "e1")
}

func testCompaction(s *session) {
	compaction := s.subject.Sink.Features().Compaction
	event := newEvents("a")[0]
	topic := s.connect().lane(event).Destination
	if got := compaction.TopicOf(event); got != topic || !compaction.MayWrite(topic) {
		s.fail("Lane gives %q, TopicOf gives %q, and MayWrite gives %t", topic, got, compaction.MayWrite(topic))
	}
	s.must("Policies", func(ctx context.Context) error {
		policies, err := compaction.Policies(ctx, s.options.Timeout)
		if _, listed := policies.Existing[topic]; err == nil && !listed {
			return errors.New("the result does not list the topic " + topic)
		}
		return err
	})
}
