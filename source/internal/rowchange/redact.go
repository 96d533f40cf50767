package rowchange

import (
	"bytes"
	"encoding/json"
	"errors"
	"slices"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
)

// ColumnLists are a table's include_columns and exclude_columns.
type ColumnLists struct {
	Today            CurrentTable
	Include, Exclude []string
}

// CurrentTable is a table as the catalog describes it today. It is zero for a table that is gone.
type CurrentTable struct {
	// Columns are in the table's order.
	Columns []string
	// Identity lists the columns by which the log identifies a row, and Primary those of the primary key.
	Identity, Primary []string
	Keyless           bool
}

var (
	errStoredKey = errors.New("it was parked with a key that has a column which the config now keeps from being sent; " +
		"apply the change by hand and skip it, or let the column be sent")
	errStoredPayload = errors.New("its stored payload cannot be checked against include_columns and exclude_columns; " +
		"skip it, or remove those keys")
)

// Redact takes the columns that the lists hide out of a parked change: out of its payload, which is plain or
// Debezium's envelope, and out of its typed form. It returns the same event if it has no such column.
func (c ColumnLists) Redact(event *relay.Event) *relay.Event {
	redacted := *event
	payload, readable := parseObject(event.Payload)
	if !readable && event.Payload != nil {
		redacted.Payload = nil
		redacted.Change = nil
		redacted.SetFault(errStoredPayload)
		return &redacted
	}
	row, _ := parseObject(payload.get("after")) // It may be null, as may the next.
	if len(row) == 0 {
		row, _ = parseObject(payload.get("before"))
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
	edited := payload.without(hidden)
	if edited != nil {
		redacted.Payload = edited
		redacted.Change = withoutColumns(event.Change, hidden)
	}
	switch {
	case slices.ContainsFunc(key, hidden):
		return WithoutKey(redacted)
	case edited == nil:
		return event
	}
	return &redacted
}

// WithoutKey makes a stub of a stored event whose key has a column that may not be sent.
func WithoutKey(event relay.Event) *relay.Event {
	event.AggregateID = ""
	event.Headers = nil
	event.Change = nil
	event.SetFault(errStoredKey)
	return &event
}

// withoutColumns returns a copy of a typed change, which may be nil, less the hidden columns.
func withoutColumns(change *relay.Change, hidden func(string) bool) *relay.Change {
	if change == nil {
		return nil
	}
	table := *change.Table
	table.Columns = nil
	var kept []int
	for i, column := range change.Table.Columns {
		if !hidden(column.Name) {
			table.Columns = append(table.Columns, column)
			kept = append(kept, i)
		}
	}
	redacted := *change
	redacted.Table = &table
	redacted.Before = copyValues(change.Before, kept)
	redacted.After = copyValues(change.After, kept)
	return &redacted
}

// keyOf returns the columns from which the event's key was made, as far as that can be told.
func (c ColumnLists) keyOf(event *relay.Event, row object) []string {
	if text, found := format.Header(event, format.HeaderChangeKey); found {
		key, _ := parseObject([]byte(text)) // A truncate has none.
		return key.names()
	}
	if c.Today.Keyless && event.AggregateID == event.AggregateType {
		return nil
	}
	// The id of a key with several columns is a JSON array.
	var parts []json.RawMessage
	if json.Unmarshal([]byte(event.AggregateID), &parts) != nil {
		parts = nil
	}
	notInID := func(name string) bool {
		value := row.get(name)
		var text string
		if json.Unmarshal(value, &text) != nil {
			text = string(value)
		}
		if text != "" && text == event.AggregateID {
			return false
		}
		return !slices.ContainsFunc(parts, func(part json.RawMessage) bool { return bytes.Equal(part, value) })
	}
	// Another column may have a key's value by chance, so today's keys are tried first.
	for _, key := range [][]string{c.Today.Identity, c.Today.Primary} {
		if len(key) == max(1, len(parts)) && !slices.ContainsFunc(key, notInID) {
			return key
		}
	}
	if names := slices.DeleteFunc(row.names(), notInID); len(names) > 0 {
		return names
	}
	// The key is of a type whose text differs from its JSON, such as a timestamp.
	return slices.DeleteFunc(slices.Clone(c.Today.Identity), func(name string) bool { return row.get(name) == nil })
}

// renamedToExcluded reports whether a name that the table no longer has stands where an excluded column is now.
func (c ColumnLists) renamedToExcluded(row object, name string) bool {
	names, today := row.names(), c.Today.Columns
	at := slices.Index(names, name)
	if at < 0 || slices.Contains(today, name) {
		return false
	}
	// The run of old names from first to last is matched, in order, with today's columns between the same two neighbours.
	first, last := at, at
	for first > 0 && !slices.Contains(today, names[first-1]) {
		first--
	}
	for last+1 < len(names) && !slices.Contains(today, names[last+1]) {
		last++
	}
	start, end := 0, len(today)
	if first > 0 {
		start = slices.Index(today, names[first-1]) + 1
	}
	if last+1 < len(names) {
		end = max(start, slices.Index(today, names[last+1]))
	}
	between := today[start:end]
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
		text = append(format.AppendString(text, each.name), ':')
		text = append(text, each.value...)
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
			kept := slices.DeleteFunc(slices.Clone(row), func(column member) bool { return hidden(column.name) })
			if len(kept) < len(row) {
				each.value = kept.encode()
				changed = true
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
			changed = changed || len(kept) < len(names)
			if len(kept) == 0 {
				continue
			}
			each.value = appendNames(nil, kept)
		}
		edited = append(edited, each)
	}
	if !changed {
		return nil
	}
	return edited.encode()
}
