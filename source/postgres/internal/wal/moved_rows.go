package wal

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
	"github.com/relay/relay/source/postgres/internal/slot"
)

// An UPDATE that moves a row to another partition is in the WAL as a delete and an insert. Only the delete tells that
// insert from a new event, so a route of such an outbox has a second publication, for deletes. The route's own
// publication cannot take them: a change of its options is a gap, and it must list partitions that have no replica identity.

// partitionColumnsSQL selects the names of the columns by which a table or its partitions are partitioned, also within an expression.
func partitionColumnsSQL(table string) string {
	return `SELECT DISTINCT attname::text FROM pg_partition_tree(` + table + `) JOIN pg_depend ON classid = 'pg_class'::regclass AND objid = relid
      AND refobjid = relid AND deptype = 'i' JOIN pg_attribute ON attrelid = relid AND attnum = objsubid AND objsubid > 0`
}

// movesRowsSQL is the condition that the outbox is partitioned by a column that an application may update.
func (s *Source) movesRowsSQL() string {
	var fixed []string
	for _, part := range []outbox.Part{outbox.Seq, outbox.ID, outbox.TxID, outbox.CreatedAt} {
		for _, name := range []string{s.Mapping.Columns[part], s.Mapping.Preset.Columns[part], part.String()} {
			if name != "" {
				fixed = append(fixed, outbox.Literal(strings.ToLower(name)))
			}
		}
	}
	return fmt.Sprintf("EXISTS (SELECT FROM (%s) partitioned\n    WHERE lower(attname) NOT IN (%s))",
		partitionColumnsSQL(outbox.Literal(s.Tables[0].Name.SQL())), strings.Join(fixed, ", "))
}

// hasIdentitySQL is the condition that the table c can have its deletes published. Postgres would otherwise refuse them.
const hasIdentitySQL = `CASE WHEN c.relkind <> 'r' THEN false
    WHEN c.relreplident = 'f' THEN NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v' AND NOT attisdropped)
    ELSE pg_get_replica_identity_index(c.oid) IS NOT NULL END`

// deletesPublicationSQL is a part of publicationSQL. It lists the outbox itself only if each later partition will inherit a primary key.
// Postgres 18 streams a table with generated columns only if both publications have the same publish_generated_columns.
func (s *Source) deletesPublicationSQL(route string) string {
	if s.Capture != Outbox {
		return ""
	}
	return fmt.Sprintf(`DECLARE listed text; BEGIN
IF %[3]s THEN
  -- The deletes show which inserts only move a row to another partition.
  SELECT CASE WHEN bool_and(%[4]s) IS NOT FALSE AND EXISTS (SELECT FROM pg_index WHERE indrelid = %[2]s::regclass AND indisprimary AND indimmediate)
    THEN %[2]s ELSE string_agg(relid::text, ', ') FILTER (WHERE %[4]s) END
  INTO listed FROM pg_partition_tree(%[2]s) JOIN pg_class c ON c.oid = relid WHERE isleaf;
END IF;
IF NOT EXISTS (SELECT FROM pg_publication WHERE pubname = '%[1]s') THEN
  IF listed IS NOT NULL THEN
    EXECUTE 'CREATE PUBLICATION %[1]s FOR TABLE ' || listed || ' WITH (publish = ''delete'', publish_via_partition_root = true)';
  END IF;
ELSIF listed IS NULL THEN
  DROP PUBLICATION %[1]s;
ELSE
  EXECUTE 'ALTER PUBLICATION %[1]s SET TABLE ' || listed;
END IF;
IF (SELECT to_jsonb(p)->>'pubgencols' <> 's' FROM pg_publication p WHERE pubname = '%[1]s') THEN -- Postgres 18 and later
  EXECUTE 'ALTER PUBLICATION %[1]s SET (publish_generated_columns = stored)';
END IF;
END;
`, slot.DeletesPublication(s.Name(route)), outbox.Literal(s.Tables[0].Name.SQL()), s.movesRowsSQL(), hasIdentitySQL)
}

// movesAdvice warns of an outbox in which relay cannot tell a moved row from a new one.
func (s *Source) movesAdvice(ctx context.Context, db *pgdb.DB) (advice []string, err error) {
	if s.Capture != Outbox {
		return nil, nil
	}
	var unidentified bool
	name := s.Tables[0].Name.SQL()
	err = db.Do(ctx, s.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, fmt.Sprintf("SELECT %s AND EXISTS (SELECT FROM pg_partition_tree(%s) JOIN pg_class c ON c.oid = relid WHERE isleaf AND NOT %s)",
			s.movesRowsSQL(), outbox.Literal(name), hasIdentitySQL)).Scan(&unidentified)
	})
	if unidentified {
		advice = append(advice, fmt.Sprintf("table %s has a partition with no replica identity, or with REPLICA IDENTITY FULL and a virtual column, "+
			"so an event is sent again if an UPDATE moves its row out of that partition; if the application updates a column of the partition key, "+
			"give the table a primary key that includes the event's id, give the partition REPLICA IDENTITY DEFAULT, and run `relay init` again", name))
	}
	return advice, err
}

