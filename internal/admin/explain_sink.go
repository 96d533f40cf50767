package admin

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/state"
)

// message is one of an event's messages in the sink.
type message struct {
	place    Place
	replayed bool
}

// readSinks reads all the pipeline's sinks at once, so that those that are down share one wait.
func (s *eventSearch) readSinks(ctx context.Context) {
	if s.request.SinkTimeout <= 0 {
		return
	}
	ids := s.ids()
	if len(ids) == 0 && s.request.ID != "" {
		ids = []string{state.Abridge(s.request.ID)}
	}
	ctx, cancel := context.WithTimeout(ctx, s.request.SinkTimeout)
	defer cancel()
	var reading sync.WaitGroup
	for _, r := range s.routes {
		reading.Go(func() {
			err := panics.Catch(func() error { return r.readSink(ctx, ids) })
			if err != nil && ctx.Err() != nil {
				err = fmt.Errorf("that takes longer than --sink-timeout, which is %s", s.request.SinkTimeout)
			}
			if err != nil {
				r.caveat("cannot read the sink back, so the checkpoint and the records decide: %v", err)
			}
		})
	}
	reading.Wait()
	for _, r := range s.routes {
		for _, id := range ids {
			if len(r.trace(id).messages) > 0 {
				s.admit(id, "")
			}
		}
	}
}

// readSink looks for the events that the route may have sent.
func (r *routeSearch) readSink(ctx context.Context, ids []string) error {
	wanted := map[string]*trace{}
	for _, id := range ids {
		if t := r.trace(id); t.stored == nil && t.side != relay.After && r.judge(t).Fate != FateFiltered {
			wanted[id] = t
		}
	}
	if len(wanted) == 0 || r.record.Position == "" {
		return nil
	}
	sink := r.config.Sink
	if passive := sink.Features().Passive; passive != nil {
		sink = passive()
	}
	// No route has the empty scope, so this fences no running writer.
	writer, err := route.Connect(ctx, r.config.Name, route.WithNotes(sink, r.record.Notes), &r.config.Tuning, "", func(_, _ string) {})
	if err != nil {
		return err
	}
	defer writer.Close()
	if writer.Features().Reread == nil {
		return nil
	}
	lanes, err := findLanes(ctx, writer, wanted)
	if err != nil {
		return err
	}
	for _, destination := range slices.Sorted(maps.Keys(lanes)) {
		if err := rereadDestination(ctx, writer, destination, wanted, lanes[destination]); err != nil {
			return err
		}
	}
	return nil
}

// findLanes returns each destination with the lanes of its events. An event that the source no longer has, or that the sink
// refuses, has no lane. It is looked for in all of those destinations.
func findLanes(ctx context.Context, writer relay.Writer, wanted map[string]*trace) (map[string]map[*trace]relay.Lane, error) {
	lanes := map[string]map[*trace]relay.Lane{}
	if fixed := writer.Features().Destination; fixed != "" {
		lanes[fixed] = map[*trace]relay.Lane{}
	}
	for _, t := range wanted {
		event := t.found.Event
		if event == nil || event.Fault != nil {
			continue
		}
		lane, err := writer.Lane(ctx, event)
		if err != nil && relay.ResultOf(err).Outcome != relay.Rejected {
			return nil, err
		}
		if err != nil {
			continue
		}
		if lanes[lane.Destination] == nil {
			lanes[lane.Destination] = map[*trace]relay.Lane{}
		}
		lanes[lane.Destination][t] = lane
	}
	return lanes, nil
}

// rereadDestination stops once each event has a message from the route, and removes such events from wanted.
func rereadDestination(ctx context.Context, writer relay.Writer, destination string, wanted map[string]*trace, lanes map[*trace]relay.Lane) error {
	if len(wanted) == 0 {
		return nil
	}
	var sawMessage, sawID bool
	coverage, err := writer.Features().Reread(ctx, destination, func(receipt relay.Receipt) error {
		sawMessage, sawID = true, sawID || receipt.ID != ""
		id := state.Abridge(receipt.ID)
		t := wanted[id]
		if t != nil && (!receipt.Replayed || len(t.messages) < maxRecordsPerEvent) {
			t.messages = append(t.messages, message{placeOf(destination, receipt), receipt.Replayed})
		}
		if t != nil && !receipt.Replayed {
			delete(wanted, id)
		}
		if len(wanted) == 0 {
			return errStopReading
		}
		return nil
	})
	if len(wanted) == 0 {
		return nil
	}
	if err == nil && sawMessage && !sawID {
		err = errors.New("none of its messages carries an event's id")
	}
	if err != nil {
		return err
	}
	for t, lane := range lanes {
		since, trimmed := coverage.Since[lane]
		t.absent = len(t.messages) == 0 && coverage.Compacted == "" && (!trimmed || t.settledAfter().After(since))
	}
	return nil
}
