package wal

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
)

// The config names the outbox's columns as they are today, and a Relation message names them as they were.
// relay matches the two by column number, and reads the row as if its columns had had today's names.

// rememberFields adds today's column for each field to the history of an outbox that fits the config.
func (h *tableHistory) rememberFields(today outbox.Table) {
	const mostPerField = 8
	fields := map[string][]changes.KnownColumn{}
	maps.Copy(fields, h.Fields)
	for _, field := range today.Fields() {
		if column := (changes.KnownColumn{Number: field.Number, Name: field.Name}); field.Number != 0 {
			earlier := slices.DeleteFunc(slices.Clone(fields[field.Key]), func(other changes.KnownColumn) bool { return other == column })
			fields[field.Key] = append([]changes.KnownColumn{column}, earlier[:min(len(earlier), mostPerField-1)]...)
		}
	}
	h.Fields = fields
}

// pastOutbox says how to read the rows that follow one Relation message.
type pastOutbox struct {
	// replacing lists the places of two columns that held one field during a migration. The second layout
	// reads the second of each pair, for a row that the application wrote only to those.
	replacing [][2]int
	second    *outboxLayout
	// refusal is why the rows cannot be sent under this config.
	refusal error
	moves   moveColumns
}

// usesSecond reports whether a row has its values only in the second columns.
func (p pastOutbox) usesSecond(row relay.Row) (uses bool) {
	for _, pair := range p.replacing {
		if row[pair[0]].State != pgoutput.Null {
			return false
		}
		uses = uses || row[pair[1]].State != pgoutput.Null
	}
	return uses
}

// describeOutbox finds the columns of an event in a relation of the outbox. It halts the route if today's table does not fit the config.
func (c *outboxCapture) describeOutbox(ctx context.Context, relation *pgoutput.Relation) (first *outboxLayout, past pastOutbox, err error) {
	stored := &c.at.Tables[0]
	table, err := c.readPastTable(ctx, relation, stored)
	if err != nil {
		return nil, past, err
	}
	today, err := outbox.Describe(ctx, c.db, c.source.spec(), c.source.Timeout)
	if err == nil {
		err = today.Refuse(today.MappingFlaw())
	}
	if err != nil {
		return nil, past, err
	}
	if relation.ID != today.OID() {
		first, err = c.fit(ctx, relation.Name, table.columns) // It is an earlier table of the same name.
		return first, past, err
	}
	if stored.rememberFields(today); c.options.Route != "" && c.at.Stretch == nil {
		if err := today.RecordColumns(ctx, c.db, c.source.Timeout); err != nil {
			return nil, past, err
		}
	}
	match := newFieldMatch(c.source.Mapping, relation, table.today, today.Fields(), stored.Fields)
	if past.moves, err = c.findMoveColumns(ctx, today, match.numbers); err != nil {
		return nil, past, err
	}
	firsts, seconds := make([]int, len(match.fields)), make([]int, len(match.fields))
	for i := range match.fields {
		places, reason := match.places(i)
		firsts[i], seconds[i], past.refusal = -1, -1, cmp.Or(past.refusal, today.Refuse(reason))
		if len(places) > 0 {
			firsts[i], seconds[i] = places[0], places[min(1, len(places)-1)]
		}
		if firsts[i] != seconds[i] {
			past.replacing = append(past.replacing, [2]int{firsts[i], seconds[i]})
		}
	}
	if first, err = c.fit(ctx, relation.Name, match.rename(table.columns, firsts)); err == nil && past.replacing != nil {
		past.second, err = c.fit(ctx, relation.Name, match.rename(table.columns, seconds))
	}
	return first, past, err
}

// fieldMatch compares the columns of a Relation message with those that the config finds today.
type fieldMatch struct {
	relation *pgoutput.Relation
	// numbers has the number of each of the relation's columns.
	numbers []int16
	today   changes.Definition
	history map[string][]changes.KnownColumn
	// fields has today's columns. For each, named is the place of the column that had the configured name in the relation, or -1.
	fields []outbox.Field
	named  []int
}

