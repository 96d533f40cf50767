package route_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/testkit"
)

func TestStubReachesTheDeadLetterTargetOnlyIfTheFilterKeepsIt(t *testing.T) {
	simulate(t, func(w *world) {
		target := w.expireInto(0)
		w.config.Filter, w.config.OnReject = onlyWanted, route.DeadLetter
		w.commitWith("wanted", "yes", "a1")
		w.commitWith("wanted", "no", "b1")
		w.commit("c1", "d1")
		for _, event := range w.events {
			event.Fault, event.Payload = &relay.Fault{Err: errors.New("malformed")}, []byte("row")
		}
		w.events[3].Fault.AllHeaders = true
		w.start("a")
		pass(2 * time.Second)
		target.expectSent("a1")
		w.expectParked("c1")
	})
}

// redactingSource hides the word "secret" in payloads. An event whose key has it can no longer be sent.
type redactingSource struct{ relay.Source }

func (s redactingSource) Features() relay.SourceFeatures {
	return relay.SourceFeatures{Redact: s.Redact, HidesColumns: true}
}

func (redactingSource) Redact(_ context.Context, events []*relay.Event) ([]*relay.Event, error) {
	events = slices.Clone(events)
	for i, event := range events {
		if string(event.Payload) == "secret" {
			events[i] = new(*event)
			if events[i].Payload = []byte("clean"); strings.Contains(event.AggregateID, "secret") {
				events[i].AggregateID, events[i].Fault = "", &relay.Fault{Err: errors.New("its key is hidden")}
			}
		}
	}
	return events, nil
}

func TestParkedEventsAreScreenedByTheConfigOfToday(t *testing.T) {
	simulate(t, func(w *world) {
		w.config.InFlight = 1 // Concurrent calls would park the events in any order.
		w.onEvent = func(_ context.Context, event *relay.Event) error {
			return relay.Rejected.Wrap(fmt.Errorf("refused %s", event.Payload))
		}
		w.commitWith("wanted", "yes", "a1", "b1")
		w.commit("c-secret")
		for _, event := range w.events {
			event.Payload = []byte("secret")
		}
		w.events[1].AggregateID = "b-secret"
		first := w.start("a")
		pass(time.Second)
		first.stop()
		w.config.Source, w.config.Filter = redactingSource{modelSource{w}}, onlyWanted
		expectNoSecret := func(i *instance) {
			t.Helper()
			shown := fmt.Sprint(i.Stats().Parked, i.Status())
			testkit.Check(t, admin.VisitParked(t.Context(), w.config, func(parked route.Shown) { shown += fmt.Sprint(parked.Summary) }))
			if strings.Contains(shown, "secret") || !strings.Contains(shown, "a1") {
				t.Errorf("it shows %s", shown)
			}
		}

		w.onConnect = func() error { return errDown }
		second := w.start("b")
		pass(time.Second)
		expectNoSecret(second)
		w.with(func() { w.onConnect = nil })
		pass(10 * time.Second)
		expectNoSecret(second)
		w.expectParked("a1 b1")

		w.with(func() {
			w.onEvent = func(_ context.Context, event *relay.Event) error {
				if string(event.Payload) != "clean" {
					t.Errorf("sent %s", event.Payload)
				}
				return nil
			}
		})
		w.retry()
		w.expectSent("a1")

		// The event whose key was hidden is still whole.
		second.stop()
		w.config.Source, w.onEvent = modelSource{w}, nil
		w.start("c")
		pass(2 * time.Second)
		w.expectSent("a1 b1")
	})
}
