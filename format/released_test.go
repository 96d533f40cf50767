package format

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit/released"
)

func TestReleasedFormsOfAReplayedBinaryEvent(t *testing.T) {
	event := &relay.Event{
		ID: "e1", AggregateType: "flight", AggregateID: "RL101", Type: "Booked", Sequence: "1", Time: time.Unix(1772361296, 0),
		Payload: []byte{0, 0xfb, 0xff, 0xfe}, Replay: "replay-a64f262c/2026-03-01T10:35:20.5Z",
	}
	var sent strings.Builder
	for _, keys := range []Keys{
		{Format: "raw"}, {Format: "envelope"}, {Format: "debezium"}, {Format: "cloudevents"}, {Format: "cloudevents", CloudEvents: CloudEvents{Mode: "structured"}},
	} {
		message := encode(t, keys, Kafka, event)
		fmt.Fprintf(&sent, "\n%s\n", strings.TrimSpace(keys.Format+" "+keys.CloudEvents.Mode))
		for _, header := range message.Headers {
			fmt.Fprintf(&sent, "  %s: %s\n", header.Name, header.Value)
		}
		fmt.Fprintf(&sent, "  body %#q\n", message.Body)
	}
	released.Expect(t, "wire/replayed-binary.txt", sent.String())
}