func newFieldMatch(mapping outbox.Mapping, relation *pgoutput.Relation, today changes.Definition, fields []outbox.Field, history map[string][]changes.KnownColumn) fieldMatch {
	m := fieldMatch{relation: relation, today: today, history: history, fields: fields}
	var known []changes.KnownColumn
	for _, field := range fields {
		for _, earlier := range history[field.Key] {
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
		place := -1
		if at := slices.IndexFunc(byName, func(other outbox.Field) bool { return other.Key == field.Key }); at >= 0 {
			place = slices.Index(names, byName[at].Name)
		}
		m.named = append(m.named, place)
	}
	return m
}

// places returns where the relation has a field's value, the likeliest column first, or else the reason to halt, if there is one.
func (m fieldMatch) places(index int) (places []int, reason string) {
	field, named := m.fields[index], m.named[index]
	add := func(place int) {
		if place >= 0 && !slices.Contains(places, place) {
			places = append(places, place)
		}
	}
	dropped := func(number int16) bool { return m.today.Name(number) == "" }
	if named >= 0 && m.belongsToAnother(field, m.numbers[named]) {
		named = -1
	}
	if named >= 0 && field.Number == 0 && field.Sent && !field.Accepted {
		field.Name = m.relation.Columns[named].Name
		return nil, outbox.MissingColumn(field, m.today.Name(m.numbers[named]))
	}
	// The name decides, unless that column had it only in passing.
	if named >= 0 && (field.Number == 0 || dropped(m.numbers[named]) || m.hasHeld(field, m.numbers[named])) {
		add(named)
	}
	if present := slices.Index(m.numbers, field.Number); len(places) == 0 || !m.servesAnother(index, present) {
		add(present)
	}
	var lost string
	for _, earlier := range m.history[field.Key] {
		place := slices.Index(m.numbers, earlier.Number)
		// A column that the config merely stopped naming stands in only for rows that are older than its successor.
		replaced := dropped(earlier.Number) || earlier.Name == field.Name
		if (replaced || len(places) == 0 && field.Number != 0) && !m.servesAnother(index, place) {
			add(place)
		}
		if dropped(earlier.Number) {
			lost = earlier.Name
		}
	}
	if len(places) == 0 && !m.servesAnother(index, named) {
		add(named)
	}
	if len(places) == 0 && lost != "" && field.Number != 0 && field.Sent && !field.Accepted {
		reason = fmt.Sprintf("has rows that were written after its column %q was dropped and before %q was added; "+
			"list %s in columns.accept_changes to send them without it", lost, field.Name, field.Setting())
	}
	return places, reason
}

// belongsToAnother reports whether the route has read a column only for other fields.
func (m fieldMatch) belongsToAnother(field outbox.Field, number int16) bool {
	hasRead := func(f outbox.Field) bool {
		return slices.ContainsFunc(m.history[f.Key], func(column changes.KnownColumn) bool { return column.Number == number })
	}
	return !hasRead(field) && slices.ContainsFunc(m.fields, hasRead)
}

// hasHeld reports whether the route has read the field from that column under the field's present name.
func (m fieldMatch) hasHeld(field outbox.Field, number int16) bool {
	return slices.Contains(m.history[field.Key], changes.KnownColumn{Number: number, Name: field.Name})
}

// servesAnother reports whether the column at a place held a different field when the rows were written, as it can if names were swapped.
func (m fieldMatch) servesAnother(index, place int) bool {
	if place < 0 {
		return false
	}
	for i, other := range m.fields {
		if other.Number != m.fields[index].Number && m.named[i] == place && m.hasHeld(other, m.numbers[place]) {
			return true
		}
	}
	return false
}

// rename gives the column at each field's place the name by which the config finds that field. Other columns get names that it cannot find.
func (m fieldMatch) rename(columns []rowchange.Column, places []int) []rowchange.Column {
	renamed := slices.Clone(columns)
	for i, place := range m.named {
		if place >= 0 && places[i] != place {
			renamed[place].Name += " (not read)"
		}
	}
	for i, place := range places {
		if place >= 0 {
			renamed[place].Name = cmp.Or(m.fields[i].Name, m.fields[i].Default)
		}
	}
	return renamed
}
