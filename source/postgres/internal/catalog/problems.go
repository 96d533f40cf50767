package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/internal/outboxrow"
)

// Problem is one thing that is wrong with a table. The zero value is no problem.
type Problem struct {
	// Text is worded to follow the table's name. Fix is what to advise if no other problem needs SQL.
	Text, Fix string
	// SQL, if set, is the statements that fix it, and Instead is a sentence about another way.
	SQL, Instead string
}

func sqlProblem(text, sql string) Problem { return Problem{Text: text, Fix: "run " + sql, SQL: sql} }

const duringRewrite = "at a time when the application can wait for the table to be rewritten"

// Refuse turns the text of a problem into an error. It returns nil for an empty text.
func (t Table) Refuse(problem string) error {
	if problem == "" {
		return nil
	}
	return relay.Misconfigured.Wrap(fmt.Errorf("table %s %s", t.Name, problem))
}

// RefuseAll returns an error with a line for each problem, or nil. Problems that SQL can fix share one line and one migration.
func (t Table) RefuseAll(problems ...Problem) error {
	var texts, statements []string
	var alternatives string
	for _, problem := range problems {
		if problem.SQL == "" {
			continue
		}
		texts = append(texts, problem.Text)
		statements = append(statements, problem.SQL)
		if problem.Instead != "" {
			alternatives += ". " + problem.Instead
		}
	}
	var refusals []error
	for _, problem := range problems {
		if problem.SQL == "" || len(statements) == 1 {
			refusals = append(refusals, t.Refuse(strings.TrimSuffix(problem.Text+"; "+problem.Fix, "; ")))
		}
	}
	if len(statements) > 1 {
		refusals = append(refusals, t.Refuse(fmt.Sprintf("%s; %s, run this migration: `%s;`%s",
			strings.Join(texts, ". It also "), duringRewrite, strings.Join(statements, "; "), alternatives)))
	}
	return errors.Join(refusals...)
}

// Inspect is Describe followed by CheckCursor. If it has found the table, it returns the table even with an error.
func Inspect(ctx context.Context, db *pgdb.DB, spec Spec, timeout time.Duration) (Table, error) {
	t, err := Describe(ctx, db, spec, timeout)
	if err == nil {
		err = t.CheckCursor(false)
	}
	return t, err
}

// CheckCursor refuses a table on which a cursor could lose or reorder events, and adds to its Advice.
// With pruned, it also refuses a table that does not say how old a row is.
func (t *Table) CheckCursor(pruned bool) error {
	for _, column := range []Column{t.Seq(), t.TxID()} {
		if column.Name != "" && !column.Indexed {
			t.Advice = append(t.Advice, fmt.Sprintf("table %s has no index on %s, so every poll reads all of it; %s",
				t.Name, column.SQL, t.AddIndexAdvice("("+column.SQL+")")))
		}
	}
	problems := t.PollingProblems()
	if t.IsTable {
		problems = append(problems, t.txidProblem(), t.seqProblem(), t.nullProblem())
		problems = append(problems, t.Seq().SequenceProblems()...)
	}
	if t.IsTable && pruned {
		problems = append(problems, t.AgeProblem())
	}
	if err := t.RefuseAll(problems...); err != nil {
		return err
	}
	if advice := t.OrderAdvice(t.Seq()); advice != "" {
		t.Advice = append(t.Advice, advice)
	}
	return nil
}

// MappingProblem is why the table's rows cannot become events, or "".
func (t Table) MappingProblem() string {
	if changed := t.changedColumn(); changed != "" {
		return changed
	}
	written := t.Column(outboxrow.CreatedAt)
	if t.Layout.Problem == "" && t.mapping.Columns[outboxrow.CreatedAt] != "" && !written.HoldsTime() {
		return fmt.Sprintf("has a %s in column %s; columns.created_at needs a timestamp, a number that counts from 1970, or text",
			written.Type, written.SQL)
	}
	return cmp.Or(t.Layout.Problem, t.Conversion().Problem)
}

// Lacks reports whether the table has no column for a part that the config does not name. A wrong name is a MappingProblem.
func (t Table) Lacks(part outboxrow.Part) bool { return !t.Has(part) && t.mapping.Columns[part] == "" }

