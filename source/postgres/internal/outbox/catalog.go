package outbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
)

// Column is one of a table's. The zero value stands for one that is not there.
type Column struct {
	Name string
	// Number is its attnum, which a rename keeps.
	Number int16
	// SQL is the name, quoted if it has to be.
	SQL string
	// Type is that under any domain, without modifiers.
	Type string
	// Base is the OID of Type. Element is that of an array's elements under their domains, and otherwise Base.
	Base, Element uint32
	NotNull       bool
	// Indexed is set if it leads a whole index, and Unique if it has a unique one to itself.
	Indexed, Unique bool
	Default         string
	// DomainDefault applies if the column has no Default.
	DomainDefault string
	// Generated is set for GENERATED ALWAYS AS IDENTITY, which takes no value from a writer.
	Generated bool
	// Sequence is nil unless the column's default draws from one.
	Sequence *Sequence

	// zone is set only for created_at.
	zone zone
}

// Sequence is what a column draws its numbers from.
type Sequence struct {
	Name             string
	Cache, Increment int64
	// Ascending is set if it can neither fall nor be negative.
	Ascending bool
	// Last is the last number that it gave out, or nil if relay may not read it. If it
	// steps by more than 1, that is the end of the block that an ORM may make of the number.
	Last     *int64
	Readable bool
	// File is its relfilenode, which ALTER SEQUENCE changes and setval does not.
	File uint32

	// from is a FROM item with the sequence's last_value and is_called.
	from string
}

// read sets Last. For a user who has no grant on the sequence, it tries relay.sequence_of.
func (s *Sequence) read(ctx context.Context, conn *pgx.Conn, table, column string, hasFunction bool) error {
	switch {
	case s.Readable:
		s.from = s.Name
	case hasFunction:
		s.from = fmt.Sprintf("relay.sequence_of(%s, %s)", Literal(table), Literal(column))
	default:
		return nil
	}
	err := conn.QueryRow(ctx, "SELECT ("+s.lastSQL()+")").Scan(&s.Last)
	s.Readable = s.Last != nil
	return err
}

func (s *Sequence) lastSQL() string {
	return fmt.Sprintf("SELECT CASE WHEN is_called THEN least(last_value::numeric + %d - 1, 9223372036854775807)::bigint ELSE last_value - 1 END FROM %s", max(1, s.Increment), s.from)
}

// IsInteger reports whether the column's values all fit a bigint.
func (c Column) IsInteger() bool {
	return c.Type == "bigint" || c.Type == "integer" || c.Type == "smallint"
}

// IsTimestamp reports whether the column is one, with or without a time zone.
func (c Column) IsTimestamp() bool {
	return c.Type == "timestamp with time zone" || c.Type == "timestamp without time zone"
}

var describeSQL = `
	SELECT format('%I.%I', n.nspname, c.relname), quote_ident(n.nspname), c.relname::text,
		` + presentDatabaseSQL + `, c.oid, ` + readableSQL("horizons") + `,
		EXISTS (SELECT FROM pg_proc WHERE proname = 'sequence_of' AND pronamespace = (SELECT oid FROM pg_namespace WHERE nspname = 'relay')
			AND has_schema_privilege(pronamespace, 'USAGE') AND has_function_privilege(oid, 'EXECUTE')),
		c.relkind = 'p' OR c.relhassubclass, c.relkind IN ('r', 'p'), c.relpersistence <> 'p', row_security_active(c.oid),
		coalesce((SELECT min(quote_ident(relname)) FROM pg_class WHERE relnamespace = n.oid AND lower(relname) = lower(c.relname) AND oid <> c.oid), ''),
		(SELECT coalesce(jsonb_agg(jsonb_build_object(
			'Name', attname, 'Number', attnum, 'SQL', quote_ident(attname), 'NotNull', attnotnull, 'Generated', attidentity = 'a', 'Default', pg_get_expr(adbin, adrelid),
			'Type', format_type(base, -1), 'Base', base::bigint, 'Element', element::bigint, 'DomainDefault', pg_get_expr(typdefaultbin, 0),
			'Indexed', i.isunique IS NOT NULL, 'Unique', i.isunique,
			'Sequence', (
				SELECT jsonb_build_object('Name', seqrelid::regclass::text, 'File', pg_relation_filenode(seqrelid)::bigint, 'Cache', seqcache, 'Increment', seqincrement,
					'Ascending', seqincrement > 0 AND seqmin >= 0 AND NOT seqcycle, 'Readable', has_sequence_privilege(seqrelid, 'SELECT'))
				FROM pg_sequence WHERE seqrelid = pg_get_serial_sequence(attrelid::regclass::text, attname)::regclass
					OR seqrelid IN (SELECT refobjid FROM pg_depend WHERE classid = 'pg_attrdef'::regclass AND objid = d.oid) LIMIT 1)
			) ORDER BY attnum), '[]')
		FROM pg_attribute JOIN pg_type t ON t.oid = atttypid LEFT JOIN pg_attrdef d ON adrelid = attrelid AND adnum = attnum,
			LATERAL (WITH RECURSIVE chain (link, in_array, depth) AS (
					SELECT atttypid, false, 0 UNION ALL
					SELECT CASE u.typtype WHEN 'd' THEN u.typbasetype ELSE u.typelem END, in_array OR u.typtype <> 'd', depth + 1
					FROM chain JOIN pg_type u ON u.oid = link WHERE u.typtype = 'd' OR NOT in_array AND u.typoutput = 'array_out'::regproc)
				SELECT (array_agg(link ORDER BY depth DESC) FILTER (WHERE NOT in_array))[1] AS base, (array_agg(link ORDER BY depth DESC))[1] AS element FROM chain) types,
			LATERAL (SELECT bool_or(indisunique AND indnkeyatts = 1) AS isunique FROM pg_index
				WHERE indrelid = attrelid AND indkey[0] = attnum AND indisvalid AND indpred IS NULL) i
		WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped)
	FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
	WHERE c.oid = to_regclass($1)`

