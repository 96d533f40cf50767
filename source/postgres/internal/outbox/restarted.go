package outbox

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/relay/relay/internal/pgdb"
)

// sequenceFell is in the text of each error from SequenceFell.
const sequenceFell = "its sequence went back"

// IsSequenceFell recognises the result of SequenceFell, even after the store has reduced it to its text.
func IsSequenceFell(gap error) bool { return gap != nil && strings.Contains(gap.Error(), sequenceFell) }

// ResetRows are the rows that a route could read after a reset.
type ResetRows struct {
	Table Table
	// Order is the column in whose order they are read. It must be an integer with a Sequence.
	Order Column
	// Where selects them from the table.
	Where string
	// Newer selects those that were written after the sequence went back. It is empty if there are none, or if the reset skips them.
	Newer string
	// High is the highest number that the route has read.
	High int64
}

// Check returns why a reset would send the rows out of order, or would leave the route to halt again.
func (r ResetRows) Check(ctx context.Context, db *pgdb.DB, timeout time.Duration) error {
	if err := r.checkOrder(ctx, db, timeout); err != nil || !r.Order.Sequence.Readable {
		return err
	}
	// The statement reads the sequence after it has taken its snapshot, so a concurrent insert cannot make the sequence seem behind.
	var highest, last *int64
	err := Search(ctx, db, timeout, fmt.Sprintf("SELECT (SELECT max(%s)::bigint FROM %s WHERE %s), (%s)", r.Order.SQL, r.Table.Name, r.Where, r.Order.Sequence.lastSQL()), nil, &highest, &last)
	if err != nil || highest == nil || last == nil || *last >= *highest {
		return err
	}
	return fmt.Errorf("table %s has a row with %s %d, but its sequence is at %d, so the route would halt again after a reset. "+
		"Move the sequence past the rows, and then reset again: DO $relay$ BEGIN %s END $relay$", r.Table.Name, r.Order.SQL, *highest, *last, r.advanceSQL())
}

// checkOrder refuses newer rows that have lower numbers than older ones. An event's sequence comes from its number, so
// consumers would drop such rows if relay sent them last. The rows need new numbers, which relay has no privilege to give.
func (r ResetRows) checkOrder(ctx context.Context, db *pgdb.DB, timeout time.Duration) error {
	if r.Newer == "" {
		return nil
	}
	var newer, older *int64
	err := Search(ctx, db, timeout, fmt.Sprintf("SELECT (min(%[1]s) FILTER (WHERE %[2]s))::bigint, (max(%[1]s) FILTER (WHERE NOT (%[2]s)))::bigint FROM %[3]s WHERE %[4]s",
		r.Order.SQL, r.Newer, r.Table.Name, r.Where), nil, &newer, &older)
	if err != nil || newer == nil || older == nil || *newer > *older {
		return err
	}
	next := "nextval(" + Literal(r.Order.Sequence.Name) + ")"
	if r.Order.Generated {
		next = "DEFAULT"
	}
	// ctid tells two rows apart that have the same number, and the number lets the update use an index.
	renumber := fmt.Sprintf("FOR relay_row IN SELECT ctid AS place, tableoid AS part, %[1]s AS number FROM %[2]s WHERE %[3]s AND %[4]s ORDER BY %[1]s LOOP "+
		"UPDATE %[2]s SET %[1]s = %[5]s WHERE %[1]s = relay_row.number AND ctid = relay_row.place AND tableoid = relay_row.part; END LOOP;", r.Order.SQL, r.Table.Name, r.Where, r.Newer, next)
	return fmt.Errorf("table %[1]s has rows from both sides of a restart of its sequence, so a reset would send %[2]s %[3]d before the older %[2]s %[4]d. "+
		"Give the newer rows higher numbers, which makes writers wait meanwhile, and then reset again: DO $relay$ DECLARE relay_row record; BEGIN %[5]s %[6]s END $relay$",
		r.Table.Name, r.Order.SQL, *newer, *older, r.advanceSQL(), renumber)
}

// advanceSQL is PL/pgSQL that moves the sequence past every row. The lock keeps writers from drawing a number meanwhile.
func (r ResetRows) advanceSQL() string {
	return fmt.Sprintf("LOCK TABLE %[1]s IN EXCLUSIVE MODE; PERFORM setval(%[2]s, greatest(max(%[3]s), nextval(%[2]s), %[4]d)) FROM %[1]s;",
		r.Table.Name, Literal(r.Order.Sequence.Name), r.Order.SQL, r.High)
}

// ReusedSQL is the condition that the column has a number which was read or given up before.
func (n *Numbers) ReusedSQL(column Column) string {
	condition := fmt.Sprintf("%s <= %d", column.SQL, n.Top)
	for _, span := range n.Expected() {
		condition += fmt.Sprintf(" AND %s NOT BETWEEN %d AND %d", column.SQL, span.First, span.Last)
	}
	return condition
}
