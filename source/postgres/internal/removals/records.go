package removals

import (
	"context"

	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/statesql"
)

// SchemaSQL creates the tables and the functions by which a route notices removed rows. It follows pgdb.SchemaSQL, and is safe to repeat.
// It is not a numbered migration, because a release that does not know it can run beside it.
var SchemaSQL = `DO $relay$ DECLARE found record; BEGIN
IF to_regclass('relay.removals_fallback') IS NOT NULL OR NOT has_schema_privilege('relay', 'CREATE') THEN RETURN; END IF;

-- Rows that were deleted or truncated before a stored checkpoint had passed them.
CREATE TABLE IF NOT EXISTS relay.removals (
  id         uuid PRIMARY KEY DEFAULT gen_random_uuid(),
  origin     text        NOT NULL,
  relation   oid         NOT NULL,
  operation  text        NOT NULL,
  removed_by xid8        NOT NULL DEFAULT pg_current_xact_id(),
  removed_at timestamptz NOT NULL DEFAULT clock_timestamp(),
  -- These are NULL if the rows could not be listed.
  seqs       bigint[],
  txids      xid8[]
);
CREATE INDEX IF NOT EXISTS removals_origin_removed_by_idx ON relay.removals (origin, removed_by);

-- A trigger writes here when another session has locked one of relay's tables. The column origin holds only a table's OID.
CREATE TABLE relay.removals_fallback (LIKE relay.removals INCLUDING ALL);

-- The arguments of both functions are the names of the outbox's seq and txid columns.
CREATE OR REPLACE FUNCTION relay.record_removal() ` + functionStartSQL + recordSQL + `;
CREATE OR REPLACE FUNCTION relay.record_row() ` + functionStartSQL + rowFilterSQL + recordSQL + `;
-- Whoever creates a partition must be allowed to use record_row, or CREATE TABLE fails.
GRANT EXECUTE ON FUNCTION relay.record_row() TO PUBLIC;
-- record_removal reads the trigger's table as its own owner, so no role may put it on a table of its choice.
REVOKE EXECUTE ON FUNCTION relay.record_removal() FROM PUBLIC;

-- Gives the state of a column's own sequence to a user who may read that column. Polling then needs no grant on the sequence.
CREATE OR REPLACE FUNCTION relay.sequence_of(outbox regclass, column_name text) RETURNS TABLE (last_value bigint, is_called boolean)
LANGUAGE plpgsql SECURITY DEFINER ROWS 1 SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
  sequence_name text;
BEGIN
  IF NOT has_column_privilege(session_user, outbox, column_name, 'SELECT') THEN RETURN; END IF;
  sequence_name := pg_get_serial_sequence(outbox::text, column_name);
  IF has_sequence_privilege(sequence_name, 'SELECT') THEN
    RETURN QUERY EXECUTE 'SELECT last_value, is_called FROM ' || sequence_name;
  END IF;
EXCEPTION WHEN insufficient_privilege THEN
  RETURN; -- The function's owner may not use the table's schema.
END $function$;

` + pgdb.RevokeOpenGrantsSQL("VALUES ('relay.removals'::regclass::oid), ('relay.removals_fallback'::regclass::oid)") + `

-- Whoever may use the checkpoints may use these tables too.
FOR found IN SELECT grantee, privilege_type FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner))) WHERE oid = '` + statesql.Routes + `'::regclass LOOP
  EXECUTE format('GRANT %s ON relay.removals, relay.removals_fallback TO %s', found.privilege_type, CASE found.grantee WHEN 0 THEN 'PUBLIC' ELSE found.grantee::regrole::text END);
END LOOP;

-- An earlier release left no comment on the outboxes that it created, so they are known by their columns.
FOR found IN
  SELECT oid FROM pg_class c WHERE format('%s.%I', relnamespace::regnamespace, relname) IN (SELECT outbox FROM relay.holds)
    AND relkind = 'r' AND pg_has_role(relowner, 'USAGE') AND obj_description(oid, 'pg_class') IS NULL
    AND starts_with((SELECT string_agg(concat(attname, ':', atttypid::regtype, nullif(attidentity, '')), ' ' ORDER BY attnum) FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0),
      'seq:biginta id:uuid aggregate_type:text aggregate_id:text event_type:text payload:jsonb headers:jsonb created_at:timestamp with time zone txid:xid8')
LOOP
  EXECUTE format('COMMENT ON TABLE %s IS %L', found.oid::regclass, '` + MadeByInit + `');
END LOOP;
END $relay$;
`

