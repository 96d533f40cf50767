package capture

import (
	"bytes"
	"regexp"
)

// Untyped says what becomes of an outbox table's item that has no event_type.
type Untyped string

// The values of the key "without_event_type"; docs/reference/dynamodb.md describes them.
const (
	Detect Untyped = "detect"
	Ignore Untyped = "ignore"
	Reject Untyped = "reject"
)

var (
	// eventAttribute matches the attributes that only an event has, in any common spelling. Other items have id and created_at too.
	eventAttribute = regexp.MustCompile(
		`(?i)^(event[-_]?(type|name|data|payload)|detail[-_]?type|specversion|aggregate[-_]?(type|id)|payload|headers)$`)
	// eventKey matches a key value such as OUTBOX, EVENT#17 or ORDER#1#EVT#2.
	eventKey = regexp.MustCompile(`(?i)(^|#)(event|evt|outbox)s?(#|$)`)
	// typeAttribute matches an attribute that names the kind of an item, and eventKind a value of it such as Event or OutboxMessage.
	typeAttribute = regexp.MustCompile(`(?i)^_*((entity|item|record|message)[-_]?)?(type|typename|kind)$`)
	eventKind     = regexp.MustCompile(`(?i)^((domain|integration)?[-_]?event$|outbox)`)
	// bodyAttribute matches what other tools call an event's payload.
	bodyAttribute = regexp.MustCompile(`(?i)^(data|body|detail|message)$`)
)

// isOfAnotherTable is for Kinesis, where several tables may feed one stream.
func (c Capture) isOfAnotherTable(record *Record) bool {
	table := record.table.Bytes()
	return len(table) > 0 && string(table) != c.Table
}

// ignores reports whether an inserted item is not an event. An item that may be a malformed event is not ignored.
func (c Capture) ignores(record *Record) bool {
	if c.Untyped == Reject || !record.after.is('{') || record.after.Get("event_type") != nil {
		return false
	}
	return c.Untyped == Ignore || !looksLikeEvent(record)
}

// looksLikeEvent reports whether an item without an event_type may be an event that the application spells in another way.
func looksLikeEvent(record *Record) bool {
	var hasType, hasBody bool
	for name, value := range record.after.Members() {
		switch text := name.Bytes(); {
		case eventAttribute.Match(text):
			return true
		case typeAttribute.Match(text):
			if eventKind.Match(value.Get("S").Bytes()) {
				return true
			}
			hasType = true
		case bodyAttribute.Match(text):
			// Single-table designs also use the name data for an index's key, which is a plain string.
			hasBody = hasBody || value.Get("M") != nil || bytes.HasPrefix(value.Get("S").Bytes(), []byte("{"))
		}
	}
	for _, value := range record.keys.Members() {
		if eventKey.Match(value.Get("S").Bytes()) {
			return true
		}
	}
	return hasType && hasBody
}

// IsNewItem reports whether a record inserts an item into the capture's table.
func (c Capture) IsNewItem(record *Record) bool {
	return record.action == "insert" && !c.isOfAnotherTable(record)
}

// Expects tells an operator what the capture takes for an event, and what to check if it finds none.
func (c Capture) Expects() string {
	if c.Mode == Attribute {
		return "check that the application writes its events into the attribute " + c.Attribute + ", or correct the keys attribute and capture"
	}
	return "check that the application's event items have the attribute event_type, or correct the key capture"
}