// PollingProblems are why no kind of polling is safe on the table.
func (t Table) PollingProblems() []Problem {
	if !t.IsTable {
		return []Problem{{Text: "is not a plain or partitioned table", Fix: "name the table itself"}}
	}
	problems := []Problem{{Text: t.MappingProblem()}}
	if t.Lacks(outboxrow.Payload) {
		problems = append(problems, Problem{Text: "lacks the column payload", Fix: "name the one that has it in columns.payload"})
	}
	if t.unlogged {
		sql := fmt.Sprintf("ALTER TABLE %s SET LOGGED", t.Name)
		problems = append(problems, Problem{Text: "is unlogged, so a crash would erase its events", SQL: sql,
			Fix: duringRewrite + ", run " + sql})
	}
	if t.rowSecurity {
		problems = append(problems, Problem{Text: "has row-level security, which could hide events from relay",
			Fix: "give relay's role BYPASSRLS"})
	}
	return problems
}

// SeqProblem is a problem that a new column seq would fix.
func (t Table) SeqProblem(problem, fixPrefix string) Problem {
	found := Problem{Text: problem, Fix: fixPrefix + t.addSeqAdvice()}
	found.SQL = fmt.Sprintf("ALTER TABLE %s ADD seq bigint GENERATED ALWAYS AS IDENTITY UNIQUE", t.Name)
	if t.HasPartitions {
		found.SQL = fmt.Sprintf("ALTER TABLE %[1]s ADD seq bigserial; CREATE INDEX ON %[1]s (seq)", t.Name)
		found.Instead = "In the same transaction, grant each writer USAGE on the new sequence"
	}
	return found
}

// SequenceProblems are why the column's sequence is unfit to order events.
func (c Column) SequenceProblems() (problems []Problem) {
	s := c.Sequence
	if s != nil && s.Cache > 1 {
		problems = append(problems, sqlProblem(
			fmt.Sprintf("draws %s from a sequence with CACHE %d, which puts an aggregate's events out of order", c.SQL, s.Cache),
			"ALTER SEQUENCE "+s.Name+" CACHE 1"))
	}
	if s != nil && !s.Ascending {
		problems = append(problems, sqlProblem(fmt.Sprintf("draws %s from a sequence that can fall or be negative", c.SQL),
			"ALTER SEQUENCE "+s.Name+" INCREMENT 1 MINVALUE 1 NO CYCLE"))
	}
	return problems
}

// AgeProblem is why retention could not tell how old a row is.
func (t Table) AgeProblem() Problem {
	if t.Column(outboxrow.CreatedAt).TimeSQL() != "" {
		return Problem{}
	}
	found := Problem{Text: "has no time by which retention could tell a row's age", Fix: "name one in columns.created_at"}
	if t.Lacks(outboxrow.CreatedAt) {
		found.SQL = fmt.Sprintf("ALTER TABLE %s ADD created_at timestamptz NOT NULL DEFAULT now()", t.Name)
		found.Fix += ", or run " + found.SQL
	}
	return found
}

func (t Table) txidProblem() Problem {
	const instead = "To leave the table as it is, poll it with `progress: delete` or `progress: mark`, or use type postgres-wal without retention"
	txid := t.TxID()
	needs := fmt.Sprintf("needs its column %s to be xid8 NOT NULL DEFAULT pg_current_xact_id()", txid.SQL)
	switch {
	case t.Lacks(outboxrow.TxID):
		add := "ALTER TABLE " + t.Name + " ADD txid xid8 NOT NULL DEFAULT pg_current_xact_id()"
		return Problem{
			Text: "lacks the column txid, which a cursor and its retention need",
			Fix:  "run " + add + ". Then " + t.AddIndexAdvice("(txid)") + ". " + instead,
			SQL:  add + "; CREATE INDEX ON " + t.Name + " (txid)", Instead: instead,
		}
	case !t.Has(outboxrow.TxID): // MappingProblem reports the wrong name.
	case txid.Type != "xid8":
		return Problem{Text: needs, Fix: "add a column of that type, and name it in columns.txid"}
	case txid.Default != "pg_current_xact_id()" && !t.mapping.Preset.WriterSetsTxID:
		return sqlProblem(needs, fmt.Sprintf("ALTER TABLE %s ALTER %s SET DEFAULT pg_current_xact_id()", t.Name, txid.SQL))
	}
	return Problem{}
}

