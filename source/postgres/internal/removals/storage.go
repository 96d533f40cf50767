// Package removals lets a polling reader notice rows that left the outbox before it read them.
//
// Triggers record the rows that DELETE and TRUNCATE remove. A dropped partition fires no trigger, so a position
// also lists the table's partitions and their files. When one has changed, the reader accounts for each seq that it could have held.
package removals

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/mvcc"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/serial"
)

// Partition is what a position remembers of a table that holds rows: the outbox itself, or one of its partitions.
type Partition struct {
	OID uint32 `json:"oid"`
	// File is the relfilenode, which TRUNCATE changes. So do VACUUM FULL, CLUSTER and a rewriting ALTER TABLE.
	File uint32 `json:"file"`
	// Watched is set if relay's triggers record what is removed from it.
	Watched bool `json:"watched,omitempty"`
	// InsertsSince is the transaction that gave it the trigger for late inserts, or 0.
	InsertsSince uint64 `json:"inserts_since,omitempty"`
	// From and Below are the bounds of a partition by ranges of seq.
	From  *int64 `json:"from,omitempty"`
	Below *int64 `json:"below,omitempty"`
	// Last is the highest seq that it had when the position was made, for as long as those rows are being read.
	Last *int64 `json:"last,omitempty"`
}

// relation is the outbox or one of its partitions, as the catalog describes it now.
type relation struct {
	Partition
	Name, Comment   string
	Triggers        []string
	Owned, Readable bool
	// RowsWatched is set if it has the row-level trigger for deletes, and Ended if it is for a range of time that has passed.
	RowsWatched, Ended bool
	// InsertsAge is how many transactions ago it got the trigger for late inserts. It is nil if it lacks that trigger.
	InsertsAge *int64
	// FileAge is how many transactions ago its file was replaced, at least. It is nil if it has its first file.
	FileAge *int64
	// Inserted and Deleted are from its statistics, which lag and include what was rolled back.
	Inserted, Deleted int64
}

// Storage is the outbox's partitions and triggers at one moment.
type Storage struct {
	// Recorded is set if relay.removals and relay.removals_fallback exist and the user may read them.
	Recorded bool

	table catalog.Table
	// relations begins with the outbox itself.
	relations []relation
	signature string
	nextXID   uint64
}

// treeSQL lists the OIDs of table $1 and its partitions. Unlike pg_partition_tree it takes no
// lock, and leaves out a partition that is being detached, as a query of the table does.
const treeSQL = `
	WITH RECURSIVE tree (oid) AS (
		SELECT $1::regclass::oid
		UNION ALL
		SELECT inhrelid FROM pg_inherits i JOIN tree ON inhparent = tree.oid WHERE to_jsonb(i)->>'inhdetachpending' IS DISTINCT FROM 'true')
	SELECT oid FROM tree`

const triggerNamesSQL = `'relay_delete', 'relay_truncate', '` + deleteRowTrigger + `', '` + lateInsertTrigger + `'`

// signatureSQL is a value that changes when the Storage of table $1 does. Every poll computes it.
func signatureSQL(t catalog.Table) string {
	tables := "oid = $1::regclass"
	recorded := "false"
	if t.HasState {
		recorded = "has_table_privilege(to_regclass('relay.removals'), 'SELECT') AND " +
			"has_table_privilege(to_regclass('relay.removals_fallback'), 'SELECT')"
	}
	if t.HasPartitions {
		tables = "oid = ANY (ARRAY(" + treeSQL + "))"
	}
	return `(SELECT md5(string_agg(concat_ws(':', oid, relfilenode, relhassubclass,
		ARRAY(SELECT concat(t.oid, tgenabled) FROM pg_trigger t WHERE tgrelid = c.oid AND tgname IN (` + triggerNamesSQL + `) ORDER BY tgname),
		` + recorded + `), ',' ORDER BY oid)) FROM pg_class c WHERE ` + tables + `)`
}