// functionStartSQL follows the name of each of the two trigger functions.
const functionStartSQL = `RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET lock_timeout = '100ms' SET row_security = off SET jit = off AS $function$
DECLARE
  reader record;
  listed boolean;
  tables oid[];
  removed_rows text := CASE WHEN TG_LEVEL = 'ROW' THEN '(SELECT ($5).*) removed' WHEN TG_OP = 'DELETE' THEN 'removed' ELSE TG_RELID::regclass::text END;
  changed_row record;
  append constant text := 'INSERT INTO relay.%4$I (origin, relation, operation, seqs, txids) '
    'SELECT $1, $2, $3, array_agg(%1$I), array_agg(%2$I) FROM %3$s WHERE %2$I >= $4 AND (%2$I < $6) IS NOT FALSE GROUP BY %1$I::bigint >> 12';
BEGIN`

// rowFilterSQL begins record_row. Any role may use that function, so it ignores a table that is not part of an outbox with triggers.
const rowFilterSQL = `
  IF TG_LEVEL <> 'ROW' OR TG_OP = 'DELETE' AND EXISTS (SELECT FROM pg_trigger WHERE tgrelid = TG_RELID AND tgname = 'relay_delete' AND tgenabled = 'A') THEN
    RETURN NULL;
  END IF;
  IF NOT EXISTS (SELECT FROM pg_partition_ancestors(TG_RELID) JOIN pg_trigger ON tgrelid = relid WHERE tgfoid = to_regprocedure('relay.record_removal()')) THEN
    RETURN NULL;
  END IF;`

// ancestorsSQL is an array of the OIDs of the trigger's table and of the tables that it is a partition of.
const ancestorsSQL = `ARRAY(WITH RECURSIVE tree (oid) AS (SELECT TG_RELID UNION SELECT inhparent FROM pg_inherits JOIN tree ON inhrelid = oid) SELECT oid FROM tree)`

// recordSQL is the body of both trigger functions. It records nothing more for a saved checkpoint that already has a gap,
// and no row that is newer than the end of a replay. So the records stay bounded when no polling route runs to delete them.
const recordSQL = `
  IF TG_OP = 'INSERT' THEN changed_row := NEW; ELSIF TG_LEVEL = 'ROW' THEN changed_row := OLD; ELSE changed_row := ROW(); END IF;
  -- TRUNCATE also removes the rows that an older snapshot does not see.
  listed := TG_OP <> 'TRUNCATE' OR current_setting('transaction_isolation') = 'read committed';
  BEGIN
    -- A row-level trigger does not wait for a lock, since it would wait once for each row.
    IF TG_LEVEL = 'ROW' THEN
      LOCK relay.horizons, ` + statesql.Routes + ` IN ACCESS SHARE MODE NOWAIT;
      LOCK relay.removals IN ROW EXCLUSIVE MODE NOWAIT;
    END IF;
    -- An application whose routes read the WAL may delete each row that it inserts, so this test comes first.
    IF NOT EXISTS (` + statesql.Readers + `
    ) THEN RETURN NULL; END IF;
    -- Only relay's retention deletes rows and updates relay.horizons in one transaction.
    IF EXISTS (SELECT FROM relay.horizons WHERE xmin = pg_current_xact_id_if_assigned()::xid) THEN RETURN NULL; END IF;
    tables := ` + ancestorsSQL + `;
    FOR reader IN
      SELECT DISTINCT ON (origin) origin, oldest, first_value(newest) OVER (PARTITION BY origin ORDER BY newest DESC NULLS FIRST) AS newest FROM (` + statesql.Readers + `
      ) readers, LATERAL (SELECT CASE WHEN position->>'floor' IS NULL THEN pg_snapshot_xmax((position->>'planned')::pg_snapshot) END AS newest) replay
      WHERE split_part(origin, '/', 3) = ANY (tables::text[]) AND CASE WHEN ` + statesql.IsSaved + ` THEN NOT EXISTS (
        SELECT FROM relay.removals r WHERE r.origin = readers.origin AND ` + statesql.ShowsGap + `) ELSE true END
      ORDER BY origin, oldest
    LOOP
      BEGIN
        EXECUTE format(append, TG_ARGV[0], TG_ARGV[1], removed_rows, 'removals') USING reader.origin, TG_RELID, TG_OP, reader.oldest, changed_row, reader.newest;
      EXCEPTION WHEN OTHERS THEN
        IF TG_OP <> 'TRUNCATE' THEN RAISE; END IF;
        listed := false;
      END;
      IF NOT listed THEN
        INSERT INTO relay.removals (origin, relation, operation) VALUES (reader.origin, TG_RELID, TG_OP);
      END IF;
    END LOOP;
  EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
    -- The checkpoints may be locked too, so this records every row, for every table that could be the outbox.
    IF TG_LEVEL = 'ROW' THEN LOCK relay.removals_fallback IN ROW EXCLUSIVE MODE NOWAIT; END IF;
    FOR reader IN SELECT unnest(` + ancestorsSQL + `)::text AS origin LOOP
      BEGIN
        EXECUTE format(append, TG_ARGV[0], TG_ARGV[1], removed_rows, 'removals_fallback') USING reader.origin, TG_RELID, TG_OP, '0'::xid8, changed_row, NULL::xid8;
      EXCEPTION WHEN OTHERS THEN
        IF TG_OP <> 'TRUNCATE' THEN RAISE; END IF;
        listed := false;
      END;
      IF NOT listed THEN
        INSERT INTO relay.removals_fallback (origin, relation, operation) VALUES (reader.origin, TG_RELID, TG_OP);
      END IF;
    END LOOP;
  END;
  RETURN NULL;
EXCEPTION WHEN OTHERS THEN
  RAISE WARNING 'relay could not record this % on %: %', TG_OP, TG_RELID::regclass, SQLERRM;
  RETURN NULL;
END $function$`

