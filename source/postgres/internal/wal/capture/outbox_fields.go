package capture

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
)

// fieldMatch finds an event's fields among the columns of a Relation message.
//
// The config names the outbox's columns as they are today, and a Relation message names them as they were.
// relay matches the two by column number, and reads the row as if its columns had had today's names.
type fieldMatch struct {
	relation *pgoutput.Relation
	// numbers has the number of each of the relation's columns.
	numbers []int16
	today   changes.Definition
	history map[string][]changes.KnownColumn
	// fields has today's columns.
	fields []outboxrow.Field
	// named has, for each field, the index of the relation's column with the configured name, or -1.
	named []int
}

func newFieldMatch(
	mapping outboxrow.Mapping, relation *pgoutput.Relation, today changes.Definition,
	fields []outboxrow.Field, past map[string][]changes.KnownColumn,
) fieldMatch {
	m := fieldMatch{relation: relation, today: today, history: past, fields: fields}
	var known []changes.KnownColumn
	for _, field := range fields {
		for _, earlier := range past[field.Key] {
			// A column that replaces another usually takes its name.
			known = append(known, earlier, changes.KnownColumn{Number: field.Number, Name: earlier.Name})
		}
	}
	m.numbers = today.Match(relation.Columns, known)
	names := make([]string, len(relation.Columns))
	for i, column := range relation.Columns {
		names[i] = column.Name
	}
	byName := mapping.Fields(mapping.Fit(relation.Name, names))
	for _, field := range fields {
		index := -1
		if i := slices.IndexFunc(byName, func(other outboxrow.Field) bool { return other.Key == field.Key }); i >= 0 {
			index = slices.Index(names, byName[i].Name)
		}
		m.named = append(m.named, index)
	}
	return m
}

// indexes returns the relation's columns that may have a field's value, the likeliest first.
// If there are none, it may return a problem for which the route must halt.
func (m fieldMatch) indexes(fieldIndex int) (found []int, problem string) {
	field := m.fields[fieldIndex]
	named := m.named[fieldIndex]
	add := func(index int) {
		if index >= 0 && !slices.Contains(found, index) {
			found = append(found, index)
		}
	}
	dropped := func(number int16) bool { return m.today.Name(number) == "" }
	if named >= 0 && m.belongsToAnother(field, m.numbers[named]) {
		named = -1
	}
	if named >= 0 && field.Number == 0 && field.Sent && !field.Accepted {
		field.Name = m.relation.Columns[named].Name
		return nil, outboxrow.MissingColumn(field, m.today.Name(m.numbers[named]))
	}
	// The name decides, unless that column had the name only during a migration.
	if named >= 0 && (field.Number == 0 || dropped(m.numbers[named]) || m.hasHeld(field, m.numbers[named])) {
		add(named)
	}
	if present := slices.Index(m.numbers, field.Number); len(found) == 0 || !m.servesAnother(fieldIndex, present) {
		add(present)
	}
	var lost string
	for _, earlier := range m.history[field.Key] {
		index := slices.Index(m.numbers, earlier.Number)
		// A column that the config merely stopped naming stands in only for rows that are older than its successor.
		replaced := dropped(earlier.Number) || earlier.Name == field.Name
		if (replaced || len(found) == 0 && field.Number != 0) && !m.servesAnother(fieldIndex, index) {
			add(index)
		}
		if dropped(earlier.Number) {
			lost = earlier.Name
		}
	}
	if len(found) == 0 && !m.servesAnother(fieldIndex, named) {
		add(named)
	}
	if len(found) == 0 && lost != "" && field.Number != 0 && field.Sent && !field.Accepted {
		problem = fmt.Sprintf("has rows that were written after its column %q was dropped and before %q was added; "+
			"list %s in columns.accept_changes to send them without it", lost, field.Name, field.Setting())
	}
	return found, problem
}

// belongsToAnother reports whether the route has read a column only for other fields.
func (m fieldMatch) belongsToAnother(field outboxrow.Field, number int16) bool {
	hasRead := func(f outboxrow.Field) bool {
		return slices.ContainsFunc(m.history[f.Key], func(column changes.KnownColumn) bool { return column.Number == number })
	}
	return !hasRead(field) && slices.ContainsFunc(m.fields, hasRead)
}

// hasHeld reports whether the route has read the field from that column under the field's present name.
func (m fieldMatch) hasHeld(field outboxrow.Field, number int16) bool {
	return slices.Contains(m.history[field.Key], changes.KnownColumn{Number: number, Name: field.Name})
}

// servesAnother reports whether a relation's column held a different field when the rows were written, as it can if names were swapped.
func (m fieldMatch) servesAnother(fieldIndex, column int) bool {
	if column < 0 {
		return false
	}
	for i, other := range m.fields {
		if other.Number != m.fields[fieldIndex].Number && m.named[i] == column && m.hasHeld(other, m.numbers[column]) {
			return true
		}
	}
	return false
}

// rename gives the column at each field's index the name by which the config finds that field.
// A column that only has a field's name gets a name that the config cannot find.
func (m fieldMatch) rename(past []rowchange.Column, indexes []int) []rowchange.Column {
	renamed := slices.Clone(past)
	for i, index := range m.named {
		if index >= 0 && indexes[i] != index {
			renamed[index].Name += " (not read)"
		}
	}
	for i, index := range indexes {
		if index >= 0 {
			renamed[index].Name = cmp.Or(m.fields[i].Name, m.fields[i].Default)
		}
	}
	return renamed
}