// relationsSQL describes table $1, whose seq and txid columns are called $2 and $3.
const relationsSQL = `
	SELECT jsonb_agg(jsonb_build_object('oid', c.oid::bigint, 'file', relfilenode::bigint,
		'Name', format('%s.%I', relnamespace::regnamespace, relname), 'Comment', obj_description(c.oid, 'pg_class'),
		'Owned', pg_has_role(relowner, 'USAGE'),
		'Readable', has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(c.oid, 'SELECT'),
		'Triggers', triggers.names, 'watched', triggers.working = 2, 'RowsWatched', triggers.rows_watched, 'InsertsAge', triggers.inserts_age,
		'from', bounds.first, 'below', bounds.below, 'Ended', relkind = 'r' AND bounds.ended,
		'FileAge', (SELECT max(age(x.xmin)) FROM pg_class x
			WHERE c.relfilenode NOT IN (0, c.oid) AND x.oid = ANY (c.oid || ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = c.oid))),
		'Inserted', pg_stat_get_tuples_inserted(c.oid), 'Deleted', pg_stat_get_tuples_deleted(c.oid)
		) ORDER BY c.oid <> $1::regclass, c.oid)
	FROM pg_class c, LATERAL (
		SELECT array_agg(tgname) AS names, count(*) FILTER (WHERE works AND tgname IN ('relay_delete', 'relay_truncate')) AS working,
			bool_or(works AND tgname = '` + deleteRowTrigger + `') AS rows_watched,
			min(age(pg_trigger.xmin)) FILTER (WHERE works AND tgname = '` + lateInsertTrigger + `') AS inserts_age
		FROM pg_trigger, LATERAL (SELECT tgenabled = 'A' AND tgargs =
			convert_to($2::text, getdatabaseencoding()) || '\x00'::bytea ||
			convert_to($3::text, getdatabaseencoding()) || '\x00'::bytea AS works) state
		WHERE tgrelid = c.oid AND tgname IN (` + triggerNamesSQL + `)) triggers, LATERAL (
		SELECT max(substring(bound FROM 'FROM \(''?(-?[0-9]+)''?\) TO')::bigint) FILTER (WHERE attname = $2::text) AS first,
			min(substring(bound FROM 'TO \(''?(-?[0-9]+)''?\)$')::bigint) FILTER (WHERE attname = $2::text) AS below,
			bool_or(substring(bound FROM 'TO \(''([^'']+)''\)$')::timestamptz < now() - interval '1 minute')
				FILTER (WHERE atttypid IN ('timestamptz'::regtype, 'timestamp'::regtype, 'date'::regtype)) AS ended
		FROM pg_partition_ancestors(c.oid) JOIN pg_class level ON level.oid = relid JOIN pg_inherits ON inhrelid = relid
			JOIN pg_partitioned_table ON partrelid = inhparent AND partstrat = 'r' AND partnatts = 1
			JOIN pg_attribute ON attrelid = inhparent AND attnum = partattrs[0], pg_get_expr(level.relpartbound, 0) bound) bounds
	WHERE c.oid = ANY (ARRAY(` + treeSQL + `))`

// Describe returns the storage of a Pageable table.
func Describe(ctx context.Context, t catalog.Table) (Storage, error) {
	s := Storage{table: t}
	sql := fmt.Sprintf("SELECT (%s), %s, %s AND %s, %s",
		relationsSQL, signatureSQL(t), catalog.ReadableSQL("removals"), catalog.ReadableSQL("removals_fallback"), mvcc.NextXIDSQL)
	err := t.Session.QueryRowWith(ctx, pgquery.ForCatalogs, sql, t.Name, t.Seq().Name, t.TxID().Name).
		Scan(&s.relations, &s.signature, &s.Recorded, &s.nextXID)
	for i := range s.relations {
		on := &s.relations[i]
		on.Watched = on.Watched && s.Recorded
		on.RowsWatched = on.RowsWatched && s.Recorded
		if s.Recorded && on.InsertsAge != nil && *on.InsertsAge > 0 {
			on.InsertsSince = s.nextXID - uint64(*on.InsertsAge)
		}
	}
	return s, err
}

