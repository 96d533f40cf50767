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

// entryCopy is a stub's payload for one value of the attribute. A value that is no map is copied whole.
func entryCopy(entry JSON) []byte {
	if attributes := entry.Get("M"); attributes.is('{') {
		return attributes.only(entryAttributes)
	}
	return bytes.Clone(entry)
}

// recordCopy is a stub's payload for a record that could not be split into events. It has only what the capture would send.
func (c Capture) recordCopy(record *Record) []byte {
	switch {
	case c.Mode == Changes, !record.hasItem():
		return bytes.Clone(record.raw)
	case c.Mode == Outbox:
		return record.after.only(entryAttributes)
	}
	return entriesCopy(c.entries(record.after))
}

func entriesCopy(entries []JSON) []byte {
	text := []byte{'['}
	for _, entry := range entries {
		text = append(append(text, entryCopy(entry)...), ',')
	}
	return closeWith(text, ']')
}

// quotedKey finds the item's key in a stub's error.
var quotedKey = regexp.MustCompile(`, key "(?:[^"\\]|\\.)*"`)

// Redact applies the present config to a parked event.
// An earlier release stored a stub with its whole record, and so with all of the item.
func (c Capture) Redact(event *relay.Event) *relay.Event {
	if event.Fault == nil || c.Mode == Changes {
		return event
	}
	envelope, _ := Check(event.Payload) // Nil has no members.
	var record Record
	record.parse(envelope)
	if !record.hasItem() {
		return event
	}
	redacted := *event
	redacted.Payload = c.recordCopy(&record)
	b := builder{capture: c, record: &record}
	if c.Mode == Attribute {
		// The item's other entries are events of their own.
		redacted.Payload = entriesCopy(slices.DeleteFunc(c.entries(record.after), func(entry JSON) bool {
			name, hasID := b.entryName(entry)
			return hasID && name != "i"+event.ID
		}))
	}
	if b.keyText() != event.AggregateID {
		redacted.SetFault(errors.New(quotedKey.ReplaceAllLiteralString(event.Err().Error(), "")))
	}
	return &redacted
}
