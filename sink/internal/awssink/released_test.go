package awssink

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/internal/testkit/released"
)

func TestReleasedFormsOfWhatSQSWouldRefuse(t *testing.T) {
	var many []relay.Header
	for _, name := range []string{"h1", "h2", "h3", "h4", "h5", "traceparent"} {
		many = append(many, relay.Header{Name: name, Value: "v"})
	}
	var sent strings.Builder
	for _, event := range []relay.Event{
		{Type: "BinaryBody", AggregateID: "RL 101", Payload: []byte{0, 0xfb, 0xff, 0xfe}},
		{Type: "EmptyBody", Payload: []byte{}},
		{Type: "UnfitHeaders", AggregateID: "zürich", Payload: []byte("{}"), Headers: []relay.Header{
			{Name: "a b", Value: "<é>"}, {Name: "AWS.x", Value: "1"}, {Name: "encoding", Value: "own"}, {Name: "empty"}, {Name: "bell", Value: "\a"},
		}},
		{Type: "ManyHeaders", AggregateID: strings.Repeat("a", 129), Payload: []byte("{}"), Headers: many},
	} {
		event.ID, event.AggregateType, event.Sequence, event.Time = "e1", "flight", "1", time.Unix(1772361296, 0)
		encoder := testkit.Must(testkit.Must(format.New(format.Keys{}, format.Attributes))(t).NewEncoder(t.Context(), relay.WriteOptions{}))(t)
		message := newMessage(testkit.Must(encoder.Encode(t.Context(), &event))(t))
		fmt.Fprintf(&sent, "\ngroup %s\n", groupID(event.AggregateID))
		for _, attribute := range message.Attributes {
			fmt.Fprintf(&sent, "  %s: %s\n", attribute.Name, attribute.Value)
		}
		fmt.Fprintf(&sent, "  body %#q\n", message.Body)
	}
	released.Expect(t, "wire/sqs-escapes.txt", sent.String())
}
