package format

import (
	"slices"
	"testing"

	"github.com/relay/relay"
)

func TestBinaryHeaders(t *testing.T) {
	event := &relay.Event{ID: "1", AggregateType: "a b", AggregateID: "Euro € 😀\"%\r\n", Payload: []byte("{}"), Headers: []relay.Header{{Name: "tenant", Value: "x?y"}}}
	for binding, wanted := range map[Binding][]relay.Header{
		Kafka: {{Name: "ce_subject", Value: event.AggregateID}, {Name: "ce_source", Value: "urn:x%3Fy:a%20b"}, {Name: "ce_type", Value: "event"}, event.Headers[0]},
		HTTP:  {{Name: "ce-subject", Value: "Euro%20%E2%82%AC%20%F0%9F%98%80%22%25%0D%0A"}, {Name: "content-type", Value: "application/json"}},
		NATS:  {{Name: "ce-aggregatetype", Value: "a%20b"}, {Name: "ce-datacontenttype", Value: "application/json"}},
	} {
		got := encode(t, cloudKeys("", "urn:{header.tenant}:{aggregate_type}{header.absent}"), binding, event).Headers
		for _, want := range wanted {
			if !slices.Contains(got, want) {
				t.Errorf("binding %d: no %q in %q", binding, want, got)
			}
		}
	}
}
