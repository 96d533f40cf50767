// Package sinkdriver has the helpers with which the tests of the built-in sinks call them.
package sinkdriver

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/sink/sinktest"
)

// Events makes numbered events with small payloads, one for each aggregate named.
func Events(aggregates ...string) []*relay.Event {
	events := make([]*relay.Event, len(aggregates))
	for i, aggregate := range aggregates {
		events[i] = &relay.Event{
			ID: fmt.Sprintf("e%d", i+1), AggregateType: "flight", AggregateID: aggregate, Type: "Booked",
			Time:     time.Date(2026, 3, 1, 12, 34, 56, 780_000_000, time.FixedZone("", 2*3600)),
			Sequence: fmt.Sprintf("%06d", i+1), Payload: fmt.Appendf(nil, `{"n":%d}`, i+1), Mark: relay.Mark{Minor: uint64(i + 1)},
		}
	}
	return events
}

// IDs lists the messages' ids, with spaces between.
func IDs[Message testbed.Message | sinktest.Message](messages []Message) string {
	ids := make([]string, len(messages))
	for i, message := range messages {
		ids[i] = sinktest.Message(message).Headers["id"]
	}
	return strings.Join(ids, " ")
}

// Driver is a connected writer.
type Driver struct {
	relay.Writer
	// Timeout is each call's deadline.
	Timeout time.Duration

	t        *testing.T
	warnings sync.Map
}

// TryConnect connects until the test ends.
func TryConnect(t *testing.T, sink relay.Sink, scope string) (*Driver, error) {
	d := &Driver{Timeout: testkit.Patience, t: t}
	ctx, cancel := context.WithTimeout(t.Context(), testkit.Patience)
	defer cancel()
	var err error
	d.Writer, err = sink.Connect(ctx, relay.WriteOptions{
		Scope: scope, Calls: 4, Timeout: 20 * time.Second,
		Warn: func(kind, message string) { d.warnings.Store(kind, message) },
	})
	if err == nil {
		t.Cleanup(d.Close)
	}
	return d, err
}

// Connect is TryConnect for a sink that should work.
func Connect(t *testing.T, sink relay.Sink) *Driver {
	t.Helper()
	return testkit.Must(TryConnect(t, sink, "scope"))(t)
}

// Warned reports whether the sink has given a warning of the kind.
func (d *Driver) Warned(kind string) bool {
	_, warned := d.warnings.Load(kind)
	return warned
}

// Call makes one call in the first event's lane.
func (d *Driver) Call(events ...*relay.Event) []relay.Result {
	d.t.Helper()
	lane := testkit.Must(d.Lane(d.t.Context(), events[0]))(d.t)
	ctx, cancel := context.WithTimeout(d.t.Context(), d.Timeout)
	defer cancel()
	return d.Publish(ctx, lane, events)
}

// Expect makes one call and checks its outcomes, given with spaces between. The last one stands for the rest.
func (d *Driver) Expect(outcomes string, events ...*relay.Event) []relay.Result {
	d.t.Helper()
	results, wanted := d.Call(events...), strings.Fields(outcomes)
	if len(results) != len(events) {
		d.t.Fatalf("%d results for %d events", len(results), len(events))
	}
	for i, result := range results {
		if want := wanted[min(i, len(wanted)-1)]; result.Outcome.String() != want || (result.Err == nil) != (want == "accepted") {
			d.t.Fatalf("event %s: %s (%v), want %s", events[i].ID, result.Outcome, result.Err, want)
		}
	}
	return results
}
