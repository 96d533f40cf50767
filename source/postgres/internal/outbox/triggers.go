package outbox

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/state"
)

// madeByInit is the comment on a table to which `relay init` may add its triggers.
const madeByInit = "An outbox that relay init created."

// readersSQL lists the stored positions that would miss a removed row: those of polling routes, of their saved checkpoints,
// and of replays. No row with a txid below oldest is unread. A route that has stored a gap needs no more records,
// unless the gap is a removal: the reset that accepts it must name the later removals too.
// A row whose name has "@." is a record of the route's past, whose position never moves.
// A route that has not run yet has the position that `relay init` noted for it.
const readersSQL = `
      SELECT route, settled, expires_at, position, position->>'origin' AS origin, coalesce(pg_snapshot_xmin((position->>'old')::pg_snapshot), '0') AS oldest
      FROM (SELECT route, settled, expires_at, gap, coalesce(position, (notes->>'` + string(state.Earliest) + `')::jsonb) AS position FROM relay.routes) routes
      WHERE position->>'kind' IN ('postgres-poll', 'postgres-rows') AND strpos(route, '@.') = 0
        AND (gap = '' OR position->>'kind' = 'postgres-poll' AND starts_with(gap, '` + relay.RowsRemovedText + `'))`

// RemovalsSQL creates the tables and the functions by which a route notices removed rows. It follows pgdb.SchemaSQL, and is safe to repeat.
// It is not a numbered migration, because a release that does not know it can run beside it.
var RemovalsSQL = `DO $relay$ DECLARE found record; BEGIN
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
FOR found IN SELECT grantee, privilege_type FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner))) WHERE oid = 'relay.routes'::regclass LOOP
  EXECUTE format('GRANT %s ON relay.removals, relay.removals_fallback TO %s', found.privilege_type, CASE found.grantee WHEN 0 THEN 'PUBLIC' ELSE found.grantee::regrole::text END);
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

// SetupSQL creates the schema "relay" and, if the outbox is missing, the outbox with its triggers. The further statements run only for a new outbox.
// Every type of route gets the triggers, because an edit of the config can switch it to a cursor with no `relay init`.
// A user who could not run RemovalsSQL still gets the table.
func (s Spec) SetupSQL(further ...string) string {
	triggers := slices.Concat([]string{"IF to_regclass('relay.removals') IS NOT NULL THEN"}, createTriggers(s.Name.SQL(), "seq", "txid"), []string{"END IF;"})
	return pgdb.SchemaSQL() + "\n" + RemovalsSQL + "\n" + s.CreateSQL(slices.Concat(further, triggers)...)
}

// The row-level triggers. Postgres copies deleteRowTrigger from a partitioned table to each new partition.
// lateInsertTrigger is only for a partition whose range of time has ended, so ordinary inserts run no trigger.
const (
	deleteRowTrigger  = "relay_delete_row"
	lateInsertTrigger = "relay_late_insert"
)

// missingTriggers names the triggers that the relation should have and lacks.
func (r relation) missingTriggers(isOutbox bool) (names []string) {
	if !r.Watched {
		names = append(names, "relay_delete", "relay_truncate")
	}
	if isOutbox && r.File == 0 && !r.RowsWatched {
		names = append(names, deleteRowTrigger)
	}
	if r.Ended && r.InsertsAge == nil {
		names = append(names, lateInsertTrigger)
	}
	return names
}

// triggerStatements create the named triggers. They replace any that are disabled or that name other columns.
func (t Table) triggerStatements(on relation, names []string) (statements []string) {
	seq, txid := t.Column(Seq).Name, t.Column(TxID).Name
	for _, name := range names {
		if slices.Contains(on.Triggers, name) {
			statements = append(statements, fmt.Sprintf("DROP TRIGGER %s ON %s;", name, on.Name))
		}
	}
	for _, name := range names {
		switch name {
		case "relay_delete":
			statements = append(statements, createTriggers(on.Name, seq, txid)...)
		case deleteRowTrigger:
			statements = append(statements, createRowTrigger(name, "DELETE", on.Name, seq, txid)...)
		case lateInsertTrigger:
			statements = append(statements, createRowTrigger(name, "INSERT", on.Name, seq, txid)...)
		}
	}
	return statements
}

func createRowTrigger(name, operation, relation, seq, txid string) []string {
	return []string{
		fmt.Sprintf("CREATE TRIGGER %s AFTER %s ON %s FOR EACH ROW EXECUTE FUNCTION relay.record_row(%s, %s);", name, operation, relation, Literal(seq), Literal(txid)),
		fmt.Sprintf("ALTER TABLE %s ENABLE ALWAYS TRIGGER %s;", relation, name),
	}
}

// AddTriggers adds the triggers that a table of init's making lacks, and those that the partitions of a table with
// triggers lack. It waits only briefly for each lock, since the application's writes queue behind it. It returns
// the new triggers, each as "TRIGGER on TABLE". It skips a table that it cannot lock or does not own.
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
	for i, on := range s.relations {
		missing := on.missingTriggers(i == 0)
		if len(missing) == 0 || !on.Owned || i == 0 && !toOutbox {
			continue
		}
		err := db.Transact(ctx, timeout, func(batch *pgx.Batch) {
			batch.Queue("SET LOCAL lock_timeout = '50ms'")
			for _, statement := range s.table.triggerStatements(on, missing) {
				batch.Queue(statement)
			}
		})
		const lockNotAvailable = "55P03"
		switch code := pgdb.Code(err); {
		case err == nil:
			for _, name := range missing {
				added = append(added, name+" on "+on.Name)
			}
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
		return fmt.Sprintf("relay cannot notice if unread rows of %s are deleted, since table relay.removals or relay.removals_fallback is missing or this user may not read it; "+
			"run `relay init`, and grant the rights listed in docs/postgres.md", s.table.Name)
	}
	var names, statements []string
	for i, on := range s.relations {
		// The row-level trigger is enough for a partition.
		if i > 0 && on.RowsWatched {
			continue
		}
		missing := slices.DeleteFunc(on.missingTriggers(i == 0), func(name string) bool { return name == lateInsertTrigger })
		if len(missing) > 0 {
			names, statements = append(names, on.Name), append(statements, s.table.triggerStatements(on, missing)...)
		}
	}
	if len(names) == 0 {
		return ""
	}
	var again string
	if _, late := s.missingLateInsertTriggers(); len(late) > 0 {
		statements, again = append(statements, late...), initAgain
	}
	return fmt.Sprintf("relay cannot notice if unread rows are deleted from %s, because its triggers are missing or disabled%s; run %s",
		strings.Join(names, ", "), again, strings.Join(statements, " "))
}

// initAgain is part of the advice for relay_late_insert. A route that has not run learns of that trigger only from `relay init`.
const initAgain = " (if a route has not run yet, repeat `relay init` after these statements)"

// LateInsertAdvice has the statements that add relay_late_insert to the partitions that lack it, or is "". It is for a table that needs no TriggerAdvice.
func (s Storage) LateInsertAdvice() string {
	names, statements := s.missingLateInsertTriggers()
	if len(names) == 0 {
		return ""
	}
	return fmt.Sprintf("dropping %s after a rollback can halt a route with a gap, because trigger %s is missing or disabled there%s; run %s",
		strings.Join(names, ", "), lateInsertTrigger, initAgain, strings.Join(statements, " "))
}

func (s Storage) missingLateInsertTriggers() (partitions, statements []string) {
	for i, on := range s.relations {
		if slices.Contains(on.missingTriggers(i == 0), lateInsertTrigger) {
			partitions, statements = append(partitions, on.Name), append(statements, s.table.triggerStatements(on, []string{lateInsertTrigger})...)
		}
	}
	return partitions, statements
}
