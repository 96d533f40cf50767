// Package rowchange turns the changed rows of any SQL database's tables into events, whether
// they come from a log or from a query, and removes excluded columns from parked events.
package rowchange

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
)

// Column is a column of a Layout.
type Column struct {
	Name    string
	Type    relay.ColumnType
	NotNull bool
	Key     bool
	// Hidden is set if the config keeps the column from being sent.
	Hidden bool
}

// Layout describes a table's rows at some time. A row has a value for each of the Columns.
// One goroutine at a time may use a Layout, and must not change it after calling Typed.
type Layout struct {
	// Table is the events' aggregate type.
	Table   string
	Columns []Column
	// KeyOnly is set if an old row may have NULL for the columns outside the key, even if the log says that it is whole.
	KeyOnly bool
	// Relation is the table's schema and name.
	Relation [2]string
	// KeyOrder lists the key's columns in the order of their index today.
	KeyOrder []string
	// HiddenKey names a Hidden column of the table's own key, if that has one. The Key columns are then another key's, or there are none.
	HiddenKey string
	// OldLacksKey is set if the old rows in the log do not have all the Key columns.
	OldLacksKey bool
	// Keyless is set if the table has no key, and the log has its whole old rows. All its rows then form one aggregate.
	Keyless bool

	sent *sentColumns
}

// ID is the key's text if it has one column, and otherwise a JSON array of its values in the table's order.
// Without a key it is the table's name.
func (l *Layout) ID(row relay.Row) (string, error) {
	if l.Keyless {
		return l.Table, nil
	}
	var count, last int
	for i := range l.Columns {
		if !l.Columns[i].Key {
			continue
		}
		if row[i].State != relay.ValueText {
			return "", fmt.Errorf("its key column %q is NULL, too large or not in the replica identity", l.Columns[i].Name)
		}
		count++
		last = i
	}
	switch count {
	case 0:
		return "", errors.New("its table had no primary key")
	case 1:
		return string(row[last].Text), nil
	}
	array := []byte{'['}
	for i := range l.Columns {
		if l.Columns[i].Key {
			array = append(format.AppendValue(array, l.Columns[i].Type, row[i].Text), ',')
		}
	}
	array[len(array)-1] = ']'
	return string(array), nil
}

// LacksKey reports whether a change of a row does not say which row.
func (l *Layout) LacksKey(change Change) bool {
	row := change.keyedRow()
	if len(row) == 0 {
		return false
	}
	_, err := l.ID(row)
	return err != nil
}

// KeyDiffers reports whether two rows have different keys.
func (l *Layout) KeyDiffers(a, b relay.Row) bool {
	for i := range l.Columns {
		if l.Columns[i].Key && !bytes.Equal(a[i].Text, b[i].Text) {
			return true
		}
	}
	return false
}

// Values returns the texts of the named columns, or nil if the row lacks one.
func (l *Layout) Values(row relay.Row, names []string) []string {
	values := make([]string, len(names))
	for i, name := range names {
		at := l.index(name)
		if at < 0 || row[at].State != relay.ValueText {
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
func (l *Layout) Whole(row relay.Row) bool {
	for i, value := range row {
		if value.State == relay.ValueUnchanged && !l.Columns[i].Hidden {
			return false
		}
	}
	return true
}

// Complete gives the row's unchanged columns their values from an earlier row.
// An untouched column that the log left out is never NULL, so an earlier NULL is not taken.
func (l *Layout) Complete(row relay.Row, earlierLayout *Layout, earlier relay.Row) {
	for i := range row {
		if row[i].State != relay.ValueUnchanged {
			continue
		}
		at := earlierLayout.index(l.Columns[i].Name)
		if at >= 0 && at < len(earlier) && earlier[at].State != relay.ValueNull {
			row[i] = earlier[at]
		}
	}
}
