// Package catalog describes an outbox table as Postgres has it: its columns, their types and sequences, and
// how the config's mapping fits them. It also says what makes a table unsafe to read, and how to fix that.
package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/pgname"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/pgquery"
)

// Spec is an outbox as the config gives it.
type Spec struct {
	Name    Name
	Mapping outboxrow.Mapping
}

// Name is a table's name, with its schema if one was given.
type Name pgx.Identifier

// ParseName reads "table" or "schema.table".
func ParseName(text string) (Name, error) {
	name, err := pgname.Parse(text)
	return Name(name), err
}

// SQL is the name, quoted for use in a statement.
func (n Name) SQL() string { return pgx.Identifier(n).Sanitize() }

// Table is an outbox as the catalog describes it. A statement must take the names
// of its columns from Column, as in table.Column(outboxrow.Seq).SQL.
type Table struct {
	// Session is the connection on which the table was described. All queries about the table use it.
	Session pgquery.Session
	// Name is schema-qualified and quoted.
	Name string
	// Origin names the cluster, the database and the table by their ids. A physical
	// copy keeps it, and so does pg_upgrade after RecordHistory. A dump or a recreated table does not.
	Origin string
	// Encoding is the database's server_encoding.
	Encoding string
	Columns  []Column
	Layout   *outboxrow.Layout
	// LastSeq is the last number that the sequence gave out, or nil if relay may not read it.
	LastSeq *int64
	// Advice lists what is slow or risky but no reason to refuse, each with its fix.
	Advice []string
	// Pageable is set if the table has a seq and a txid by which it can be read in spans.
	Pageable bool
	// HasState is set if the database has the schema "relay", and the user may read it.
	HasState bool
	// IsTable is false for a view, a foreign table or the like.
	IsTable, HasPartitions bool

	oid                   uint32
	schema                string
	unlogged, rowSecurity bool
	mapping               outboxrow.Mapping
	// database is where the table is now, and firstDatabase where its transaction history began.
	database, firstDatabase string
	// known has the columns that relay has read before, latest first.
	known []outboxrow.Field
}

var describeSQL = `
	SELECT format('%I.%I', n.nspname, c.relname), quote_ident(n.nspname), c.relname::text, getdatabaseencoding()::text,
		` + presentDatabaseSQL + `, c.oid, ` + ReadableSQL("horizons") + `,
		EXISTS (SELECT FROM pg_proc WHERE proname = 'sequence_of'
			AND pronamespace = (SELECT oid FROM pg_namespace WHERE nspname = 'relay')
			AND has_schema_privilege(pronamespace, 'USAGE') AND has_function_privilege(oid, 'EXECUTE')),
		c.relkind = 'p' OR c.relhassubclass, c.relkind IN ('r', 'p'), c.relpersistence <> 'p', row_security_active(c.oid),
		coalesce((SELECT min(quote_ident(relname)) FROM pg_class
			WHERE relnamespace = n.oid AND lower(relname) = lower(c.relname) AND oid <> c.oid), ''),
		(SELECT coalesce(jsonb_agg(jsonb_build_object(
			'Name', attname, 'Number', attnum, 'SQL', quote_ident(attname), 'NotNull', attnotnull,
			'Generated', attidentity = 'a', 'Default', pg_get_expr(adbin, adrelid),
			'Type', format_type(base, -1), 'Base', base::bigint, 'Element', element::bigint, 'DomainDefault', pg_get_expr(typdefaultbin, 0),
			'Indexed', i.isunique IS NOT NULL, 'Unique', i.isunique,
			'Sequence', (
				SELECT jsonb_build_object('Name', seqrelid::regclass::text, 'File', pg_relation_filenode(seqrelid)::bigint,
					'Cache', seqcache, 'Increment', seqincrement,
					'Ascending', seqincrement > 0 AND seqmin >= 0 AND NOT seqcycle,
					'Readable', has_sequence_privilege(seqrelid, 'SELECT'))
				FROM pg_sequence WHERE seqrelid = pg_get_serial_sequence(attrelid::regclass::text, attname)::regclass
					OR seqrelid IN (SELECT refobjid FROM pg_depend WHERE classid = 'pg_attrdef'::regclass AND objid = d.oid) LIMIT 1)
			) ORDER BY attnum), '[]')
		FROM pg_attribute JOIN pg_type t ON t.oid = atttypid LEFT JOIN pg_attrdef d ON adrelid = attrelid AND adnum = attnum,
			LATERAL (WITH RECURSIVE chain (link, in_array, depth) AS (
					SELECT atttypid, false, 0 UNION ALL
					SELECT CASE u.typtype WHEN 'd' THEN u.typbasetype ELSE u.typelem END, in_array OR u.typtype <> 'd', depth + 1
					FROM chain JOIN pg_type u ON u.oid = link WHERE u.typtype = 'd' OR NOT in_array AND u.typoutput = 'array_out'::regproc)
				SELECT (array_agg(link ORDER BY depth DESC) FILTER (WHERE NOT in_array))[1] AS base,
					(array_agg(link ORDER BY depth DESC))[1] AS element FROM chain) types,
			LATERAL (SELECT bool_or(indisunique AND indnkeyatts = 1) AS isunique FROM pg_index
				WHERE indrelid = attrelid AND indkey[0] = attnum AND indisvalid AND indpred IS NULL) i
		WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped)
	FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
	WHERE c.oid = to_regclass($1)`

