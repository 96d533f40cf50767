package outbox

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/pgdb"
)

// madeByInit is the comment on a table to which `relay init` may add its triggers.
const madeByInit = "An outbox that relay init created."

// readersSQL lists the stored positions that would miss a removed row: those of polling routes, of their saved checkpoints,
// and of replays. No row with a txid below oldest is unread. A route that has stored a gap needs no more evidence.
// A row whose name has "@." is a record of the route's past, whose position never moves.
const readersSQL = `
      SELECT route, settled, expires_at, position, position->>'origin' AS origin, coalesce(pg_snapshot_xmin((position->>'old')::pg_snapshot), '0') AS oldest
      FROM relay.routes WHERE position->>'kind' IN ('postgres-poll', 'postgres-rows') AND gap = '' AND strpos(route, '@.') = 0`

// RemovalsSQL creates the table and the functions by which a route notices removed rows. It follows pgdb.SchemaSQL, and is safe to repeat.
// It is not a numbered migration, because a release that does not know it can run beside it.
const RemovalsSQL = `DO $relay$ DECLARE found record; BEGIN
IF to_regclass('relay.removals') IS NOT NULL OR NOT has_schema_privilege('relay', 'CREATE') THEN RETURN; END IF;

-- Rows that were deleted or truncated before a stored checkpoint had passed them.
CREATE TABLE relay.removals (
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
CREATE INDEX ON relay.removals (origin, removed_by);

-- The arguments are the names of the outbox's seq and txid columns.
CREATE OR REPLACE FUNCTION relay.record_removal() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET lock_timeout = '100ms' SET row_security = off SET jit = off AS $function$
DECLARE
  reader record;
  listed boolean;
BEGIN
  -- Only relay's retention deletes rows and updates relay.horizons in one transaction.
  IF EXISTS (SELECT FROM relay.horizons WHERE xmin = pg_current_xact_id_if_assigned()::xid) THEN RETURN NULL; END IF;
  FOR reader IN
    WITH RECURSIVE tables (oid) AS (SELECT TG_RELID UNION SELECT inhparent FROM pg_inherits JOIN tables ON inhrelid = oid)
    SELECT DISTINCT ON (origin) origin, oldest FROM (` + readersSQL + `
    ) readers WHERE split_part(origin, '/', 3) IN (SELECT oid::text FROM tables) ORDER BY origin, oldest
  LOOP
    -- TRUNCATE also removes the rows that an older snapshot does not see.
    listed := TG_OP = 'DELETE' OR current_setting('transaction_isolation') = 'read committed';
    BEGIN
      EXECUTE format('INSERT INTO relay.removals (origin, relation, operation, seqs, txids) '
        'SELECT $1, $2, $3, array_agg(%1$I), array_agg(%2$I) FROM %3$s WHERE %2$I >= $4 GROUP BY %1$I::bigint >> 12',
        TG_ARGV[0], TG_ARGV[1], CASE TG_OP WHEN 'DELETE' THEN 'removed' ELSE TG_RELID::regclass::text END)
        USING reader.origin, TG_RELID, TG_OP, reader.oldest;
    EXCEPTION WHEN OTHERS THEN
      IF TG_OP = 'DELETE' THEN RAISE; END IF;
      listed := false;
    END;
    IF NOT listed THEN
      INSERT INTO relay.removals (origin, relation, operation) VALUES (reader.origin, TG_RELID, TG_OP);
    END IF;
  END LOOP;
  RETURN NULL;
EXCEPTION WHEN OTHERS THEN
  RAISE WARNING 'relay could not record this % on %: %', TG_OP, TG_RELID::regclass, SQLERRM;
  RETURN NULL;
END $function$;
-- The function reads the trigger's table as its own owner, so no role may put it on a table of its choice.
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

-- Whoever may use the checkpoints may use this table too.
FOR found IN SELECT grantee, privilege_type FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner))) WHERE oid = 'relay.routes'::regclass LOOP
  EXECUTE format('GRANT %s ON relay.removals TO %s', found.privilege_type, CASE found.grantee WHEN 0 THEN 'PUBLIC' ELSE found.grantee::regrole::text END);
END LOOP;

-- An earlier release left no comment on the outboxes that it created, so they are known by their columns.
FOR found IN
  SELECT oid FROM pg_class c WHERE format('%s.%I', relnamespace::regnamespace, relname) IN (SELECT outbox FROM relay.holds)
    AND relkind = 'r' AND pg_has_role(relowner, 'USAGE') AND obj_description(oid, 'pg_class') IS NULL
    AND starts_with((SELECT string_agg(concat(attname, ':', atttypid::regtype, nullif(attidentity, '')), ' ' ORDER BY attnum) FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0),
      'seq:biginta id:uuid aggregate_type:text aggregate_id:text event_type:text payload:jsonb headers:jsonb created_at:timestamp with time zone txid:xid8')
LOOP
  EXECUTE format('COMMENT ON TABLE %s IS %L', found.oid::regclass, '` + madeByInit + `');
END LOOP;
END $relay$;
`

