// Package changes turns the rows of any table into events, whether they come
// from the WAL or from a query.
package changes

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"unicode/utf8"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
)

// The types of event.
const (
	Insert   = "insert"
	Update   = "update"
	Delete   = "delete"
	Truncate = "truncate"
	Snapshot = "snapshot"
)

// Row has a value for each column of its Layout.
type Row = []pgoutput.Value

// Column is a part of a Layout.
type Column struct {
	Name   string
	Type   Type
	Key    bool
	Hidden bool
	Detail Detail
}

// Layout is the shape of a table's rows at some time.
type Layout struct {
	// Table is the events' aggregate type.
	Table   string
	Columns []Column
	// KeyOnly is set if an old row may have NULL for the columns outside the key, whatever it claims.
	KeyOnly bool
	// Relation is the table's schema and name, and KeyOrder its key's columns in the order of their index today.
	Relation [2]string
	KeyOrder []string
	// HiddenKey names a Hidden column of the table's own key, if that has one. The Key columns are then another key's, or there are none.
	HiddenKey string
	// OldLacksKey is set if the replica identity does not have all the Key columns.
	OldLacksKey bool
	// Keyless is set if the table had REPLICA IDENTITY FULL and no key. All its rows then form one aggregate.
	Keyless bool
}

// ID is the key's text if it has one column, and otherwise a JSON array of its values in the table's order.
// Without a key it is the table's name.
func (l *Layout) ID(row Row) (string, error) {
	if l.Keyless {
		return l.Table, nil
	}
	var text, array []byte
	count := 0
	for i, column := range l.Columns {
		if !column.Key {
			continue
		}
		if row[i].State != pgoutput.Text {
			return "", fmt.Errorf("its key column %q is NULL, too large or not in the replica identity", column.Name)
		}
		if text, count = row[i].Text, count+1; count == 2 {
			first := slices.IndexFunc(l.Columns, func(column Column) bool { return column.Key })
			array = appendValue(append(array, '['), l.Columns[first].Type, row[first].Text)
		}
		if count > 1 {
			array = appendValue(append(array, ','), column.Type, text)
		}
	}
	switch count {
	case 0:
		return "", errors.New("its table had no primary key")
	case 1:
		return string(text), nil
	}
	return string(append(array, ']')), nil
}

// LacksKey reports whether a change of a row does not say which row.
func (l *Layout) LacksKey(change Change) bool {
	row := change.After
	if change.Type == Delete {
		row = change.Before
	}
	if len(row) == 0 {
		return false
	}
	_, err := l.ID(row)
	return err != nil
}

// KeyDiffers reports whether two rows have different keys.
func (l *Layout) KeyDiffers(a, b Row) bool {
	for i, column := range l.Columns {
		if column.Key && !bytes.Equal(a[i].Text, b[i].Text) {
			return true
		}
	}
	return false
}

// Values returns the texts of the named columns, or nil if the row lacks one.
func (l *Layout) Values(row Row, names []string) []string {
	values := make([]string, len(names))
	for i, name := range names {
		at := l.index(name)
		if at < 0 || row[at].State != pgoutput.Text {
			return nil
		}
		values[i] = string(row[at].Text)
	}
	return values
}

func (l *Layout) index(name string) int {
	return slices.IndexFunc(l.Columns, func(column Column) bool { return column.Name == name })
}

// Whole reports whether the row has every value that an event would show.
func (l *Layout) Whole(row Row) bool {
	for i, value := range row {
		if value.State == pgoutput.Unchanged && !l.Columns[i].Hidden {
			return false
		}
	}
	return true
}

// Complete gives the row's unchanged columns their values from an earlier row.
// An untouched column that Postgres left out is never NULL, so only text is taken.
func (l *Layout) Complete(row Row, earlierLayout *Layout, earlier Row) {
	for i := range row {
		if row[i].State != pgoutput.Unchanged {
			continue
		}
		if at := earlierLayout.index(l.Columns[i].Name); at >= 0 && at < len(earlier) && earlier[at].State != pgoutput.Null {
			row[i] = earlier[at]
		}
	}
}

// Change is what happened to one row. A row that is not known is empty.
type Change struct {
	Type          string
	Before, After Row
	// KeyOnly says that Before's other columns mean nothing.
	KeyOnly bool
	// Moved is the row under its other key, for the delete and the insert that a change of key makes.
	Moved Row
}

// Event has no id, time or place yet. It is a stub if it would be larger than the limit.
func (l *Layout) Event(change Change, limit int) *relay.Event {
	event := &relay.Event{AggregateType: l.Table, Type: change.Type, Barrier: change.Type == Truncate}
	var keyErr error
	switch change.Type {
	case Truncate:
	case Delete:
		event.AggregateID, keyErr = l.ID(change.Before)
	default:
		event.AggregateID, keyErr = l.ID(change.After)
	}
	event.SetFault(keyErr)
	size := 32
	for _, row := range []Row{change.Before, change.After} {
		for i, value := range row {
			if !l.Columns[i].Hidden {
				size += len(l.Columns[i].Name) + len(value.Text) + 8
			}
		}
	}
	p := payload{layout: l, text: make([]byte, 0, size)}
	p.appendRow(`{"before":`, "before.", change.Before, change.KeyOnly)
	p.appendRow(`,"after":`, "after.", change.After, false)
	p.appendNames(`,"unchanged":`, p.unchanged)
	p.appendNames(`,"json_null":`, p.jsonNulls)
	p.text = append(p.text, '}')
	event.Payload = p.text
	if size := event.Size() + p.omitted; size > limit || p.omitted > 0 {
		event.Payload = nil
		event.SetFault(outbox.TooLarge(size, limit))
	} else if !utf8.Valid(event.Payload) {
		event.Payload = nil
		event.SetFault(outbox.ErrNotUTF8)
	}
	return event
}

type payload struct {
	layout               *Layout
	text                 []byte
	unchanged, jsonNulls []string
	omitted              int
}

func (p *payload) appendRow(label, path string, row Row, keyOnly bool) {
	if p.text = append(p.text, label...); len(row) == 0 {
		p.text = append(p.text, "null"...)
		return
	}
	p.text = append(p.text, '{')
	start := len(p.text)
	for i, value := range row {
		column := &p.layout.Columns[i]
		switch {
		case column.Hidden, keyOnly && !column.Key:
			continue
		case value.State == pgoutput.Unchanged:
			p.unchanged = append(p.unchanged, column.Name)
			continue
		case len(p.text) > start:
			p.text = append(p.text, ',')
		}
		p.text, p.omitted = append(appendString(p.text, column.Name), ':'), p.omitted+value.Size
		if value.State != pgoutput.Text {
			p.text = append(p.text, "null"...)
			continue
		}
		if p.text = appendValue(p.text, column.Type, value.Text); column.Type.isJSON() && isJSONNull(value.Text) {
			p.jsonNulls = append(p.jsonNulls, path+column.Name)
		}
	}
	p.text = append(p.text, '}')
}

func (p *payload) appendNames(label string, names []string) {
	if len(names) == 0 {
		return
	}
	p.text = append(append(p.text, label...), '[')
	for _, name := range names {
		p.text = append(appendString(p.text, name), ',')
	}
	p.text[len(p.text)-1] = ']'
}
