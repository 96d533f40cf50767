package outbox

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// Fault is one thing that is wrong with a table. The zero value is no fault.
type Fault struct {
	// Problem is worded to follow the table's name. Fix is what to say if no other fault needs SQL.
	Problem, Fix string
	// SQL, if set, is the statements that fix it, and Instead a sentence about another way.
	SQL, Instead string
}

// RefuseAll returns an error with a line for each fault, or nil. Faults that SQL can fix share one line and one migration.
func (t Table) RefuseAll(faults ...Fault) error {
	faults = slices.DeleteFunc(faults, func(fault Fault) bool { return fault.Problem == "" })
	var problems, statements, others []string
	for _, fault := range faults {
		if fault.SQL != "" {
			problems, statements, others = append(problems, fault.Problem), append(statements, fault.SQL), append(others, fault.Instead)
		}
	}
	var refusals []error
	for _, fault := range faults {
		if fault.SQL == "" || len(statements) == 1 {
			refusals = append(refusals, t.Refuse(strings.TrimSuffix(fault.Problem+"; "+fault.Fix, "; ")))
		}
	}
	if len(statements) > 1 {
		others = slices.DeleteFunc(others, func(text string) bool { return text == "" })
		refusals = append(refusals, t.Refuse(fmt.Sprintf("%s; at a time when the application can wait for the table to be rewritten, run this migration: `%s;`%s",
			strings.Join(problems, ". It also "), strings.Join(statements, "; "), strings.Join(slices.Insert(others, 0, ""), ". "))))
	}
	return errors.Join(refusals...)
}

// IsTable is false for a view, a foreign table or the like, whose other faults do not matter.
func (t Table) IsTable() bool { return t.isTable }

// Lacks reports whether the table has no column for a part that the config does not name. A wrong name is a fault of the mapping.
func (t Table) Lacks(part Part) bool { return !t.Has(part) && t.mapping.Columns[part] == "" }

// PollingFaults are why no kind of polling is safe on the table.
func (t Table) PollingFaults() []Fault {
	if !t.isTable {
		return []Fault{{Problem: "is not a plain or partitioned table", Fix: "name the table itself"}}
	}
	faults := []Fault{{Problem: t.MappingFlaw()}}
	if t.Lacks(Payload) {
		faults = append(faults, Fault{Problem: "lacks the column payload", Fix: "name the one that has it in columns.payload"})
	}
	if t.unlogged {
		sql := fmt.Sprintf("ALTER TABLE %s SET LOGGED", t.Name)
		faults = append(faults, Fault{Problem: "is unlogged, so a crash would erase its events", SQL: sql,
			Fix: "at a time when the application can wait for the table to be rewritten, run " + sql})
	}
	if t.rowSecurity {
		faults = append(faults, Fault{Problem: "has row-level security, which could hide events from relay", Fix: "give relay's role BYPASSRLS"})
	}
	return faults
}

// SeqFault is a problem that a new column seq would fix.
func (t Table) SeqFault(problem, fixPrefix string) Fault {
	fault := Fault{Problem: problem, Fix: fixPrefix + t.AddSeqAdvice(), SQL: fmt.Sprintf("ALTER TABLE %s ADD seq bigint GENERATED ALWAYS AS IDENTITY UNIQUE", t.Name)}
	if t.hasPartitions {
		fault.SQL = fmt.Sprintf("ALTER TABLE %[1]s ADD seq bigserial; CREATE INDEX ON %[1]s (seq)", t.Name)
		fault.Instead = "In the same transaction, grant each writer USAGE on the new sequence"
	}
	return fault
}

