// Package changes reads from Postgres what change data capture needs besides the WAL: the
// catalog's tables and types, and chunks of rows for a snapshot.
package changes

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/internal/rowchange"
)

// Catalog reads what the database says of its tables and types today.
type Catalog struct {
	DB      *pgdb.DB
	Timeout time.Duration

	types StoredTypes
}

// Table is a table as the catalog describes it.
type Table struct {
	OID uint32
	// Name is schema-qualified and quoted.
	Name    string
	Columns []TableColumn
	// Unsent lists the generated columns that the WAL does not carry.
	Unsent []string
	// Identity lists the columns of the replica identity's index, or else of the primary key, in the index's order.
	// Primary lists those of the primary key.
	Identity, Primary []string
	// Key is the one by which rows are paged through. It is the Identity until SetKey.
	Key []string
	// Order changes if the key's columns come to sort in another way.
	Order string
	// Rows is the planner's estimate.
	Rows        int64
	Partitioned bool
	// FullIdentity is set under REPLICA IDENTITY FULL, where a table needs no key.
	FullIdentity bool
	// Inherited is set if it has children other than partitions, UnloggedPart if a
	// partition is unlogged, and MixedIdentity if one has a lesser replica identity.
	Inherited, UnloggedPart, MixedIdentity bool
	// Problem says why the table's changes cannot be published, and how to fix that.
	Problem string
}

// TableColumn is a column that the WAL carries.
type TableColumn struct {
	Name            string
	Number          int16
	Type, Collation uint32
	// Varying is set if a value can be of any size.
	Varying  bool
	Modifier int32
	NotNull  bool
}

// Postgres 18 is the first to publish generated columns, and then only stored ones.
const tableSQL = `
	SELECT c.oid, format('%I.%I', nspname, relname), relkind = 'p', relreplident = 'f',
		relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid),
		EXISTS (SELECT FROM pg_partition_tree(c.oid) JOIN pg_class leaf ON leaf.oid = relid WHERE leaf.relpersistence <> 'p'),
		EXISTS (SELECT FROM pg_partition_tree(c.oid) JOIN pg_class leaf ON leaf.oid = relid WHERE isleaf AND leaf.relreplident NOT IN ('f', c.relreplident)),
		(SELECT coalesce(jsonb_agg(jsonb_build_object('Name', attname, 'Number', attnum, 'Type', atttypid::bigint,
				'Collation', attcollation::bigint, 'Varying', attlen < 0, 'Modifier', atttypmod, 'NotNull', attnotnull) ORDER BY attnum), '[]')
			FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND (attgenerated = '' OR attgenerated = 's' AND v18)),
		ARRAY(SELECT attname::text FROM pg_attribute
			WHERE attrelid = c.oid AND NOT attisdropped AND (attgenerated = 'v' OR attgenerated = 's' AND NOT v18) ORDER BY attnum),
		ARRAY(SELECT attname::text FROM pg_index, unnest(indkey) WITH ORDINALITY k (attnum, n) JOIN pg_attribute a USING (attnum)
			WHERE indrelid = c.oid AND attrelid = c.oid AND n <= indnkeyatts AND indimmediate AND indisvalid
				AND CASE relreplident WHEN 'i' THEN indisreplident ELSE indisprimary END ORDER BY n),
		ARRAY(SELECT attname::text FROM pg_index, unnest(indkey) WITH ORDINALITY k (attnum, n) JOIN pg_attribute a USING (attnum)
			WHERE indrelid = c.oid AND attrelid = c.oid AND n <= indnkeyatts AND indimmediate AND indisvalid AND indisprimary ORDER BY n),
		(SELECT coalesce(sum(greatest(reltuples, 0)), 0)::bigint FROM pg_class
			WHERE relkind = 'r' AND (oid = c.oid OR oid IN (SELECT relid FROM pg_partition_tree(c.oid)))),
		CASE
			WHEN relkind NOT IN ('r', 'p') OR relpersistence <> 'p' THEN 'is not a plain or partitioned table that is logged; name one that is'
			WHEN nspname = 'relay' AND relname = 'routes' THEN 'changes with every checkpoint; leave it out'
			WHEN relreplident = 'n' THEN 'has REPLICA IDENTITY NOTHING, so publishing it would fail the application''s updates; set that to DEFAULT'
			WHEN v18 AND relreplident = 'f' AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v' AND NOT attisdropped)
				THEN 'has a virtual column and REPLICA IDENTITY FULL, so publishing it would fail the application''s updates; '
					|| 'drop the column, make it a stored one, or give the table a primary key and set REPLICA IDENTITY DEFAULT'
			ELSE '' END
	FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace, (SELECT current_setting('server_version_num')::int >= 180000) version (v18)
	WHERE c.oid = to_regclass($1)`

