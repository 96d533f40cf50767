package serial

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/pgquery"
)

// restartText is in the text of each gap from Restarted. It is part of the stored format, since a stored gap is only its text.
const restartText = "its sequence went back"

// Restarted is the gap of a sequence that now gives out numbers at or below one that was read.
func Restarted(t catalog.Table, column catalog.Column, high, now int64) error {
	return relay.StickyGapf("%s has held %s %d, but "+restartText+" to %d: it was restarted; "+
		"setval alone does not end the halt, so reset the checkpoint; "+
		"if the sequence or the rows need a change first, the reset refuses and prints the statement; "+
		"with `progress: cursor`, first delete the rows that were delivered, or a reset to earliest sends them again",
		t.Name, column.SQL, high, now)
}

// IsRestart reports whether a gap, which may have been stored, came from Restarted.
func IsRestart(gap error) bool { return gap != nil && strings.Contains(gap.Error(), restartText) }

// Watch is a sequence as the guard of a reader's last query found it.
type Watch struct {
	// Last is the last number that the sequence gave out, or 0 if relay may not read it.
	Last int64
	// File is the sequence's relfilenode.
	File uint32

	readable bool
}

// WatchSQL is two columns of a guard, for Watch.Read.
func WatchSQL(column catalog.Column) string {
	switch sequence := column.Sequence; {
	case sequence == nil:
		return "NULL, NULL"
	case !sequence.Readable:
		return fmt.Sprintf("NULL, pg_relation_filenode(%s)", pgquery.Literal(sequence.Name))
	default:
		return fmt.Sprintf("(%s), pg_relation_filenode(%s)", sequence.LastSQL(), pgquery.Literal(sequence.Name))
	}
}

// Read takes a guard's values, which begin with those of WatchSQL.
func (w *Watch) Read(values [][]byte) {
	w.readable = values[0] != nil
	w.Last = 0
	if w.readable {
		w.Last, _ = strconv.ParseInt(string(values[0]), 10, 64) // Postgres wrote it.
	}
	if values[1] != nil {
		file, _ := strconv.ParseUint(string(values[1]), 10, 32) // Postgres wrote it.
		w.File = uint32(file)
	}
}

// Check returns a gap if the sequence is below the highest number that was read.
func (w *Watch) Check(table catalog.Table, column catalog.Column, high int64) error {
	if w.readable && w.Last < high {
		return Restarted(table, column, high, w.Last)
	}
	return nil
}

// ResetRows are the rows that a route could read after a reset.
type ResetRows struct {
	Table catalog.Table
	// Order is the column in whose order they are read. It must be an integer with a Sequence.
	Order catalog.Column
	// Where selects them from the table.
	Where string
	// Newer selects those that were written after the sequence went back. It is empty if there are none, or if the reset skips them.
	Newer string
	// High is the highest number that the route has read.
	High int64
}

// Check returns why a reset would send the rows out of order, or would leave the route to halt again.
func (r ResetRows) Check(ctx context.Context) error {
	if err := r.checkOrder(ctx); err != nil || !r.Order.Sequence.Readable {
		return err
	}
	// The statement reads the sequence after it has taken its snapshot, so a concurrent insert cannot make the sequence seem behind.
	var highest, last *int64
	sql := fmt.Sprintf("SELECT (SELECT max(%s)::bigint FROM %s WHERE %s), (%s)",
		r.Order.SQL, r.Table.Name, r.Where, r.Order.Sequence.LastSQL())
	err := r.Table.Session.Search(ctx, sql).Scan(&highest, &last)
	if err != nil || highest == nil || last == nil || *last >= *highest {
		return err
	}
	return fmt.Errorf("table %s has a row with %s %d, but its sequence is at %d, so the route would halt again after a reset. "+
		"Move the sequence past the rows, and then reset again: DO $relay$ BEGIN %s END $relay$",
		r.Table.Name, r.Order.SQL, *highest, *last, r.advanceSQL())
}

// checkOrder refuses newer rows that have lower numbers than older ones. An event's sequence comes from its number, so
// consumers would drop such rows if relay sent them last. The rows need new numbers, which relay has no privilege to give.
func (r ResetRows) checkOrder(ctx context.Context) error {
	if r.Newer == "" {
		return nil
	}
	var newer, older *int64
	sql := fmt.Sprintf("SELECT (min(%[1]s) FILTER (WHERE %[2]s))::bigint, (max(%[1]s) FILTER (WHERE NOT (%[2]s)))::bigint "+
		"FROM %[3]s WHERE %[4]s",
		r.Order.SQL, r.Newer, r.Table.Name, r.Where)
	err := r.Table.Session.Search(ctx, sql).Scan(&newer, &older)
	if err != nil || newer == nil || older == nil || *newer > *older {
		return err
	}
	next := "nextval(" + pgquery.Literal(r.Order.Sequence.Name) + ")"
	if r.Order.Generated {
		next = "DEFAULT"
	}
	// ctid tells two rows apart that have the same number, and the number lets the update use an index.
	renumber := fmt.Sprintf("FOR relay_row IN SELECT ctid AS place, tableoid AS part, %[1]s AS number "+
		"FROM %[2]s WHERE %[3]s AND %[4]s ORDER BY %[1]s LOOP "+
		"UPDATE %[2]s SET %[1]s = %[5]s WHERE %[1]s = relay_row.number AND ctid = relay_row.place AND tableoid = relay_row.part; END LOOP;",
		r.Order.SQL, r.Table.Name, r.Where, r.Newer, next)
	return fmt.Errorf("table %[1]s has rows from both sides of a restart of its sequence, "+
		"so a reset would send %[2]s %[3]d before the older %[2]s %[4]d. "+
		"Give the newer rows higher numbers, which makes writers wait meanwhile, and then reset again: "+
		"DO $relay$ DECLARE relay_row record; BEGIN %[5]s %[6]s END $relay$",
		r.Table.Name, r.Order.SQL, *newer, *older, r.advanceSQL(), renumber)
}

// advanceSQL is PL/pgSQL that moves the sequence past every row. The lock keeps writers from drawing a number meanwhile.
func (r ResetRows) advanceSQL() string {
	return fmt.Sprintf("LOCK TABLE %[1]s IN EXCLUSIVE MODE; PERFORM setval(%[2]s, greatest(max(%[3]s), nextval(%[2]s), %[4]d)) FROM %[1]s;",
		r.Table.Name, pgquery.Literal(r.Order.Sequence.Name), r.Order.SQL, r.High)
}