// Describe finds the table, whatever its shape.
func Describe(ctx context.Context, db *pgdb.DB, spec Spec, timeout time.Duration) (Table, error) {
	t := Table{Session: pgquery.Session{DB: db, Timeout: timeout}, mapping: spec.Mapping}
	var bareName, otherCase string
	var hasFunction bool
	err := t.Session.QueryRow(ctx, describeSQL, spec.Name.SQL()).Scan(&t.Name, &t.schema, &bareName, &t.Encoding, &t.database, &t.oid,
		&t.HasState, &hasFunction, &t.HasPartitions, &t.IsTable, &t.unlogged, &t.rowSecurity, &otherCase, &t.Columns)
	if errors.Is(err, pgx.ErrNoRows) {
		fix := "run `relay init` to create it"
		if spec.Mapping.Foreign() {
			fix = "have the application create it, since relay does not make a table that has a preset or columns"
		}
		err = fmt.Errorf("table %s does not exist; correct the source's table, in exact letter case, or %s", spec.Name.SQL(), fix)
		return Table{}, relay.Misconfigured.Wrap(err)
	}
	if err != nil {
		return Table{}, err
	}
	if err := t.loadOrigin(ctx); err != nil {
		return Table{}, err
	}
	names := make([]string, len(t.Columns))
	for i, column := range t.Columns {
		names[i] = column.Name
		if err := t.loadSequence(ctx, column, hasFunction); err != nil {
			return Table{}, err
		}
	}
	t.Layout = spec.Mapping.Fit(bareName, names)
	if err := t.loadKnownColumns(ctx); err != nil {
		return Table{}, err
	}
	if err := t.loadZone(ctx); err != nil {
		return Table{}, err
	}
	seq, txid := t.Seq(), t.TxID()
	t.Pageable = txid.Type == "xid8" && seq.IsInteger() && seq.NotNull && txid.NotNull
	if seq.Sequence != nil {
		t.LastSeq = seq.Sequence.Last
	}
	if otherCase != "" {
		t.Advice = []string{fmt.Sprintf("relay reads table %s, not %s beside it; letter case counts in the source's table", t.Name, otherCase)}
	}
	return t, nil
}

// loadSequence sets the Last of a column's sequence. For a user who has no grant on the sequence, it tries relay.sequence_of.
func (t Table) loadSequence(ctx context.Context, column Column, hasFunction bool) error {
	s := column.Sequence
	switch {
	case s == nil:
		return nil
	case s.Readable:
		s.from = s.Name
	case hasFunction:
		s.from = fmt.Sprintf("relay.sequence_of(%s, %s)", pgquery.Literal(t.Name), pgquery.Literal(column.Name))
	default:
		return nil
	}
	err := t.Session.QueryRow(ctx, "SELECT ("+s.LastSQL()+")").Scan(&s.Last)
	s.Readable = s.Last != nil
	return err
}