// Describe finds the table, whatever its shape.
func Describe(ctx context.Context, db *pgdb.DB, spec Spec, timeout time.Duration) (Table, error) {
	t := Table{mapping: spec.Mapping}
	var bareName, namesake string
	var hasFunction bool
	err := db.Do(ctx, timeout, func(ctx context.Context, conn *pgx.Conn) error {
		err := conn.QueryRow(ctx, describeSQL, spec.Name.SQL()).
			Scan(&t.Name, &t.schema, &bareName, &t.database, &t.oid, &t.HasState, &hasFunction, &t.hasPartitions, &t.isTable, &t.unlogged, &t.rowSecurity, &namesake, &t.Columns)
		t.firstDatabase, t.encoding = t.database, conn.PgConn().ParameterStatus("server_encoding")
		if err == nil && t.HasState {
			err = conn.QueryRow(ctx, firstDatabaseSQL, t.database).Scan(&t.firstDatabase)
		}
		for _, column := range t.Columns {
			if err == nil && column.Sequence != nil {
				err = column.Sequence.read(ctx, conn, t.Name, column.Name, hasFunction)
			}
		}
		return err
	})
	if errors.Is(err, pgx.ErrNoRows) {
		cure := "run `relay init` to create it"
		if spec.Foreign() {
			cure = "have the application create it, since relay does not make a table that has a preset or columns"
		}
		return Table{}, relay.Misconfigured.Wrap(fmt.Errorf("table %s does not exist; correct the source's table, in exact letter case, or %s", spec.Name.SQL(), cure))
	}
	if err != nil {
		return Table{}, err
	}
	t.Origin = fmt.Sprintf("%s/%d", t.firstDatabase, t.oid)
	names := make([]string, len(t.Columns))
	for i, column := range t.Columns {
		names[i] = column.Name
	}
	t.Layout = spec.Fit(bareName, names)
	if err := t.loadKnownColumns(ctx, db, timeout); err != nil {
		return Table{}, err
	}
	if err := t.setZone(ctx, db, timeout); err != nil {
		return Table{}, err
	}
	seq, txid := t.Column(Seq), t.Column(TxID)
	if t.Pageable = txid.Type == "xid8" && seq.IsInteger() && seq.NotNull && txid.NotNull; seq.Sequence != nil {
		t.LastSeq = seq.Sequence.Last
	}
	if namesake != "" {
		t.Advice = append(t.Advice, fmt.Sprintf("relay reads table %s, not %s beside it; letter case counts in the source's table", t.Name, namesake))
	}
	return t, nil
}

// Column returns the column that has a part.
func (t Table) Column(part Part) Column { return t.named(t.Layout.Columns[part]) }

func (t Table) named(name string) Column {
	if at := slices.IndexFunc(t.Columns, func(column Column) bool { return column.Name == name }); at >= 0 {
		return t.Columns[at]
	}
	return Column{}
}

// Has reports whether the table has a column for the part.
func (t Table) Has(part Part) bool { return t.Layout.Columns[part] != "" }

// Literal quotes any text without a NUL for use in a statement.
func Literal(text string) string {
	quoted := "'" + strings.ReplaceAll(text, "'", "''") + "'"
	if strings.Contains(text, `\`) {
		return "E" + strings.ReplaceAll(quoted, `\`, `\\`)
	}
	return quoted
}
