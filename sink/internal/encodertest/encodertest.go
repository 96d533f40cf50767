// Package encodertest checks how a writer reports an encoder's error. No built-in format can fail, so it has an encoder that does.
package encodertest

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/testkit"
)

// Connect returns a writer that uses the encoder, and a function that lists the ids which its destination has stored.
type Connect func(t *testing.T, encoder format.Encoder) (writer relay.Writer, stored func() string)

var errCannotEncode = errors.New("cannot encode the event")

// Run publishes the events e1, e2 and e3 in one call, with an encoder that fails for one of them. That event must get the
// error and its outcome. A Serial writer must fail the later events without blaming them, and any other must send them.
func Run(t *testing.T, connect Connect) {
	ids := []string{"e1", "e2", "e3"}
	for _, outcome := range []relay.Outcome{relay.Rejected, relay.Retry, relay.Misconfigured} {
		for failing, id := range ids {
			t.Run(outcome.String()+" "+id, func(t *testing.T) {
				writer, stored := connect(t, failingEncoder{id: id, err: outcome.Wrap(errCannotEncode)})
				var accepted []string
				for i, result := range publish(t, writer, ids) {
					var correct bool
					switch {
					case i == failing:
						correct = result.Outcome == outcome && errors.Is(result.Err, errCannotEncode)
					case i > failing && writer.Limits().Serial:
						correct = result.Outcome != relay.Accepted && result.Outcome != relay.Rejected && result.Err != nil
					default:
						correct = result.Outcome == relay.Accepted
						accepted = append(accepted, ids[i])
					}
					if !correct {
						t.Errorf("%s has the result %s: %v", ids[i], result.Outcome, result.Err)
					}
				}
				if got, want := stored(), strings.Join(accepted, " "); got != want {
					t.Errorf("the destination stored %q, want %q", got, want)
				}
			})
		}
	}
}

func publish(t *testing.T, writer relay.Writer, ids []string) []relay.Result {
	var events []*relay.Event
	for _, id := range ids {
		events = append(events, &relay.Event{ID: id, AggregateID: id})
	}
	ctx, cancel := context.WithTimeout(t.Context(), testkit.Patience)
	defer cancel()
	return writer.Publish(ctx, testkit.Must(writer.Lane(ctx, events[0]))(t), events)
}

// failingEncoder fails for the event that has the id. The message of any other has the event's id as its body and its header.
type failingEncoder struct {
	id  string
	err error
}

func (e failingEncoder) Encode(_ context.Context, event *relay.Event) (format.Message, error) {
	if event.ID == e.id {
		return format.Message{}, e.err
	}
	return format.Message{Headers: []relay.Header{{Name: format.HeaderID, Value: event.ID}}, Body: []byte(event.ID)}, nil
}

func (e failingEncoder) EncodeInto(ctx context.Context, _ *format.Buffer, event *relay.Event) (format.Message, error) {
	return e.Encode(ctx, event)
}

// AppendKey gives every event the same key, and so the same lane.
func (failingEncoder) AppendKey(_ context.Context, key []byte, _ *relay.Event) ([]byte, error) {
	return key, nil
}
