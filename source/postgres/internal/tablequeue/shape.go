package tablequeue

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// shape is a table, with the way in which its rows are told apart, ordered and removed.
type shape struct {
	outbox.Table
	key, order outbox.Column
	// pending is the condition on a row that has yet to be removed, and removal a statement without its WHERE.
	pending, removal string
	// marked is the condition on a row that was sent. A status such as FAILED is neither that nor pending.
	marked string
	// progress changes if other rows would count as pending.
	progress string
}

// inspect refuses a table on which events could be lost.
func (s *Source) inspect(ctx context.Context, db *pgdb.DB) (*shape, error) {
	table, err := outbox.Describe(ctx, db, s.Table, s.Timeout)
	if err != nil {
		return nil, err
	}
	t := &shape{Table: table, pending: "true", removal: "DELETE FROM " + table.Name, progress: string(s.Progress)}
	faults := table.PollingFaults()
	if !table.IsTable() {
		return t, table.RefuseAll(faults...)
	}
	faults = append(faults, t.chooseColumns())
	faults = append(faults, t.order.SequenceFaults()...)
	addsTime := s.Progress == Mark && t.Lacks(outbox.ProcessedAt) && s.Pending == ""
	switch {
	case s.Progress != Mark:
	case t.Has(outbox.ProcessedAt):
		faults = append(faults, outbox.Fault{Problem: t.chooseMark(s.Pending, s.Processed)})
	case t.Lacks(outbox.ProcessedAt):
		add := fmt.Sprintf("ALTER TABLE %s ADD processed_at timestamptz", t.Name)
		faults = append(faults, outbox.Fault{Problem: "lacks the column processed_at", Fix: "name the one that says a row was sent in columns.processed_at, or run " + add,
			SQL: add, Instead: "If another column says that a row was sent, name it in columns.processed_at and add none"})
	}
	if s.Retention > 0 && t.age() == "" && !addsTime {
		faults = append(faults, outbox.Fault{Problem: "has no time by which retention could tell a row's age", Fix: "name one in columns.created_at"})
	}
	return t, table.RefuseAll(faults...)
}

// chooseColumns returns a fault if there is no key.
func (t *shape) chooseColumns() outbox.Fault {
	seq, written := t.Column(outbox.Seq), t.Column(outbox.CreatedAt)
	first := func(fits func(outbox.Column) bool) outbox.Column {
		candidates := append([]outbox.Column{seq, t.Column(outbox.ID)}, t.Columns...)
		if at := slices.IndexFunc(candidates, fits); at >= 0 {
			return candidates[at]
		}
		return outbox.Column{}
	}
	drawn := func(c outbox.Column) bool { return c.IsInteger() && c.NotNull && c.Sequence != nil }
	// A partitioned table can have no unique index on its serial column alone.
	t.key = cmp.Or(
		first(func(c outbox.Column) bool { return c.Unique && c.NotNull && !strings.HasSuffix(c.Type, "[]") }),
		first(func(c outbox.Column) bool { return drawn(c) && c.Indexed }))
	switch t.order = cmp.Or(seq, first(drawn)); {
	case t.key.Name == "":
		return t.SeqFault("has no single column that tells its rows apart", "")
	case t.order.Name != "":
	case !t.key.IsInteger() && (written.IsTimestamp() || written.Type == "bigint"):
		t.order = written
	default:
		t.order = t.key
	}
	return outbox.Fault{}
}

