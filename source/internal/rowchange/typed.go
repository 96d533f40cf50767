package rowchange

import (
	"cmp"
	"slices"
	"time"

	"github.com/relay/relay"
)

// sentColumns is the part of a Layout that typed changes have.
type sentColumns struct {
	table relay.Table
	// columns and key have the index, in Layout.Columns, of each of the table's Columns and Key.
	columns, key []int
}

func (l *Layout) sentColumns() *sentColumns {
	if l.sent != nil {
		return l.sent
	}
	sent := &sentColumns{table: relay.Table{Schema: l.Relation[0], Name: l.Relation[1]}}
	for i, column := range l.Columns {
		if !column.Hidden {
			sent.columns = append(sent.columns, i)
		}
		if column.Key && !l.Keyless {
			sent.key = append(sent.key, i)
		}
	}
	slices.SortStableFunc(sent.key, func(a, b int) int {
		return cmp.Compare(slices.Index(l.KeyOrder, l.Columns[a].Name), slices.Index(l.KeyOrder, l.Columns[b].Name))
	})
	sent.table.Columns = l.describe(sent.columns)
	sent.table.Key = l.describe(sent.key)
	l.sent = sent
	return sent
}

func (l *Layout) describe(indexes []int) (columns []relay.Column) {
	for _, i := range indexes {
		columns = append(columns, relay.Column{Name: l.Columns[i].Name, Type: l.Columns[i].Type, NotNull: l.Columns[i].NotNull})
	}
	return columns
}

// Typed replaces the payload of the change's event with a relay.Change, which shares no memory with the source.
// It leaves a stub as it is.
func (l *Layout) Typed(event *relay.Event, change Change, source relay.ChangeSource) {
	if event.Fault != nil {
		return
	}
	event.Payload = nil
	event.Change = l.keysOf(change)
	event.Change.Before = copyValues(change.Before, l.sent.columns)
	event.Change.After = copyValues(change.After, l.sent.columns)
	event.Change.KeyOnly = change.KeyOnly
	event.Change.Source = source
	event.Change.ReadAt = time.Now().UTC()
}

// Tombstone returns the event that follows a delete, with no id, time, sequence or mark yet. It returns nil for
// any other change, and for a row without a key. A delete that is only too large may yet be sent, so it has a tombstone too.
func (l *Layout) Tombstone(change Change) *relay.Event {
	if change.Type != relay.ChangeDelete || l.Keyless {
		return nil
	}
	id, err := l.ID(change.Before)
	if err != nil {
		return nil
	}
	return &relay.Event{AggregateType: l.Table, AggregateID: id, Type: relay.ChangeTombstone, Change: l.keysOf(change)}
}

// keysOf returns a relay.Change that has only the table and the keys.
func (l *Layout) keysOf(change Change) *relay.Change {
	sent := l.sentColumns()
	typed := &relay.Change{Table: &sent.table}
	if len(sent.key) > 0 {
		typed.Key = copyValues(change.keyedRow(), sent.key)
		typed.OtherKey = copyValues(change.Moved, sent.key)
	}
	return typed
}

// copyValues returns the values at the given indexes in new memory, or nil for an empty row.
func copyValues(row relay.Row, indexes []int) relay.Row {
	if len(row) == 0 {
		return nil
	}
	size := 0
	for _, i := range indexes {
		size += len(row[i].Text)
	}
	texts := make([]byte, 0, size)
	copied := make(relay.Row, len(indexes))
	for at, i := range indexes {
		copied[at].State = row[i].State
		if row[i].State == relay.ValueText {
			start := len(texts)
			texts = append(texts, row[i].Text...)
			copied[at].Text = slices.Clip(texts[start:])
		}
	}
	return copied
}
