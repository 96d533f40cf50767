package outbox

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
)

// Table is an outbox as the catalog describes it. A statement must take the names
// of its columns from Column, as in table.Column(Seq).SQL or table.Column(CreatedAt).TimeSQL().
type Table struct {
	// Name is schema-qualified and quoted.
	Name string
	// schema is the first part of Name.
	schema string
	// Origin names the cluster, the database and the table by their ids. A physical
	// copy keeps it, and so does pg_upgrade after RecordHistory. A dump or a recreated table does not.
	Origin string
	// LastSeq is the last number that the sequence gave out, or nil if relay may not read it.
	LastSeq *int64
	// Advice lists what is slow or risky but no reason to refuse, each with its cure.
	Advice []string

	// Pageable is set if the table has a seq and a txid by which a Pager can read it.
	Pageable bool
	// HasState is set if the database has the schema "relay", and the user may read it.
	HasState bool

	Columns []Column
	Layout  *Layout

	oid           uint32
	hasPartitions bool
	encoding      string
	// database is where the table is now, and firstDatabase where its transaction history began.
	database, firstDatabase string

	// known has the columns that relay has read before, latest first.
	known []Field

	mapping                        Mapping
	isTable, unlogged, rowSecurity bool
}

// Inspect finds the table and refuses one on which a cursor could lose or reorder events.
func Inspect(ctx context.Context, db *pgdb.DB, spec Spec, timeout time.Duration) (Table, error) {
	return inspect(ctx, db, spec, timeout, false)
}

// Inspect is the function Inspect, and also refuses a table that retention could not prune.
func (s *Retention) Inspect(ctx context.Context, db *pgdb.DB) (Table, error) {
	return inspect(ctx, db, s.Table, s.Timeout, s.Age > 0)
}

func inspect(ctx context.Context, db *pgdb.DB, spec Spec, timeout time.Duration, needsAge bool) (Table, error) {
	t, err := Describe(ctx, db, spec, timeout)
	if err != nil {
		return t, err
	}
	for _, column := range []Column{t.Column(Seq), t.Column(TxID)} {
		if column.Name != "" && !column.Indexed {
			t.Advice = append(t.Advice, fmt.Sprintf(
				"table %[1]s has no index on %[2]s, so every poll reads all of it; %[3]s", t.Name, column.SQL, t.AddIndexAdvice("("+column.SQL+")")))
		}
	}
	faults := t.PollingFaults()
	if t.isTable {
		faults = append(faults, t.cursorFaults()...)
	}
	if t.isTable && needsAge {
		faults = append(faults, t.ageFault())
	}
	if err := t.RefuseAll(faults...); err != nil {
		return t, err
	}
	if doubt := t.OrderDoubt(t.Column(Seq)); doubt != "" {
		t.Advice = append(t.Advice, doubt)
	}
	return t, nil
}

// Refuse turns a flaw, unless it is empty, into an error.
func (t Table) Refuse(flaw string) error {
	if flaw == "" {
		return nil
	}
	return relay.Misconfigured.Wrap(fmt.Errorf("table %s %s", t.Name, flaw))
}

// MappingFlaw is why the table's rows cannot become events, or "".
func (t Table) MappingFlaw() string {
	if changed := t.changedColumn(); changed != "" {
		return changed
	}
	if written := t.Column(CreatedAt); t.Layout.Flaw == "" && t.mapping.Columns[CreatedAt] != "" && !written.kind().holdsTime() {
		return fmt.Sprintf("has a %s in column %s; columns.created_at needs a timestamp, a number that counts from 1970, or text", written.Type, written.SQL)
	}
	return cmp.Or(t.Layout.Flaw, t.conversion().Flaw)
}

// OrderDoubt says why reading in the column's order may not be the order of writing, with the cure, or is "".
func (t Table) OrderDoubt(order Column) string {
	var reason string
	switch {
	case order.IsTimestamp() || order.Name == t.Layout.Columns[CreatedAt]:
		reason = "is a time, and times can be equal, be taken before the aggregate's lock, or step back"
	case !order.IsInteger():
		reason = "is a " + order.Type + " that the database does not draw in order"
	case order.Sequence == nil:
		reason = "is given by the writers, and an ORM such as Hibernate hands each instance a block of numbers"
	case order.Sequence.Increment > 1:
		reason = fmt.Sprintf("comes from a sequence that steps by %d, as when an ORM such as Hibernate hands each instance a block of numbers", order.Sequence.Increment)
	default:
		return ""
	}
	cure := t.AddSeqAdvice()
	if t.named("seq").Name != "" {
		cure = "add a column that is GENERATED ALWAYS AS IDENTITY and name it in columns.seq"
	} else if t.Has(Seq) {
		cure += " and set columns.seq to seq"
	}
	return fmt.Sprintf("table %s cannot keep the order promise: it is read in the order of %s, which %s. Nothing is lost, but consumers must drop repeats by id, not by sequence. "+
		"To cure it, %s, or use type postgres-wal, which reads in commit order", t.Name, order.SQL, reason, cure)
}

// Identity is a Select's, for rows that the SQL expression key tells apart. It has names and not OIDs, which a restore would change.
func (t Table) Identity(key string) string {
	return "current_database()::text || " + Literal("/"+t.Name+"/") + " || " + key
}

// Extent is what a table holds at one moment.
type Extent struct {
	Snapshot string
	// High is the highest seq, or 0, and Floor that of the rows from another cluster; see Selection.
	High  int64
	Floor *int64
}

// Measure needs a Pageable table.
func (t Table) Measure(ctx context.Context, db *pgdb.DB, timeout time.Duration) (extent Extent, err error) {
	err = db.Transact(ctx, timeout, func(batch *pgx.Batch) {
		// A row that this statement sees, though its txid has not ended
		// here, was restored from another cluster. OFFSET 0 keeps max
		// from walking the whole primary key in search of one.
		batch.Queue("SET LOCAL enable_seqscan = off")
		batch.Queue(fmt.Sprintf(`
			SELECT pg_current_snapshot()::text, (SELECT coalesce(max(seq), 0) FROM %[1]s),
				(SELECT max(seq) FROM (
					SELECT seq FROM %[1]s WHERE txid >= pg_snapshot_xmax(pg_current_snapshot())
					UNION ALL
					SELECT seq FROM %[1]s WHERE txid = ANY (ARRAY(SELECT pg_snapshot_xip(pg_current_snapshot())))
					OFFSET 0) restored)`, t.Log())).
			QueryRow(func(row pgx.Row) error { return row.Scan(&extent.Snapshot, &extent.High, &extent.Floor) })
	})
	return extent, err
}

// Log stands for a Pageable table in a FROM clause, whatever its columns are called. It has seq, txid,
// and created_at, a timestamptz that is NULL if the table keeps no time. The table's indexes still serve.
func (t Table) Log() string {
	return fmt.Sprintf("(SELECT %s AS seq, %s AS txid, %s AS created_at FROM %s) log",
		t.Column(Seq).SQL, t.Column(TxID).SQL, cmp.Or(t.Column(CreatedAt).TimeSQL(), "NULL::timestamptz"), t.Name)
}
