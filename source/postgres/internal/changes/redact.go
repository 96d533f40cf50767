package changes

import (
	"bytes"
	"encoding/json"
	"errors"
	"math"
	"slices"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
)

// ColumnLists are a table's include_columns and exclude_columns.
type ColumnLists struct {
	Today            Table
	Include, Exclude []string
}

var (
	errStoredKey = errors.New("it was parked with a key that has a column which the config now keeps from being sent; " +
		"apply the change by hand and skip it, or let the column be sent")
	errStoredPayload = errors.New("its stored payload cannot be checked against include_columns and exclude_columns; skip it, or remove those keys")
)

// Redact takes the columns that the lists hide out of a change that was encoded earlier, plainly or
// in Debezium's envelope. It returns the same event if there are none.
func (c ColumnLists) Redact(event *relay.Event) *relay.Event {
	redacted := *event
	payload, readable := parseObject(event.Payload)
	if !readable && event.Payload != nil {
		redacted.Payload = nil
		redacted.SetFault(errStoredPayload)
		return &redacted
	}
	before, _ := parseObject(payload.get("before")) // It may be null, as may the next.
	after, _ := parseObject(payload.get("after"))
	row := after
	if len(row) == 0 {
		row = before
	}
	key := c.keyOf(event, row)
	hidden := func(name string) bool {
		if slices.Contains(c.Exclude, name) {
			return true
		}
		if len(c.Include) > 0 {
			return !slices.Contains(c.Include, name) && !slices.Contains(key, name)
		}
		return c.renamedToExcluded(row, name)
	}
	if edited := payload.without(hidden); edited != nil {
		redacted.Payload = edited
	} else if !slices.ContainsFunc(key, hidden) {
		return event
	}
	if slices.ContainsFunc(key, hidden) {
		return WithoutKey(redacted)
	}
	return &redacted
}

// WithoutKey makes a stub of a stored event whose key has a column that may not be sent.
func WithoutKey(event relay.Event) *relay.Event {
	event.AggregateID = ""
	event.Headers = nil
	event.SetFault(errStoredKey)
	return &event
}

// keyOf returns the columns from which the event's key was made, as far as that can be told.
func (c ColumnLists) keyOf(event *relay.Event, row object) (names []string) {
	for _, header := range event.Headers {
		if header.Name == format.ChangeKey {
			key, _ := parseObject([]byte(header.Value)) // A truncate has none.
			return key.names()
		}
	}
	if c.Today.Keyless() && event.AggregateID == event.AggregateType {
		return nil
	}
	var parts []json.RawMessage
	if json.Unmarshal([]byte(event.AggregateID), &parts) != nil {
		parts = nil
	}
	inKey := func(name string) bool {
		value := row.get(name)
		var text string
		if json.Unmarshal(value, &text) != nil {
			text = string(value)
		}
		return text != "" && text == event.AggregateID || slices.ContainsFunc(parts, func(part json.RawMessage) bool { return bytes.Equal(part, value) })
	}
	// Another column may have a key's value by chance, so today's keys are tried first.
	for _, key := range [][]string{c.Today.Identity, c.Today.Primary} {
		if len(key) == max(1, len(parts)) && !slices.ContainsFunc(key, func(name string) bool { return !inKey(name) }) {
			return key
		}
	}
	if names = slices.DeleteFunc(row.names(), func(name string) bool { return !inKey(name) }); len(names) > 0 {
		return names
	}
	// The key is of a type whose text differs from its JSON, such as a timestamp.
	return slices.DeleteFunc(slices.Clone(c.Today.Identity), func(name string) bool { return row.get(name) == nil })
}

// renamedToExcluded reports whether a name that the table no longer has stands where an excluded column is now.
func (c ColumnLists) renamedToExcluded(row object, name string) bool {
	numbers := c.Today.Numbers(row.names())
	at := slices.Index(row.names(), name)
	if at < 0 || numbers[at] != 0 {
		return false
	}
	first, last := at, at
	for first > 0 && numbers[first-1] == 0 {
		first--
	}
	for last+1 < len(numbers) && numbers[last+1] == 0 {
		last++
	}
	above, below := int16(0), int16(math.MaxInt16)
	if first > 0 {
		above = numbers[first-1]
	}
	if last+1 < len(numbers) {
		below = numbers[last+1]
	}
	// The old names between two known ones are matched, in order, with today's columns between the same two.
	var between []string
	for _, column := range c.Today.Columns {
		if column.Number > above && column.Number < below {
			between = append(between, column.Name)
		}
	}
	excluded := func(name string) bool { return slices.Contains(c.Exclude, name) }
	switch last - first + 1 {
	case len(between):
		return excluded(between[at-first])
	case len(slices.DeleteFunc(slices.Clone(between), excluded)):
		return false // The excluded ones were left out already.
	}
	return slices.ContainsFunc(between, excluded)
}

// object is a JSON object's members in their order, each value byte for byte.
type object []member

type member struct {
	name  string
	value json.RawMessage
}

func parseObject(text []byte) (members object, isObject bool) {
	decoder := json.NewDecoder(bytes.NewReader(text))
	if opening, err := decoder.Token(); err != nil || opening != json.Delim('{') {
		return nil, false
	}
	for decoder.More() {
		token, err := decoder.Token()
		name, isName := token.(string)
		var value json.RawMessage
		if err != nil || !isName || decoder.Decode(&value) != nil {
			return nil, false
		}
		members = append(members, member{name, value})
	}
	return members, true
}

func (o object) get(name string) json.RawMessage {
	for _, each := range o {
		if each.name == name {
			return each.value
		}
	}
	return nil
}

func (o object) names() []string {
	names := make([]string, len(o))
	for i, each := range o {
		names[i] = each.name
	}
	return names
}

func (o object) encode() []byte {
	text := []byte{'{'}
	for i, each := range o {
		if i > 0 {
			text = append(text, ',')
		}
		text = append(append(appendString(text, each.name), ':'), each.value...)
	}
	return append(text, '}')
}

// without encodes a change's payload less the hidden columns, or returns nil if it has none of them.
func (o object) without(hidden func(string) bool) []byte {
	var edited object
	changed := false
	for _, each := range o {
		switch each.name {
		case "before", "after":
			row, _ := parseObject(each.value) // It may be null.
			if kept := slices.DeleteFunc(slices.Clone(row), func(column member) bool { return hidden(column.name) }); len(kept) < len(row) {
				each.value, changed = kept.encode(), true
			}
		case "unchanged", "json_null":
			var names []string
			_ = json.Unmarshal(each.value, &names) // Layout.Event wrote it.
			kept := slices.DeleteFunc(slices.Clone(names), func(name string) bool {
				if each.name == "json_null" {
					_, name, _ = strings.Cut(name, ".")
				}
				return hidden(name)
			})
			if changed = changed || len(kept) < len(names); len(kept) == 0 {
				continue
			}
			var list payload
			list.appendNames("", kept)
			each.value = list.text
		}
		edited = append(edited, each)
	}
	if !changed {
		return nil
	}
	return edited.encode()
}