// recordsSQL stands for the triggers' records of one outbox in a FROM clause, given an SQL expression for its Origin.
func recordsSQL(origin string) string {
	return "(SELECT * FROM relay.removals WHERE origin = " + origin +
		" UNION ALL SELECT * FROM relay.removals_fallback WHERE origin = split_part(" + origin + ", '/', 3)) records"
}

// dropRecordsSQL keeps the records that a stored position has not checked. A saved checkpoint never moves,
// so it needs none after the first that shows its gap. Records from another history of the table go too.
const dropRecordsSQL = `
	WITH readers AS MATERIALIZED (
		SELECT coalesce(position->>'planned', position->>'old', position->>'new')::pg_snapshot AS since,
			CASE WHEN ` + statesql.IsSaved + ` THEN (
				SELECT min(removed_at) FROM relay.removals r WHERE origin = $1 AND ` + statesql.ShowsGap + `
			) END AS lost_at
		FROM (` + statesql.Readers + `) stored WHERE origin = $1
	), dropped AS (
		DELETE FROM relay.removals WHERE id IN (
			SELECT id FROM relay.removals r WHERE CASE
				WHEN origin <> $1 THEN origin NOT IN (SELECT origin FROM (` + statesql.Readers + `) stored WHERE origin IS NOT NULL)
				ELSE NOT pg_visible_in_snapshot(removed_by, (SELECT pg_current_snapshot()))
					OR NOT EXISTS (SELECT FROM readers WHERE NOT pg_visible_in_snapshot(removed_by, since)
						AND (removed_at > lost_at) IS NOT TRUE) END
			LIMIT 10000 FOR UPDATE SKIP LOCKED) RETURNING origin
	), dropped_fallback AS (
		DELETE FROM relay.removals_fallback WHERE id IN (
			SELECT id FROM relay.removals_fallback r WHERE CASE
				WHEN origin <> split_part($1, '/', 3)
				THEN origin NOT IN (SELECT split_part(origin, '/', 3) FROM (` + statesql.Readers + `) stored WHERE origin IS NOT NULL)
				ELSE NOT pg_visible_in_snapshot(removed_by, (SELECT pg_current_snapshot()))
					OR NOT EXISTS (SELECT FROM readers WHERE NOT pg_visible_in_snapshot(removed_by, since)
						AND (removed_at > lost_at) IS NOT TRUE) END
			LIMIT 10000 FOR UPDATE SKIP LOCKED) RETURNING origin
	)
	SELECT (SELECT count(*) FROM relay.removals WHERE origin = $1) > (SELECT count(*) FROM dropped WHERE origin = $1)
		OR (SELECT count(*) FROM relay.removals_fallback WHERE origin = split_part($1, '/', 3)) >
			(SELECT count(*) FROM dropped_fallback WHERE origin = split_part($1, '/', 3))`

// DropRecords deletes the records that no position needs, and reports whether the table has any left.
func (s Storage) DropRecords(ctx context.Context) (left bool, err error) {
	if s.Recorded {
		err = s.table.Session.QueryRowWith(ctx, pgquery.ForCatalogs, dropRecordsSQL, s.table.Origin).Scan(&left)
	}
	return left, err
}
