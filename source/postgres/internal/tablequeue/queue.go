package tablequeue

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/pgquery"
)

// queue is a table, with the way in which its rows are told apart, ordered and removed.
type queue struct {
	source     *Source
	table      catalog.Table
	key, order catalog.Column
	// pending is the condition on a row that has yet to be removed, and removal a statement without its WHERE.
	pending, removal string
	// marked is the condition on a row that was sent. A status such as FAILED is neither that nor pending.
	marked string
	// progress changes if other rows would count as pending.
	progress string
}

// newQueue refuses a table on which events could be lost.
func (s *Source) newQueue(table catalog.Table) (*queue, error) {
	q := &queue{source: s, table: table, pending: "true", removal: "DELETE FROM " + table.Name, progress: string(s.Progress)}
	problems := table.PollingProblems()
	if !table.IsTable {
		return nil, table.RefuseAll(problems...)
	}
	problems = append(problems, q.chooseColumns())
	problems = append(problems, q.order.SequenceProblems()...)
	switch {
	case s.Progress != Mark:
	case table.Has(outboxrow.ProcessedAt):
		problems = append(problems, catalog.Problem{Text: q.chooseMark(s.Pending, s.Processed)})
	case table.Lacks(outboxrow.ProcessedAt):
		add := fmt.Sprintf("ALTER TABLE %s ADD processed_at timestamptz", table.Name)
		problems = append(problems, catalog.Problem{
			Text: "lacks the column processed_at", Fix: "name the one that says a row was sent in columns.processed_at, or run " + add,
			SQL: add, Instead: "If another column says that a row was sent, name it in columns.processed_at and add none",
		})
	}
	addsTime := s.Progress == Mark && table.Lacks(outboxrow.ProcessedAt) && s.Pending == ""
	if s.Outbox.Retention > 0 && q.age() == "" && !addsTime {
		problems = append(problems, catalog.Problem{Text: table.AgeProblem().Text, Fix: "name one in columns.created_at"})
	}
	return q, table.RefuseAll(problems...)
}

// chooseColumns sets key and order. It returns a problem if there is no key.
func (q *queue) chooseColumns() catalog.Problem {
	candidates := append([]catalog.Column{q.table.Seq(), q.table.Column(outboxrow.ID)}, q.table.Columns...)
	// A partitioned table can have no unique index on its serial column alone.
	q.key = cmp.Or(
		catalog.FirstColumn(candidates, func(c catalog.Column) bool { return c.Unique && c.NotNull && !strings.HasSuffix(c.Type, "[]") }),
		catalog.FirstColumn(candidates, func(c catalog.Column) bool { return c.IsSerial() && c.Indexed }))
	q.order = cmp.Or(q.table.Seq(), catalog.FirstColumn(candidates, catalog.Column.IsSerial))
	written := q.table.Column(outboxrow.CreatedAt)
	switch {
	case q.key.Name == "":
		return q.table.SeqProblem("has no single column that tells its rows apart", "")
	case q.order.Name != "":
	case !q.key.IsInteger() && (written.IsTimestamp() || written.Type == "bigint"):
		q.order = written
	default:
		q.order = q.key
	}
	return catalog.Problem{}
}

// chooseMark writes each condition as an application would, so that its partial index serves.
func (q *queue) chooseMark(pending, processed string) (problem string) {
	column := q.table.Column(outboxrow.ProcessedAt)
	var value, condition string
	switch {
	case q.table.Layout.Sends(column.Name) || column.Name == q.key.Name || column.Name == q.order.Name:
		return fmt.Sprintf("needs its column %s for its events, so relay cannot mark it; correct columns.processed_at", column.SQL)
	case pending != "":
		condition, value = column.SQL+" = "+pgquery.Literal(pending), pgquery.Literal(processed)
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
		return fmt.Sprintf("has a %s in column %s; say what its values mean, as in `mark: {pending: NEW, processed: SENT}`",
			column.Type, column.SQL)
	}
	q.pending = condition
	q.removal = fmt.Sprintf("UPDATE %s SET %s = %s", q.table.Name, column.SQL, value)
	q.marked = column.SQL + " = " + value
	if pending == "" && column.IsTimestamp() {
		q.marked = column.SQL + " IS NOT NULL"
	}
	q.progress += " " + column.Name
	return ""
}

// age is the time from which retention counts, or "".
func (q *queue) age() string {
	written, processed := q.table.Column(outboxrow.CreatedAt).TimeSQL(), q.table.Column(outboxrow.ProcessedAt)
	if written == "" && processed.IsTimestamp() {
		return processed.TimeSQL()
	}
	return written
}

// unsent lists the columns that have no part in an event.
func (q *queue) unsent() string {
	var names []string
	for _, column := range q.table.Columns {
		if !q.table.Layout.Sends(column.Name) && !slices.Contains([]string{q.key.Name, q.order.Name, q.table.TxID().Name}, column.Name) {
			names = append(names, column.SQL)
		}
	}
	return strings.Join(names, ", ")
}

func (q *queue) rowName(key string) string {
	return fmt.Sprintf("row %s=%.200s of %s", q.key.SQL, key, q.table.Name)
}

// sorting lists the columns that put the rows in order, each as name spells it.
func (q *queue) sorting(name func(catalog.Column) string) string {
	if q.order.Name == q.key.Name || q.order.Unique && q.order.NotNull {
		return name(q.order)
	}
	return name(q.order) + ", " + name(q.key)
}

// headSQL selects the keys of the first pending rows.
func (q *queue) headSQL(limit string) string {
	return fmt.Sprintf("SELECT %s::text FROM %s AS source WHERE %s ORDER BY %s LIMIT %s",
		q.key.SQL, q.table.Name, q.pending, q.sorting(catalog.Column.InOrder), limit)
}

// among is the condition that a row's key is in an array.
func (q *queue) among(parameter string) string {
	return fmt.Sprintf("%s = ANY (%s::%s[])", q.key.SQL, parameter, q.key.Type)
}

func (q *queue) newQuerier() *pgquery.Querier {
	return &pgquery.Querier{Session: q.table.Session, Table: q.table.Name}
}
