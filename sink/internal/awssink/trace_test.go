package awssink

import (
	"fmt"
	"slices"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/testkit"
)

func TestTraceContextIsNeverPacked(t *testing.T) {
	trace := []relay.Header{{Name: "tracestate", Value: "a=1"}, {Name: "traceparent", Value: "00-ab-cd-01"}}
	for _, keys := range []format.Keys{{Format: "raw"}, {Format: "envelope"}, {Format: "cloudevents"}, {Format: "cloudevents", CloudEvents: format.CloudEvents{Mode: "binary"}}} {
		encoder := testkit.Must(testkit.Must(format.New(keys, format.Attributes))(t).NewEncoder(t.Context(), relay.WriteOptions{}))(t)
		for others := range 8 {
			for place := range others + 1 {
				for _, event := range []relay.Event{{Payload: []byte("{}")}, {Payload: []byte{0xff}, Replay: "again"}} {
					event.ID, event.AggregateType, event.AggregateID, event.Type, event.Sequence = "e1", "flight", "42", "Booked", "1"
					for n := range others {
						event.Headers = append(event.Headers, relay.Header{Name: fmt.Sprint("h", n), Value: "x"})
					}
					event.Headers = slices.Insert(event.Headers, place, trace...)
					got := newMessage(testkit.Must(encoder.Encode(t.Context(), &event))(t)).Attributes
					if len(got) > 10 || !slices.Contains(got, trace[0]) || !slices.Contains(got, trace[1]) {
						t.Fatalf("%+v: %q", keys, got)
					}
				}
			}
		}
	}
}