// UnloggedPartProblem is the Problem of a table with an UnloggedPart.
const UnloggedPartProblem = "has an unlogged partition, whose rows are not in the WAL; run ALTER TABLE on it with SET LOGGED"

// Table describes a table, whose name must be quoted for SQL.
func (c *Catalog) Table(ctx context.Context, name string) (table Table, err error) {
	err = c.DB.Do(ctx, c.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, tableSQL, name).Scan(&table.OID, &table.Name, &table.Partitioned, &table.FullIdentity,
			&table.Inherited, &table.UnloggedPart, &table.MixedIdentity,
			&table.Columns, &table.Unsent, &table.Identity, &table.Primary, &table.Rows, &table.Problem)
	})
	if slices.Contains(table.Numbers(table.Primary), 0) {
		table.Primary = nil // It has a generated column.
	}
	if table.FullIdentity {
		table.Identity = table.Primary
	}
	table.SetKey(table.Identity)
	switch {
	case errors.Is(err, pgx.ErrNoRows):
		return table, relay.Misconfigured.Wrap(fmt.Errorf("table %s does not exist; correct the source's tables, in exact letter case", name))
	case table.Problem != "":
	case table.UnloggedPart:
		table.Problem = UnloggedPartProblem
	case table.MixedIdentity:
		table.Problem = "has a partition with another REPLICA IDENTITY than its own; give them all the same"
	case len(table.Key) == 0 && !table.FullIdentity:
		table.Problem = "has no primary key, or a deferrable one, so publishing it would fail the application's updates; " +
			"add a primary key, name a unique index with REPLICA IDENTITY USING INDEX, or set REPLICA IDENTITY FULL"
	case slices.ContainsFunc(table.Key, func(name string) bool { return table.Number(name) == 0 }):
		table.Problem = "has a generated column in its key, which the WAL does not carry; name another index with REPLICA IDENTITY USING INDEX"
	}
	return table, err
}

// Keyless reports whether only the whole row identifies one of the table's rows.
func (t Table) Keyless() bool { return t.FullIdentity && len(t.Identity) == 0 }

// Current returns what the redaction of parked events needs to know of the table.
func (t Table) Current() rowchange.CurrentTable {
	current := rowchange.CurrentTable{Identity: t.Identity, Primary: t.Primary, Keyless: t.Keyless()}
	for _, column := range t.Columns {
		current.Columns = append(current.Columns, column.Name)
	}
	return current
}

// Number is a column's attnum, or 0 if there is no such column.
func (t Table) Number(name string) int16 {
	if at := slices.IndexFunc(t.Columns, func(column TableColumn) bool { return column.Name == name }); at >= 0 {
		return t.Columns[at].Number
	}
	return 0
}

// Numbers is Number for each of the names.
func (t Table) Numbers(names []string) []int16 {
	numbers := make([]int16, len(names))
	for i, name := range names {
		numbers[i] = t.Number(name)
	}
	return numbers
}

// SetKey sets Key and Order.
func (t *Table) SetKey(key []string) {
	t.Key = key
	t.Order = ""
	for _, column := range t.Columns {
		if slices.Contains(key, column.Name) {
			t.Order += fmt.Sprintf("%d/%d ", column.Type, column.Collation)
		}
	}
}

// Refusal is the Problem as an error, or nil.
func (t Table) Refusal() error {
	if t.Problem == "" {
		return nil
	}
	return relay.Misconfigured.Wrap(fmt.Errorf("table %s %s", t.Name, t.Problem))
}