// Deleted is how many deleted rows the statistics of the table and its partitions count.
func (s Storage) Deleted() (rows int64) {
	for _, on := range s.relations {
		rows += on.Deleted
	}
	return rows
}

// Partitions is what a position keeps of the storage. Each keeps the Last that it had earlier.
func (s Storage) Partitions(earlier []Partition) []Partition {
	partitions := make([]Partition, len(s.relations))
	for i, now := range s.relations {
		partitions[i] = now.Partition
		if was, known := findPartition(earlier, now.OID); known {
			partitions[i].Last = was.Last
		}
	}
	return partitions
}

func findPartition(partitions []Partition, oid uint32) (Partition, bool) {
	if at := slices.IndexFunc(partitions, func(p Partition) bool { return p.OID == oid }); at >= 0 {
		return partitions[at], true
	}
	return Partition{}, false
}

// PartitionsAt stands in for the partitions of a position that names none.
// A file that is newer than the position's snapshot counts as changed.
func (s Storage) PartitionsAt(snapshot mvcc.Snapshot) []Partition {
	partitions := s.Partitions(nil)
	for i, now := range s.relations {
		if now.FileAge != nil && *now.FileAge > 0 && !snapshot.Sees(s.nextXID-uint64(*now.FileAge)) {
			partitions[i].File = now.OID
			partitions[i].Watched = false
		}
	}
	return partitions
}

// PartitionsToRead is Partitions for a position that has yet to read the table's present rows, which go up to high.
func (s Storage) PartitionsToRead(ctx context.Context, high int64) ([]Partition, error) {
	partitions := s.Partitions(nil)
	return partitions, s.table.Session.Transact(ctx, func(batch *pgx.Batch) {
		for i, on := range s.relations {
			sql := fmt.Sprintf("SELECT CASE WHEN pg_relation_size(%d) > 0 THEN %d::bigint END", on.OID, high)
			if on.Readable {
				sql = fmt.Sprintf("SELECT max(%s)::bigint FROM ONLY %s", s.table.Column(outboxrow.Seq).SQL, on.Name)
			}
			batch.Queue(sql).QueryRow(pgquery.Into(&partitions[i].Last))
		}
	})
}

// Watch is what the guard of a reader's last query found.
type Watch struct {
	// Changed is set if the Storage is no longer the same, so that the query's rows may be incomplete.
	Changed bool
	// Removals is set if relay.removals has records that the snapshot given to Since does not see.
	Removals bool
	Sequence serial.Watch

	guard pgquery.Guard
}

// Watch makes each of the querier's reads also look at the storage, the sequence and relay.removals.
// A rewritten table is then reported in Changed, and is no longer a pgquery.ErrChanged.
func (s Storage) Watch(querier *pgquery.Querier) *Watch {
	w := &Watch{}
	removals := "$2::pg_snapshot IS NULL"
	if s.Recorded {
		removals = "EXISTS (SELECT FROM " + recordsSQL(pgquery.Literal(s.table.Origin)) +
			" WHERE removed_by >= pg_snapshot_xmin($2::pg_snapshot) AND NOT pg_visible_in_snapshot(removed_by, $2::pg_snapshot))"
	}
	w.guard = pgquery.Guard{
		SQL: fmt.Sprintf("SELECT concat_ws('/', %s, $1::regclass::oid), pg_backend_pid(), %s, %s, %s",
			pgdb.Boot, serial.WatchSQL(s.table.Seq()), signatureSQL(s.table), removals),
		Arguments: []string{querier.Table, mvcc.Everything},
		Visit: func(values [][]byte) {
			w.Sequence.Read(values)
			w.Changed = w.Changed || string(values[2]) != s.signature
			w.Removals = string(values[3]) == "t"
		},
	}
	querier.Guard = &w.guard
	return w
}

// Since sets the snapshot whose records of removals have been checked.
func (w *Watch) Since(snapshot string) { w.guard.Arguments[1] = snapshot }
