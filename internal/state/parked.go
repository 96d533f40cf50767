package state

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/ordering"
)

const parkedVersion = 1

// Summary says what a parked event is and why it is parked. Its texts may be cut short.
type Summary struct {
	Version int `json:"version"`
	// Aggregate is the event's ordering.AggregateKey, and Size the length of its Body.
	Aggregate     string    `json:"aggregate"`
	Size          int       `json:"size"`
	ID            string    `json:"id"`
	AggregateType string    `json:"aggregate_type"`
	AggregateID   string    `json:"aggregate_id"`
	EventType     string    `json:"event_type"`
	ParkedAt      time.Time `json:"parked_at"`
	// Reason is empty for an event that only waits for an earlier one of its aggregate.
	Reason string `json:"reason,omitempty"`
	// Deferred is set for an event that was moved here because it waited too long. An aggregate is deferred, with all its
	// events, if its first stored event has this field. Otherwise the aggregate is parked.
	Deferred *Wait `json:"deferred,omitempty"`
	// Mapping is that of the event's Origin, if it has one.
	Mapping string `json:"mapping,omitempty"`
}

// Wait says what a deferred event waits for.
type Wait struct {
	// Target is set for the dead-letter target. Otherwise Destination and Partition are the event's relay.Lane.
	Target      bool   `json:"target,omitempty"`
	Destination string `json:"destination,omitempty"`
	Partition   int32  `json:"partition,omitempty"`
	// Reason is the last error. It is empty for an event that only waits for an earlier one of its aggregate.
	Reason string `json:"reason,omitempty"`
}

// WaitFor returns the Wait for a lane.
func WaitFor(lane relay.Lane) Wait {
	return Wait{Destination: lane.Destination, Partition: lane.Partition}
}

// Lane reverses WaitFor.
func (w Wait) Lane() relay.Lane {
	return relay.Lane{Destination: w.Destination, Partition: w.Partition}
}

// body is the first line of a Body. The payload's bytes follow it.
type body struct {
	ID            string      `json:"id"`
	AggregateType string      `json:"aggregate_type"`
	AggregateID   string      `json:"aggregate_id"`
	EventType     string      `json:"event_type"`
	Time          [2]int64    `json:"time"` // Unix seconds and nanoseconds; a stub's may be in any year
	Sequence      string      `json:"sequence"`
	Replay        string      `json:"replay,omitempty"`
	Headers       [][2]string `json:"headers,omitempty"`
	Null          bool        `json:"null,omitempty"`
	Fault         string      `json:"defect,omitempty"`
	RefOrigin     string      `json:"ref_origin,omitempty"`
	// BinaryKey is the aggregate's id if that is not UTF-8. AggregateID then has it in hex.
	BinaryKey []byte `json:"binary_key,omitempty"`

	Origin *relay.Origin `json:"origin,omitempty"`
	// Change is the typed form of a row change. The payload and the headers have its rendered form too, which older releases send.
	Change *relay.Change `json:"change,omitempty"`
}

// Abridge cuts a text to the length that a Summary keeps.
func Abridge(text string) string {
	const longest = 1000
	return strings.ToValidUTF8(text[:min(len(text), longest)], "")
}

// NewParked encodes an event.
func NewParked(ordinal uint64, event *relay.Event, reason string, now time.Time) relay.ParkedEvent {
	return encode(ordinal, event, reason, nil, now)
}

// NewDeferred is NewParked for a deferred event.
func NewDeferred(ordinal uint64, event *relay.Event, wait Wait, now time.Time) relay.ParkedEvent {
	wait.Destination = Abridge(wait.Destination)
	wait.Reason = Abridge(wait.Reason)
	return encode(ordinal, event, "", &wait, now)
}

func encode(ordinal uint64, event *relay.Event, reason string, wait *Wait, now time.Time) relay.ParkedEvent {
	event = format.Render(event)
	head := body{
		ID: event.ID, AggregateType: event.AggregateType, AggregateID: format.Text(event.AggregateID), EventType: event.Type,
		Time: [2]int64{event.Time.Unix(), int64(event.Time.Nanosecond())}, Sequence: event.Sequence, Replay: event.Replay, Null: event.Payload == nil,
		Origin: event.Origin, Change: event.Change,
	}
	if head.AggregateID != event.AggregateID {
		head.BinaryKey = []byte(event.AggregateID)
	}
	for _, header := range event.Headers {
		head.Headers = append(head.Headers, [2]string{header.Name, header.Value})
	}
	if event.Fault != nil {
		head.RefOrigin = event.Fault.RefOrigin
	}
	if err := event.Err(); err != nil {
		head.Fault = err.Error()
	}
	line, _ := json.Marshal(head) // Strings and numbers always encode.
	parked := relay.ParkedEvent{Ordinal: ordinal, Ref: event.Ref(), Body: append(append(line, '\n'), event.Payload...)}
	summary := Summary{
		Version: parkedVersion, Aggregate: ordering.AggregateKey(event), Size: len(parked.Body), ParkedAt: now.UTC(),
		ID: Abridge(event.ID), AggregateType: Abridge(event.AggregateType), AggregateID: Abridge(head.AggregateID),
		EventType: Abridge(event.Type), Reason: Abridge(reason), Deferred: wait,
	}
	if event.Origin != nil {
		summary.Mapping = event.Origin.Mapping
	}
	parked.Summary, _ = json.Marshal(summary) // Strings, numbers and the present time always encode.
	return parked
}

func unreadable(p relay.ParkedEvent, cause error) error {
	return relay.Misconfigured.Wrap(fmt.Errorf("cannot read parked event number %d: %w; "+
		"upgrade relay, or restore its state from a backup", p.Ordinal, cause))
}

// Describe decodes the Summary.
func Describe(p relay.ParkedEvent) (Summary, error) {
	var summary Summary
	if err := json.Unmarshal(p.Summary, &summary); err != nil {
		return summary, unreadable(p, err)
	}
	if summary.Version != parkedVersion {
		return summary, unreadable(p, fmt.Errorf("it has format %d", summary.Version))
	}
	return summary, nil
}

// Event decodes the Body, whose memory the event shares.
func Event(p relay.ParkedEvent) (*relay.Event, error) {
	line, payload, _ := bytes.Cut(p.Body, []byte("\n"))
	var head body
	if err := json.Unmarshal(line, &head); err != nil {
		return nil, unreadable(p, err)
	}
	event := &relay.Event{
		ID: head.ID, AggregateType: head.AggregateType, AggregateID: head.AggregateID, Type: head.EventType,
		Time: time.Unix(head.Time[0], head.Time[1]).UTC(), Sequence: head.Sequence, Replay: head.Replay,
		Origin: head.Origin, Change: head.Change,
	}
	if head.BinaryKey != nil {
		event.AggregateID = string(head.BinaryKey)
	}
	for _, header := range head.Headers {
		event.Headers = append(event.Headers, relay.Header{Name: header[0], Value: header[1]})
	}
	if !head.Null {
		event.Payload = payload
	}
	if head.Fault != "" || p.Ref != "" {
		event.Fault = &relay.Fault{Err: errors.New(head.Fault), Ref: p.Ref, RefOrigin: head.RefOrigin}
	}
	return event, nil
}
