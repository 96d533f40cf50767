package route_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/relay/relay"
)

const publishedLine = "sends %v to the %s: %v"

var errNoLane = relay.Rejected.Wrap(errors.New("no such topic"))

// simSink is a model sink as one process reaches it.
type simSink struct {
	*world
	p *process
}

// answerOf is a sink's onEvent, and so runs with the turn.
func (s *sim) answerOf(sink *world) func(context.Context, *relay.Event) error {
	return func(_ context.Context, event *relay.Event) error {
		if err := s.faultOf(sink, event); err != nil {
			return err
		}
		switch random := s.dice(event.ID); {
		case s.strikes(random, failedEvent):
			return oneOf(random, errDown, errDown, relay.Throttled.Wrap(errDown), relay.Throttled.Wrap(comeBackIn(upTo(random, time.Second))))
		case random.IntN(4) == 0 && s.strikes(random, brokenWriter):
			return oneOf(random, relay.Broken, relay.Misconfigured).Wrap(errDown)
		}
		return nil
	}
}

func (m simSink) Connect(ctx context.Context, options relay.WriteOptions) (relay.Writer, error) {
	return exchange(ctx, m.p, sinkPeer, "connect to "+m.role(), func() (relay.Writer, error) {
		model, err := m.world.Connect(ctx, options)
		writer := &simWriter{Writer: model, sink: m, busy: map[string]bool{}}
		if transactor := model.Features().Transactor; transactor != nil {
			m.p.sim.note(m.p.name, "fences the other writers")
			return simTransactor{writer, transactor}, err
		}
		return writer, err
	})
}

func (simSink) Features() relay.SinkFeatures { return relay.SinkFeatures{} }

func (m simSink) role() string {
	if m.world == m.p.sim.target {
		return "target"
	}
	return "sink"
}

type simWriter struct {
	relay.Writer
	sink simSink
	// calls are open, and busy has their aggregates.
	calls int
	busy  map[string]bool
}

func (w *simWriter) Lane(ctx context.Context, event *relay.Event) (relay.Lane, error) {
	s := w.sink.p.sim
	s.turn.Lock()
	defer s.turn.Unlock()
	if w.sink.world == s.world && errors.Is(s.eventFaults[event.ID], errNoLane) {
		s.failed[event.ID] = true
		return relay.Lane{}, errNoLane
	}
	if w.sink.world == s.world {
		return s.laneOf(s.original(event.ID)), nil
	}
	return w.Writer.Lane(ctx, event)
}

func (w *simWriter) Publish(ctx context.Context, lane relay.Lane, events []*relay.Event) []relay.Result {
	p, s := w.sink.p, w.sink.p.sim
	var hangs bool
	s.locked(func() {
		s.checkCall(w, events)
		hangs = slices.ContainsFunc(events, func(event *relay.Event) bool { return errors.Is(s.faultOf(w.sink.world, event), errHangs) })
	})
	if hangs {
		<-ctx.Done()
	}
	results, err := exchange(ctx, p, sinkPeer, "call with "+events[0].ID, func() ([]relay.Result, error) {
		results := w.Writer.Publish(ctx, lane, events)
		outcomes := make([]relay.Outcome, len(events))
		for i, result := range results {
			outcomes[i] = result.Outcome
		}
		if s.note(p.name, publishedLine, idsOf(events), w.sink.role(), outcomes); s.lease.Holder != p.name {
			s.counts["calls landed after a takeover"]++
		}
		return results, nil
	})
	if err != nil {
		results = make([]relay.Result, len(events))
		for i := range results {
			results[i].Err = err
		}
	}
	s.locked(func() {
		w.calls--
		for i, event := range events {
			if delete(w.busy, event.AggregateID); results[i].Outcome != relay.Accepted {
				s.failed[event.ID] = true
			} else {
				s.acceptedAt = time.Now()
			}
		}
	})
	return results
}

func idsOf(events []*relay.Event) []string {
	ids := make([]string, len(events))
	for i, event := range events {
		ids[i] = event.ID
	}
	return ids
}

type simTransactor struct {
	*simWriter
	model relay.Transactor
}

func (t simTransactor) Features() relay.WriterFeatures {
	if t.sink.p.sim.probes {
		return relay.WriterFeatures{Transactor: t, Probe: t.probe}
	}
	return relay.WriterFeatures{Transactor: t}
}

func (t simTransactor) probe(ctx context.Context, lane relay.Lane) error {
	s := t.sink.p.sim
	return send(ctx, t.sink.p, sinkPeer, "probe "+fmt.Sprint(lane), func() error {
		if lane == s.deadLane {
			return s.laneFault
		}
		return nil
	})
}

func (t simTransactor) Prepare(ctx context.Context) (string, error) {
	return exchange(ctx, t.sink.p, sinkPeer, "prepare", func() (string, error) { return t.model.Prepare(ctx) })
}

func (t simTransactor) Commit(ctx context.Context) error {
	return send(ctx, t.sink.p, sinkPeer, "commit", func() error {
		err := t.model.Commit(ctx)
		t.sink.p.sim.note(t.sink.p.name, "commits, with error %v", err)
		return err
	})
}

func (t simTransactor) Committed(ctx context.Context, token string) (bool, error) {
	s := t.sink.p.sim
	return exchange(ctx, t.sink.p, sinkPeer, "look for the token", func() (bool, error) {
		committed, err := t.model.Committed(ctx, token)
		if s.note(t.sink.p.name, "finds the last transaction committed: %t", committed); committed {
			s.counts["transactions found committed"]++
		} else {
			s.counts["transactions found aborted"]++
		}
		return committed, err
	})
}