// publications returns the list for START_REPLICATION.
func (r *reader) publications(ctx context.Context) (string, error) {
	own := slot.Bare(r.at.Slot)
	if r.readsDeletes = false; r.source.Capture != Outbox || r.deletesFrom != 0 {
		return own, nil
	}
	err := r.db.Do(ctx, r.source.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, "SELECT EXISTS (SELECT FROM pg_publication WHERE pubname = $1)", slot.DeletesPublication(own)).Scan(&r.readsDeletes)
	})
	if r.readsDeletes {
		own += "," + slot.DeletesPublication(own)
	}
	return own, err
}

// readAroundDeletes is read for a slot that may have changes older than its publication of deletes. The server
// cannot apply that publication to them, so the reader goes without that publication until it has passed them.
func (r *reader) readAroundDeletes(ctx context.Context) ([]*relay.Event, error) {
	if r.deletesFrom != 0 && r.at.LSN >= r.deletesFrom && !r.inside && r.unread == nil && r.at.Stretch == nil {
		r.deletesFrom = 0
		if err := r.dropStream(ctx); err != nil {
			return nil, err
		}
	}
	before := r.at.progress
	events, err := r.read(ctx)
	if code := pgdb.Code(err); !r.readsDeletes || code != "42704" && code != "55000" || !strings.Contains(err.Error(), slot.DeletesPublication(r.at.Slot)) {
		return events, err
	}
	found, err := r.source.describeServer(ctx, r.db)
	if err != nil {
		return nil, err
	}
	r.at.progress, r.deletesFrom = before, found.flushed
	return nil, r.dropStream(ctx)
}

// dropStream makes the next read start replicating from the position.
func (r *reader) dropStream(ctx context.Context) error {
	if r.link != nil {
		r.attach(nil)
		r.link.Close()
	}
	if r.link, r.unread, r.inside = nil, nil, false; r.at.Stretch != nil {
		return nil
	}
	return r.db.Do(ctx, 2*r.source.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		_, err := slot.AwaitFree(ctx, conn, r.at.Slot, r.source.Timeout)
		return err
	})
}

// deletedRow is the stream's latest delete from the outbox.
type deletedRow struct {
	// commit and index are the place of the change that follows it.
	commit lsn
	index  uint32
	table  uint32
	// values has nil for a column outside the replica identity.
	values [][]byte
}

func (d *deletedRow) set(message *pgoutput.Message, next place) {
	d.commit, d.index, d.table, d.values = next.commit, next.index, message.Table, d.values[:0]
	for _, value := range message.Old {
		d.values = append(d.values, bytes.Clone(value.Text))
	}
}

// moveColumns has the places of the columns that show a move.
type moveColumns struct {
	// partitioning are those of the partition keys, and identifying those whose values no two events share.
	partitioning, identifying []int
}

// findMoveColumns takes the numbers of a relation's columns.
func (r *reader) findMoveColumns(ctx context.Context, today outbox.Table, numbers []int16) (found moveColumns, err error) {
	if !r.readsDeletes {
		return found, nil
	}
	var partitioning []string
	err = r.db.Do(ctx, r.source.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, "SELECT ARRAY("+partitionColumnsSQL("$1")+")", today.Name).Scan(&partitioning)
	})
	for _, column := range today.Columns {
		place := slices.Index(numbers, column.Number)
		if place >= 0 && slices.Contains(partitioning, column.Name) {
			found.partitioning = append(found.partitioning, place)
		}
		if place >= 0 && (column.Sequence != nil || column.Name == today.Column(outbox.ID).Name || column.Name == today.Column(outbox.Seq).Name) {
			found.identifying = append(found.identifying, place)
		}
	}
	return found, err
}

// isMove reports whether an insert directly follows the delete of the same event, and has another value in a partition key.
func (m moveColumns) isMove(deleted *deletedRow, insert *pgoutput.Message, at place) bool {
	if deleted.commit != at.commit || deleted.index != at.index || deleted.table != insert.Table || len(deleted.values) != len(insert.New) {
		return false
	}
	differs := func(place int) bool { return !bytes.Equal(deleted.values[place], insert.New[place].Text) }
	known := func(place int) bool { return deleted.values[place] != nil }
	return slices.ContainsFunc(m.identifying, known) && slices.ContainsFunc(m.partitioning, differs) &&
		!slices.ContainsFunc(m.identifying, func(place int) bool { return known(place) && differs(place) })
}