func (t Table) cursorFaults() (faults []Fault) {
	seq, txid := t.Column(Seq), t.Column(TxID)
	alter := "ALTER TABLE " + t.Name
	switch {
	case t.Lacks(TxID):
		const instead = "To leave the table as it is, poll it with `progress: delete` or `progress: mark`, or use type postgres-wal without retention"
		add := alter + " ADD txid xid8 NOT NULL DEFAULT pg_current_xact_id()"
		faults = append(faults, Fault{Problem: "lacks the column txid, which a cursor and its retention need", Fix: "run " + add + ". Then " + t.AddIndexAdvice("(txid)") + ". " + instead,
			SQL: add + "; CREATE INDEX ON " + t.Name + " (txid)", Instead: instead})
	case !t.Has(TxID):
	case txid.Type != "xid8":
		faults = append(faults, Fault{Problem: fmt.Sprintf("needs its column %s to be xid8 NOT NULL DEFAULT pg_current_xact_id()", txid.SQL),
			Fix: "add a column of that type, and name it in columns.txid"})
	case txid.Default != "pg_current_xact_id()" && !t.mapping.Preset.WriterSetsTxID:
		faults = append(faults, sqlFault(fmt.Sprintf("needs its column %s to be xid8 NOT NULL DEFAULT pg_current_xact_id()", txid.SQL),
			fmt.Sprintf("%s ALTER %s SET DEFAULT pg_current_xact_id()", alter, txid.SQL)))
	}
	switch {
	case t.Lacks(Seq):
		fault := t.SeqFault("lacks the column seq", "name a serial column in columns.seq, or, ")
		if at := slices.IndexFunc(t.Columns, func(c Column) bool { return c.IsInteger() && c.NotNull && c.Sequence != nil }); at >= 0 {
			fault.Instead = strings.TrimPrefix(fault.Instead+fmt.Sprintf(". With columns.seq set to %s, the table needs no column seq", t.Columns[at].SQL), ". ")
			if !t.hasPartitions {
				fault.SQL = t.sortRowsSQL(t.Columns[at]) + "; " + fault.SQL
				fault.Fix = "name a serial column in columns.seq, such as " + t.Columns[at].SQL
			}
		}
		faults = append(faults, fault)
	case t.Has(Seq) && !seq.IsInteger():
		faults = append(faults, Fault{Problem: fmt.Sprintf("needs its column %s to be a bigint drawn from a sequence", seq.SQL), Fix: "add such a column, and name it in columns.seq"})
	}
	var nullable, changes []string
	for _, column := range []Column{seq, txid} {
		if !column.NotNull && (column.IsInteger() && column.Name == seq.Name || column.Type == "xid8" && column.Name == txid.Name) {
			nullable, changes = append(nullable, column.SQL), append(changes, "ALTER "+column.SQL+" SET NOT NULL")
		}
	}
	if nullable != nil {
		faults = append(faults, sqlFault("allows a NULL "+strings.Join(nullable, " or ")+", and no poll would find such a row", alter+" "+strings.Join(changes, ", ")))
	}
	return append(faults, seq.SequenceFaults()...)
}

// sortRowsSQL stores the rows in the order of a column. Postgres fills a new serial column in the order in which the rows
// are stored, and after an UPDATE or a VACUUM that is no longer the order of writing.
func (t Table) sortRowsSQL(by Column) string {
	return fmt.Sprintf("CREATE INDEX relay_row_order ON %[1]s (%[2]s); CLUSTER %[1]s USING relay_row_order; DROP INDEX %[3]s.relay_row_order", t.Name, by.SQL, t.schema)
}

func sqlFault(problem, sql string) Fault { return Fault{Problem: problem, Fix: "run " + sql, SQL: sql} }

// SequenceFaults are why the column's sequence is unfit to order events.
func (c Column) SequenceFaults() (faults []Fault) {
	s := c.Sequence
	if s != nil && s.Cache > 1 {
		faults = append(faults, sqlFault(fmt.Sprintf("draws %s from a sequence with CACHE %d, which puts an aggregate's events out of order", c.SQL, s.Cache),
			"ALTER SEQUENCE "+s.Name+" CACHE 1"))
	}
	if s != nil && !s.Ascending {
		faults = append(faults, sqlFault(fmt.Sprintf("draws %s from a sequence that can fall or be negative", c.SQL),
			"ALTER SEQUENCE "+s.Name+" INCREMENT 1 MINVALUE 1 NO CYCLE"))
	}
	return faults
}

// ageFault is why retention could not tell how old a row is.
func (t Table) ageFault() Fault {
	if t.Column(CreatedAt).TimeSQL() != "" {
		return Fault{}
	}
	fault := Fault{Problem: "has no time by which retention could tell a row's age", Fix: "name one in columns.created_at"}
	if t.Lacks(CreatedAt) {
		fault.SQL = fmt.Sprintf("ALTER TABLE %s ADD created_at timestamptz NOT NULL DEFAULT now()", t.Name)
		fault.Fix += ", or run " + fault.SQL
	}
	return fault
}
