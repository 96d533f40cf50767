package capture

import (
	"bytes"
	"errors"
	"regexp"
	"slices"

	"github.com/relay/relay"
)

// entryAttributes are those of an entry, or of an outbox's item, from which an event is made.
var entryAttributes = []string{"id", "aggregate_type", "aggregate_id", "event_type", "payload", "headers", "created_at"}

// mappedOnly copies the entryAttributes of an item or a map, in DynamoDB's JSON.
func mappedOnly(attributes JSON) []byte {
	text := []byte{'{'}
	for name, value := range attributes.Members() {
		if slices.Contains(entryAttributes, name.Text()) {
			text = append(append(append(append(text, name...), ':'), value...), ',')
		}
	}
	return closeWith(text, '}')
}

// entryCopy is a stub's payload for one value of the attribute. A value that is no map is copied whole.
func entryCopy(entry JSON) []byte {
	if attributes := entry.Get("M"); attributes.is('{') {
		return mappedOnly(attributes)
	}
	return bytes.Clone(entry)
}

// recordCopy is a stub's payload for a record that could not be split into events. It has only what the capture would send.
func (c Capture) recordCopy(record *Record) []byte {
	switch {
	case c.Mode == Changes, record.keys == nil && record.before == nil && record.after == nil:
		return bytes.Clone(record.raw)
	case c.Mode == Outbox:
		return mappedOnly(record.after)
	}
	text := []byte{'['}
	for _, entry := range c.entries(record.after) {
		text = append(append(text, entryCopy(entry)...), ',')
	}
	return closeWith(text, ']')
}

// quotedKey finds the item's key in a stub's defect.
var quotedKey = regexp.MustCompile(`, key "(?:[^"\\]|\\.)*"`)

// Redact applies the present config to a parked event. An earlier release stored a stub with its whole record, and so with all of the item.
func (c Capture) Redact(event *relay.Event) *relay.Event {
	if event.Fault == nil || c.Mode == Changes {
		return event
	}
	envelope, _ := Check(event.Payload) // Nil has no members.
	var record Record
	if record.parse(envelope); record.keys == nil && record.before == nil && record.after == nil {
		return event
	}
	redacted := *event
	redacted.Payload = c.recordCopy(&record)
	if c.Mode == Attribute {
		// The item's other entries are events of their own.
		text, b := []byte{'['}, builder{Capture: c}
		for _, entry := range c.entries(record.after) {
			if name, hasID := b.entryName(entry); !hasID || name == "i"+event.ID {
				text = append(append(text, entryCopy(entry)...), ',')
			}
		}
		redacted.Payload = closeWith(text, ']')
	}
	if b := (builder{Capture: c, record: &record}); b.keyText() != event.AggregateID {
		redacted.SetFault(errors.New(quotedKey.ReplaceAllLiteralString(event.Err().Error(), "")))
	}
	return &redacted
}