// OID is the table's.
func (t Table) OID() uint32 { return t.oid }

// Column returns the column that has a part.
func (t Table) Column(part outboxrow.Part) Column { return t.Named(t.Layout.Columns[part]) }

// Has reports whether the table has a column for the part.
func (t Table) Has(part outboxrow.Part) bool { return t.Layout.Columns[part] != "" }

// Seq returns the column that numbers the rows.
func (t Table) Seq() Column { return t.Column(outboxrow.Seq) }

// TxID returns the column that has the writer's transaction id.
func (t Table) TxID() Column { return t.Column(outboxrow.TxID) }

// Named returns the column that has a name, or the zero value.
func (t Table) Named(name string) Column {
	return FirstColumn(t.Columns, func(column Column) bool { return column.Name == name })
}

func (t Table) numbered(number int16) Column {
	return FirstColumn(t.Columns, func(column Column) bool { return column.Number == number })
}

// NormalizedSQL stands for a Pageable table in a FROM clause, as "log", whatever its columns are called. It has seq, txid,
// and created_at, a timestamptz that is NULL if the table keeps no time. The table's indexes still serve.
func (t Table) NormalizedSQL() string {
	return fmt.Sprintf("(SELECT %s AS seq, %s AS txid, %s AS created_at FROM %s) log",
		t.Column(outboxrow.Seq).SQL, t.Column(outboxrow.TxID).SQL, cmp.Or(t.Column(outboxrow.CreatedAt).TimeSQL(), "NULL::timestamptz"), t.Name)
}

// NewRowsSQL finds, through the txid index, the seq of each row that is visible in one
// snapshot and not in an older one. Both branches are bounded by the newer, or each
// poll would rescan the rows of transactions that are still open.
func (t Table) NewRowsSQL(older, newer string) string {
	return fmt.Sprintf(`
		SELECT seq FROM %[1]s
		WHERE txid >= pg_snapshot_xmax(%[2]s) AND txid < pg_snapshot_xmax(%[3]s) AND pg_visible_in_snapshot(txid, %[3]s)
		UNION ALL
		SELECT seq FROM %[1]s
		WHERE txid = ANY (ARRAY(SELECT x FROM pg_snapshot_xip(%[2]s) x WHERE pg_visible_in_snapshot(x, %[3]s)))`, t.NormalizedSQL(), older, newer)
}

// UnseenSQL is the condition on the rows of a Pageable table that a snapshot does not see. An empty snapshot sees none.
func (t Table) UnseenSQL(snapshot string) string {
	if snapshot == "" {
		return "true"
	}
	return fmt.Sprintf("%[1]s >= pg_snapshot_xmin(%[2]s::pg_snapshot) AND NOT pg_visible_in_snapshot(%[1]s, %[2]s::pg_snapshot)",
		t.Column(outboxrow.TxID).SQL, pgquery.Literal(snapshot))
}

// Extent is what a table holds at one moment.
type Extent struct {
	Snapshot string
	// High is the highest seq, or 0, and Floor that of the rows from another cluster; see rowset.Selection.
	High  int64
	Floor *int64
}

// Measure returns the extent of a Pageable table.
func (t Table) Measure(ctx context.Context) (extent Extent, err error) {
	err = t.Session.Transact(ctx, func(batch *pgx.Batch) {
		// A row that this statement sees, though its txid has not ended
		// here, was restored from another cluster. OFFSET 0 keeps max
		// from walking the whole primary key in search of one.
		batch.Queue(pgquery.UseIndexes)
		batch.Queue(fmt.Sprintf(`
			SELECT pg_current_snapshot()::text, (SELECT coalesce(max(seq), 0) FROM %[1]s),
				(SELECT max(seq) FROM (
					SELECT seq FROM %[1]s WHERE txid >= pg_snapshot_xmax(pg_current_snapshot())
					UNION ALL
					SELECT seq FROM %[1]s WHERE txid = ANY (ARRAY(SELECT pg_snapshot_xip(pg_current_snapshot())))
					OFFSET 0) restored)`, t.NormalizedSQL())).
			QueryRow(pgquery.Into(&extent.Snapshot, &extent.High, &extent.Floor))
	})
	return extent, err
}
