package outbox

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

// isSavedSQL is the condition that a row of readersSQL is a saved checkpoint, whose position never moves.
const isSavedSQL = `route LIKE '%@%' AND position->>'kind' = 'postgres-poll' AND expires_at < now() AND coalesce(length(settled), 0) <= 1`

// showsGapSQL is the condition that record r of relay.removals lists a removed row that was written after a reader's position.
const showsGapSQL = `r.operation <> 'INSERT' AND pg_snapshot_xmax(coalesce(position->>'new', position->>'old')::pg_snapshot) <= ANY (r.txids)
          AND pg_visible_in_snapshot(r.removed_by, (position->>'accepted')::pg_snapshot) IS NOT TRUE`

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
      LOCK relay.horizons, relay.routes IN ACCESS SHARE MODE NOWAIT;
      LOCK relay.removals IN ROW EXCLUSIVE MODE NOWAIT;
    END IF;
    -- An application whose routes read the WAL may delete each row that it inserts, so this test comes first.
    IF NOT EXISTS (` + readersSQL + `
    ) THEN RETURN NULL; END IF;
    -- Only relay's retention deletes rows and updates relay.horizons in one transaction.
    IF EXISTS (SELECT FROM relay.horizons WHERE xmin = pg_current_xact_id_if_assigned()::xid) THEN RETURN NULL; END IF;
    tables := ` + ancestorsSQL + `;
    FOR reader IN
      SELECT DISTINCT ON (origin) origin, oldest, first_value(newest) OVER (PARTITION BY origin ORDER BY newest DESC NULLS FIRST) AS newest FROM (` + readersSQL + `
      ) readers, LATERAL (SELECT CASE WHEN position->>'floor' IS NULL THEN pg_snapshot_xmax((position->>'planned')::pg_snapshot) END AS newest) replay
      WHERE split_part(origin, '/', 3) = ANY (tables::text[]) AND CASE WHEN ` + isSavedSQL + ` THEN NOT EXISTS (
        SELECT FROM relay.removals r WHERE r.origin = readers.origin AND ` + showsGapSQL + `) ELSE true END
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