// createTriggers gives a table or a partition the two triggers. ENABLE ALWAYS makes
// them fire under session_replication_role = replica too, which clean-up jobs set.
func createTriggers(relation, seq, txid string) []string {
	call := fmt.Sprintf("FOR EACH STATEMENT EXECUTE FUNCTION relay.record_removal(%s, %s);", Literal(seq), Literal(txid))
	return []string{
		fmt.Sprintf("CREATE TRIGGER relay_delete AFTER DELETE ON %s REFERENCING OLD TABLE AS removed %s", relation, call),
		fmt.Sprintf("CREATE TRIGGER relay_truncate BEFORE TRUNCATE ON %s %s", relation, call),
		fmt.Sprintf("ALTER TABLE %s ENABLE ALWAYS TRIGGER relay_delete, ENABLE ALWAYS TRIGGER relay_truncate;", relation),
	}
}

// TriggersOfNewTable follows the CREATE TABLE of an outbox, in the same block. A user who could not run RemovalsSQL still gets the table.
func TriggersOfNewTable(name Name) []string {
	return slices.Concat([]string{"IF to_regclass('relay.removals') IS NOT NULL THEN"}, createTriggers(name.SQL(), "seq", "txid"), []string{"END IF;"})
}

// triggerStatements replace any triggers that are disabled or that name other columns.
func (t Table) triggerStatements(on relation) (statements []string) {
	for _, trigger := range on.Triggers {
		statements = append(statements, fmt.Sprintf("DROP TRIGGER %s ON %s;", trigger, on.Name))
	}
	return append(statements, createTriggers(on.Name, t.Column(Seq).Name, t.Column(TxID).Name)...)
}

// AddTriggers adds the triggers that a table of init's making lacks, and those that the partitions of a table with
// triggers lack. It waits only briefly for each lock, since the application's writes queue behind it. It returns
// the tables that got triggers. One that it cannot lock or does not own is left for TriggerAdvice to name.
func (s Storage) AddTriggers(ctx context.Context, db *pgdb.DB, timeout time.Duration, toOutbox bool) (added []string, locked bool, err error) {
	root := s.relations[0]
	if s.Recorded && toOutbox {
		if err := s.letOwnerAddTriggers(ctx, db, timeout); err != nil {
			return nil, false, err
		}
	}
	if !s.Recorded || !root.Watched && (!toOutbox || root.Comment != madeByInit) {
		return nil, false, nil
	}
	for _, on := range s.relations {
		if on.Watched || !on.Owned {
			continue
		}
		err := db.Transact(ctx, timeout, func(batch *pgx.Batch) {
			batch.Queue("SET LOCAL lock_timeout = '50ms'")
			for _, statement := range s.table.triggerStatements(on) {
				batch.Queue(statement)
			}
		})
		const lockNotAvailable = "55P03"
		switch code := pgdb.Code(err); {
		case err == nil:
			added = append(added, on.Name)
		case code == "":
			return added, locked, err
		default:
			locked = locked || code == lockNotAvailable
		}
	}
	return added, locked, nil
}

// letOwnerAddTriggers allows the outbox's owner to use the triggers' function. It does nothing for a user who does not own that function.
func (s Storage) letOwnerAddTriggers(ctx context.Context, db *pgdb.DB, timeout time.Duration) error {
	return db.Do(ctx, timeout, func(ctx context.Context, conn *pgx.Conn) error {
		var grant string
		err := conn.QueryRow(ctx, `
			SELECT coalesce(min(format('GRANT EXECUTE ON FUNCTION relay.record_removal() TO %s', relowner::regrole)), '')
			FROM pg_class, pg_proc WHERE pg_class.oid = $1::regclass AND pg_proc.oid = to_regprocedure('relay.record_removal()')
				AND pg_has_role(proowner, 'USAGE') AND NOT has_function_privilege(relowner, pg_proc.oid, 'EXECUTE')`, s.relations[0].Name).Scan(&grant)
		if err == nil && grant != "" {
			_, err = conn.Exec(ctx, grant)
		}
		return err
	})
}

// ShouldHaveTriggers reports a table that init created, or on which someone has put the triggers.
func (s Storage) ShouldHaveTriggers() bool {
	return s.relations[0].Comment == madeByInit || s.relations[0].Triggers != nil
}

// TriggerAdvice has the statements that add the missing triggers, or is "".
func (s Storage) TriggerAdvice() string {
	if !s.Recorded {
		return fmt.Sprintf("relay cannot notice if unread rows of %s are deleted, since table relay.removals is missing or this user may not read it; "+
			"run `relay init`, and grant the rights listed in docs/postgres.md", s.table.Name)
	}
	var names, statements []string
	for _, on := range s.relations {
		if !on.Watched {
			names, statements = append(names, on.Name), append(statements, s.table.triggerStatements(on)...)
		}
	}
	if len(names) == 0 {
		return ""
	}
	return fmt.Sprintf("relay cannot notice if unread rows are deleted from %s, because its triggers are missing or disabled; run %s",
		strings.Join(names, ", "), strings.Join(statements, " "))
}