func (t Table) seqProblem() Problem {
	if t.Has(outboxrow.Seq) && !t.Seq().IsInteger() {
		text := fmt.Sprintf("needs its column %s to be a bigint drawn from a sequence", t.Seq().SQL)
		return Problem{Text: text, Fix: "add such a column, and name it in columns.seq"}
	}
	if !t.Lacks(outboxrow.Seq) {
		return Problem{}
	}
	problem := t.SeqProblem("lacks the column seq", "name a serial column in columns.seq, or, ")
	other := FirstColumn(t.Columns, Column.IsSerial)
	if other.Name == "" {
		return problem
	}
	problem.Instead = strings.TrimPrefix(problem.Instead+". With columns.seq set to "+other.SQL+", the table needs no column seq", ". ")
	if !t.HasPartitions {
		problem.SQL = t.sortRowsSQL(other) + "; " + problem.SQL
		problem.Fix = "name a serial column in columns.seq, such as " + other.SQL
	}
	return problem
}

func (t Table) nullProblem() Problem {
	var nullable, changes []string
	seq, txid := t.Seq(), t.TxID()
	for _, column := range []Column{seq, txid} {
		if !column.NotNull && (column.IsInteger() && column.Name == seq.Name || column.Type == "xid8" && column.Name == txid.Name) {
			nullable = append(nullable, column.SQL)
			changes = append(changes, "ALTER "+column.SQL+" SET NOT NULL")
		}
	}
	if nullable == nil {
		return Problem{}
	}
	return sqlProblem("allows a NULL "+strings.Join(nullable, " or ")+", and no poll would find such a row",
		"ALTER TABLE "+t.Name+" "+strings.Join(changes, ", "))
}

// sortRowsSQL stores the rows in the order of a column. Postgres fills a new serial column in the order in which the rows
// are stored, and after an UPDATE or a VACUUM that is no longer the order of writing.
func (t Table) sortRowsSQL(by Column) string {
	return fmt.Sprintf("CREATE INDEX relay_row_order ON %[1]s (%[2]s); CLUSTER %[1]s USING relay_row_order; DROP INDEX %[3]s.relay_row_order",
		t.Name, by.SQL, t.schema)
}

// OrderAdvice says why reading in the column's order may not be the order of writing, with the fix, or is "".
func (t Table) OrderAdvice(order Column) string {
	var reason string
	switch {
	case order.IsTimestamp() || order.Name == t.Layout.Columns[outboxrow.CreatedAt]:
		reason = "is a time, and times can be equal, be taken before the aggregate's lock, or step back"
	case !order.IsInteger():
		reason = "is a " + order.Type + " that the database does not draw in order"
	case order.Sequence == nil:
		reason = "is given by the writers, and an ORM such as Hibernate hands each instance a block of numbers"
	case order.Sequence.Increment > 1:
		reason = fmt.Sprintf("comes from a sequence that steps by %d, "+
			"as when an ORM such as Hibernate hands each instance a block of numbers", order.Sequence.Increment)
	default:
		return ""
	}
	fix := t.addSeqAdvice()
	if t.Named("seq").Name != "" {
		fix = "add a column that is GENERATED ALWAYS AS IDENTITY and name it in columns.seq"
	} else if t.Has(outboxrow.Seq) {
		fix += " and set columns.seq to seq"
	}
	return fmt.Sprintf("table %s cannot keep the order promise: it is read in the order of %s, which %s. "+
		"Nothing is lost, but consumers must drop repeats by id, not by sequence. "+
		"To fix it, %s, or use type postgres-wal, which reads in commit order", t.Name, order.SQL, reason, fix)
}

// AddIndexAdvice takes what follows the table's name in a CREATE INDEX. Postgres cannot index a partitioned table concurrently.
func (t Table) AddIndexAdvice(definition string) string {
	if t.HasPartitions {
		return fmt.Sprintf("at a time when writes can wait for the index to be built, run CREATE INDEX ON %s %s", t.Name, definition)
	}
	return fmt.Sprintf("run CREATE INDEX CONCURRENTLY ON %s %s", t.Name, definition)
}

// addSeqAdvice says how to give the table a true order. A partitioned table can have no unique index on
// that column alone, and before Postgres 17 it cannot gain an identity column.
func (t Table) addSeqAdvice() string {
	if t.HasPartitions {
		return fmt.Sprintf("%[1]s, run ALTER TABLE %[2]s ADD seq bigserial; CREATE INDEX ON %[2]s (seq), "+
			"and in the same transaction grant each writer USAGE on the new sequence", duringRewrite, t.Name)
	}
	return fmt.Sprintf("%s, run ALTER TABLE %s ADD seq bigint GENERATED ALWAYS AS IDENTITY UNIQUE", duringRewrite, t.Name)
}