// chooseMark writes each condition as an application would, so that its partial index serves.
func (t *shape) chooseMark(pending, processed string) (flaw string) {
	column := t.Column(outbox.ProcessedAt)
	var value, condition string
	switch {
	case t.Layout.Sends(column.Name) || column.Name == t.key.Name || column.Name == t.order.Name:
		return fmt.Sprintf("needs its column %s for its events, so relay cannot mark it; correct columns.processed_at", column.SQL)
	case pending != "":
		condition, value = column.SQL+" = "+outbox.Literal(pending), outbox.Literal(processed)
	case column.IsTimestamp() && column.NotNull:
		return fmt.Sprintf("cannot have a NULL in %s, so no row would be pending; correct columns.processed_at", column.SQL)
	case column.Type == "timestamp with time zone":
		condition, value = column.SQL+" IS NULL", "now()"
	case column.IsTimestamp():
		condition, value = column.SQL+" IS NULL", "now() AT TIME ZONE 'UTC'"
	case column.Type == "boolean" && column.NotNull:
		condition, value = "NOT "+column.SQL, "true"
	case column.Type == "boolean":
		condition, value = column.SQL+" IS NOT TRUE", "true"
	case column.IsInteger() && column.NotNull:
		condition, value = column.SQL+" = 0", "1"
	case column.IsInteger():
		condition, value = "coalesce("+column.SQL+", 0) = 0", "1"
	default:
		return fmt.Sprintf("has a %s in column %s; say what its values mean, as in `mark: {pending: NEW, processed: SENT}`", column.Type, column.SQL)
	}
	t.pending, t.removal = condition, fmt.Sprintf("UPDATE %s SET %s = %s", t.Name, column.SQL, value)
	if t.marked = column.SQL + " = " + value; pending == "" && column.IsTimestamp() {
		t.marked = column.SQL + " IS NOT NULL"
	}
	t.progress += " " + column.Name
	return ""
}

// age is the time from which retention counts, or "".
func (t *shape) age() string {
	written, processed := t.Column(outbox.CreatedAt).TimeSQL(), t.Column(outbox.ProcessedAt)
	if written == "" && processed.IsTimestamp() {
		return processed.TimeSQL()
	}
	return written
}

// unsent lists the columns that have no part in an event.
func (t *shape) unsent() string {
	var names []string
	for _, column := range t.Columns {
		if !t.Layout.Sends(column.Name) && !slices.Contains([]string{t.key.Name, t.order.Name, t.Layout.Columns[outbox.TxID]}, column.Name) {
			names = append(names, column.SQL)
		}
	}
	return strings.Join(names, ", ")
}

func (t *shape) rowName(key string) string {
	return fmt.Sprintf("row %s=%.200s of %s", t.key.SQL, key, t.Name)
}

// sorting lists the columns that put the rows in order, each as name spells it.
func (t *shape) sorting(name func(outbox.Column) string) string {
	if t.order.Name == t.key.Name || t.order.Unique && t.order.NotNull {
		return name(t.order)
	}
	return name(t.order) + ", " + name(t.key)
}

// headSQL selects the keys of the first pending rows.
func (t *shape) headSQL(limit string) string {
	return fmt.Sprintf("SELECT %s::text FROM %s AS source WHERE %s ORDER BY %s LIMIT %s", t.key.SQL, t.Name, t.pending, t.sorting(outbox.Column.InOrder), limit)
}

// among is the condition that a row's key is in an array.
func (t *shape) among(parameter string) string {
	return fmt.Sprintf("%s = ANY (%s::%s[])", t.key.SQL, parameter, t.key.Type)
}

// rehearse has Postgres plan the statements, so that a missing right shows before any event is sent. It returns advice.
func (s *Source) rehearse(ctx context.Context, db *pgdb.DB, t *shape) (advice []string, err error) {
	querier, slow := outbox.Querier{DB: db, Table: t.Name}, false
	err = querier.Query(ctx, s.Timeout, "EXPLAIN "+t.removal+" WHERE false", nil, func([][]byte) {})
	if err == nil {
		// On a small table the planner sorts even where it need not, so it is told not to.
		querier.Unsorted = true
		err = querier.Query(ctx, s.Timeout, "EXPLAIN (COSTS OFF) "+t.headSQL("1"), nil, func(values [][]byte) {
			step := strings.TrimLeft(string(values[0]), " ->")
			slow = slow || step == "Sort" || strings.HasPrefix(step, "Filter:")
		})
	}
	if code := pgdb.Code(err); strings.HasPrefix(code, "22") || code == "428C9" {
		return nil, relay.Misconfigured.Wrap(fmt.Errorf("table %s cannot be marked: %w; correct columns.processed_at or mark", t.Name, err))
	}
	advice = slices.Clone(t.Advice)
	if slow {
		index := "(" + t.sorting(func(c outbox.Column) string { return c.SQL }) + ")"
		if s.Progress == Mark {
			index += " WHERE " + t.pending
		}
		advice = append(advice, fmt.Sprintf("table %s has no index of its pending rows in order, so every poll reads all of it; %s", t.Name, t.AddIndexAdvice(index)))
	}
	if doubt := t.OrderDoubt(t.order); doubt != "" {
		advice = append(advice, doubt)
	}
	return advice, err
}
