package wire_test

import (
	"slices"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/cloudtest"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/internal/wire"
)

func cloudEvents(t *testing.T, keys relay.CloudEvents, binding wire.Binding) wire.Format {
	return testkit.Must(wire.ParseFormat(wire.Keys{Format: "cloudevents", CloudEvents: keys}, wire.Raw, binding))(t)
}

func TestHTTPBindingIsReadByTheSDK(t *testing.T) {
	for _, mode := range []string{"binary", "structured"} {
		for _, each := range cloudtest.Cases() {
			if each.Event.AggregateType != "flight" {
				continue // The SDK does not undo the binding's percent-encoding.
			}
			message := cloudEvents(t, relay.CloudEvents{Mode: mode}, wire.HTTP).Message(each.Event)
			headers := map[string]string{}
			for _, header := range message.Headers {
				headers[header.Name] = header.Value
			}
			each.Check(t, mode, "ce-", testbed.Message{Headers: headers, Body: message.Body})
		}
	}
}

func TestBinaryHeaders(t *testing.T) {
	event := &relay.Event{ID: "1", AggregateType: "a b", AggregateID: "Euro € 😀\"%\r\n", Payload: []byte("{}"), Headers: []relay.Header{{Name: "tenant", Value: "x?y"}}}
	for binding, wanted := range map[wire.Binding][]relay.Header{
		wire.Kafka: {{Name: "ce_subject", Value: event.AggregateID}, {Name: "ce_source", Value: "urn:x%3Fy:a%20b"}, {Name: "ce_type", Value: "event"}, event.Headers[0]},
		wire.HTTP:  {{Name: "ce-subject", Value: "Euro%20%E2%82%AC%20%F0%9F%98%80%22%25%0D%0A"}, {Name: "content-type", Value: "application/json"}},
		wire.NATS:  {{Name: "ce-aggregatetype", Value: "a%20b"}, {Name: "ce-datacontenttype", Value: "application/json"}},
	} {
		got := cloudEvents(t, relay.CloudEvents{Source: "urn:{header.tenant}:{aggregate_type}{header.absent}"}, binding).Message(event).Headers
		for _, want := range wanted {
			if !slices.Contains(got, want) {
				t.Errorf("binding %d: no %q in %q", binding, want, got)
			}
		}
	}
}
