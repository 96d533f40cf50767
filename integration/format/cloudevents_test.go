package format_test

import (
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/cloudtest"
	"github.com/relay/relay/internal/testkit"
)

func TestHTTPBindingIsReadByTheSDK(t *testing.T) {
	for _, mode := range []string{"binary", "structured"} {
		cloudEvents := testkit.Must(format.New(format.Keys{Format: "cloudevents", CloudEvents: format.CloudEvents{Mode: mode}}, format.HTTP))(t)
		encoder := testkit.Must(cloudEvents.NewEncoder(t.Context(), relay.WriteOptions{}))(t)
		for _, each := range cloudtest.Cases() {
			if each.Event.AggregateType != "flight" {
				continue // The SDK does not undo the binding's percent-encoding.
			}
			message := testkit.Must(encoder.Encode(t.Context(), each.Event))(t)
			headers := map[string]string{}
			for _, header := range message.Headers {
				headers[header.Name] = header.Value
			}
			each.Check(t, mode, "ce-", testbed.Message{Headers: headers, Body: message.Body})
		}
	}
}
