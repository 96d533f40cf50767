package rowchange

import (
	"bytes"
	"unicode/utf8"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/source/internal/outboxrow"
)

// Change is what happened to one row, as a source has decoded it. Its rows follow a Layout, and may
// share memory that the source reuses. A row that is not known is empty.
type Change struct {
	// Type is the event's, such as relay.ChangeInsert.
	Type          string
	Before, After relay.Row
	// KeyOnly says that Before's columns outside the key mean nothing.
	KeyOnly bool
	// Moved is the row under its other key, for the delete and the insert that a change of key makes.
	Moved relay.Row
}

// SplitKeyChange returns the two changes that stand for an update of a row's key.
func (c Change) SplitKeyChange() (deleted, inserted Change) {
	deleted = Change{Type: relay.ChangeDelete, Before: c.Before, KeyOnly: c.KeyOnly, Moved: c.After}
	inserted = Change{Type: relay.ChangeInsert, After: c.After, Moved: c.Before}
	return deleted, inserted
}

// keyedRow is the row whose key the event has.
func (c Change) keyedRow() relay.Row {
	if c.Type == relay.ChangeDelete {
		return c.Before
	}
	return c.After
}

// Event returns the change with its JSON payload, and with no id, time, sequence or mark yet.
// The event is a stub if it would be larger than the limit.
func (l *Layout) Event(change Change, limit int) *relay.Event {
	event := &relay.Event{AggregateType: l.Table, Type: change.Type, Barrier: change.Type == relay.ChangeTruncate}
	if change.Type != relay.ChangeTruncate {
		id, err := l.ID(change.keyedRow())
		event.AggregateID = id
		event.SetFault(err)
	}
	payload, omitted := l.payload(change)
	size := event.Size() + len(payload) + omitted
	switch {
	case size > limit || omitted > 0:
		event.SetFault(outboxrow.TooLarge(size, limit))
	case !utf8.Valid(payload):
		event.SetFault(outboxrow.ErrNotUTF8)
	default:
		event.Payload = payload
	}
	return event
}

// payload also returns the size of the values that were too large to load.
func (l *Layout) payload(change Change) (text []byte, omitted int) {
	capacity := 32
	for _, row := range [...]relay.Row{change.Before, change.After} {
		for i, value := range row {
			if !l.Columns[i].Hidden {
				capacity += len(l.Columns[i].Name) + len(value.Text) + 8
			}
		}
	}
	w := payloadWriter{layout: l, text: make([]byte, 0, capacity)}
	w.writeRow(`{"before":`, "before.", change.Before, change.KeyOnly)
	w.writeRow(`,"after":`, "after.", change.After, false)
	w.writeNames(`,"unchanged":`, w.unchanged)
	w.writeNames(`,"json_null":`, w.jsonNulls)
	return append(w.text, '}'), w.omitted
}

type payloadWriter struct {
	layout *Layout
	text   []byte
	// unchanged lists the columns that were left out. jsonNulls lists those that hold JSON's null, which looks like SQL's.
	unchanged, jsonNulls []string
	omitted              int
}

func (w *payloadWriter) writeRow(label, path string, row relay.Row, keyOnly bool) {
	w.text = append(w.text, label...)
	if len(row) == 0 {
		w.text = append(w.text, "null"...)
		return
	}
	w.text = append(w.text, '{')
	start := len(w.text)
	for i, value := range row {
		column := &w.layout.Columns[i]
		if column.Hidden || keyOnly && !column.Key {
			continue
		}
		if value.State == relay.ValueUnchanged {
			w.unchanged = append(w.unchanged, column.Name)
			continue
		}
		if len(w.text) > start {
			w.text = append(w.text, ',')
		}
		w.text = append(format.AppendString(w.text, column.Name), ':')
		w.omitted += value.Size
		if value.State != relay.ValueText {
			w.text = append(w.text, "null"...)
			continue
		}
		w.text = format.AppendValue(w.text, column.Type, value.Text)
		if column.Type.Kind == relay.KindJSON && string(bytes.TrimSpace(value.Text)) == "null" {
			w.jsonNulls = append(w.jsonNulls, path+column.Name)
		}
	}
	w.text = append(w.text, '}')
}

func (w *payloadWriter) writeNames(label string, names []string) {
	if len(names) > 0 {
		w.text = appendNames(append(w.text, label...), names)
	}
}

// appendNames writes a JSON array of at least one name.
func appendNames(out []byte, names []string) []byte {
	out = append(out, '[')
	for _, name := range names {
		out = append(format.AppendString(out, name), ',')
	}
	out[len(out)-1] = ']'
	return out
}
