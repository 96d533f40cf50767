package removals

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/pgquery"
)

// MadeByInit is the comment on a table to which `relay init` may add its triggers.
// Users' migrations set it too, as the guides tell them to, so it must not change.
const MadeByInit = "An outbox that relay init created."

// CreateTriggers gives a table or a partition the two triggers. ENABLE ALWAYS makes
// them fire under session_replication_role = replica too, which clean-up jobs set.
func CreateTriggers(relation, seq, txid string) []string {
	call := fmt.Sprintf("FOR EACH STATEMENT EXECUTE FUNCTION relay.record_removal(%s, %s);", pgquery.Literal(seq), pgquery.Literal(txid))
	return []string{
		fmt.Sprintf("CREATE TRIGGER relay_delete AFTER DELETE ON %s REFERENCING OLD TABLE AS removed %s", relation, call),
		fmt.Sprintf("CREATE TRIGGER relay_truncate BEFORE TRUNCATE ON %s %s", relation, call),
		fmt.Sprintf("ALTER TABLE %s ENABLE ALWAYS TRIGGER relay_delete, ENABLE ALWAYS TRIGGER relay_truncate;", relation),
	}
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
func (s Storage) triggerStatements(on relation, names []string) (statements []string) {
	seq, txid := s.table.Column(outboxrow.Seq).Name, s.table.Column(outboxrow.TxID).Name
	for _, name := range names {
		if slices.Contains(on.Triggers, name) {
			statements = append(statements, fmt.Sprintf("DROP TRIGGER %s ON %s;", name, on.Name))
		}
	}
	for _, name := range names {
		switch name {
		case "relay_delete":
			statements = append(statements, CreateTriggers(on.Name, seq, txid)...)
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
		fmt.Sprintf("CREATE TRIGGER %s AFTER %s ON %s FOR EACH ROW EXECUTE FUNCTION relay.record_row(%s, %s);",
			name, operation, relation, pgquery.Literal(seq), pgquery.Literal(txid)),
		fmt.Sprintf("ALTER TABLE %s ENABLE ALWAYS TRIGGER %s;", relation, name),
	}
}

// AddTriggers adds the triggers that a table of init's making lacks, and those that the partitions of a table with
// triggers lack. It waits only briefly for each lock, since the application's writes queue behind it. It returns
// the new triggers, each as "TRIGGER on TABLE". It skips a table that it cannot lock or does not own.
func (s Storage) AddTriggers(ctx context.Context, toOutbox bool) (added []string, locked bool, err error) {
	root := s.relations[0]
	if s.Recorded && toOutbox {
		if err := s.letOwnerAddTriggers(ctx); err != nil {
			return nil, false, err
		}
	}
	if !s.Recorded || !root.Watched && (!toOutbox || root.Comment != MadeByInit) {
		return nil, false, nil
	}
	for i, on := range s.relations {
		missing := on.missingTriggers(i == 0)
		if len(missing) == 0 || !on.Owned || i == 0 && !toOutbox {
			continue
		}
		err := s.table.Session.Transact(ctx, func(batch *pgx.Batch) {
			batch.Queue("SET LOCAL lock_timeout = '50ms'")
			for _, statement := range s.triggerStatements(on, missing) {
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
func (s Storage) letOwnerAddTriggers(ctx context.Context) error {
	return s.table.Session.Do(ctx, func(ctx context.Context, conn *pgx.Conn) error {
		var grant string
		err := conn.QueryRow(ctx, `
			SELECT coalesce(min(format('GRANT EXECUTE ON FUNCTION relay.record_removal() TO %s', relowner::regrole)), '')
			FROM pg_class, pg_proc WHERE pg_class.oid = $1::regclass AND pg_proc.oid = to_regprocedure('relay.record_removal()')
				AND pg_has_role(proowner, 'USAGE') AND NOT has_function_privilege(relowner, pg_proc.oid, 'EXECUTE')`,
			s.relations[0].Name).Scan(&grant)
		if err == nil && grant != "" {
			_, err = conn.Exec(ctx, grant)
		}
		return err
	})
}

// ShouldHaveTriggers reports a table that init created, or on which someone has put the triggers.
func (s Storage) ShouldHaveTriggers() bool {
	return s.relations[0].Comment == MadeByInit || s.relations[0].Triggers != nil
}

// TriggerAdvice has the statements that add the missing triggers, or is "".
func (s Storage) TriggerAdvice() string {
	if !s.Recorded {
		return fmt.Sprintf("relay cannot notice if unread rows of %s are deleted, "+
			"since table relay.removals or relay.removals_fallback is missing or this user may not read it; "+
			"run `relay init`, and grant the privileges listed in docs/reference/postgres.md", s.table.Name)
	}
	var names, statements []string
	for i, on := range s.relations {
		// The row-level trigger is enough for a partition.
		if i > 0 && on.RowsWatched {
			continue
		}
		missing := slices.DeleteFunc(on.missingTriggers(i == 0), func(name string) bool { return name == lateInsertTrigger })
		if len(missing) > 0 {
			names = append(names, on.Name)
			statements = append(statements, s.triggerStatements(on, missing)...)
		}
	}
	if len(names) == 0 {
		return ""
	}
	var again string
	if _, late := s.missingLateInsertTriggers(); len(late) > 0 {
		statements = append(statements, late...)
		again = initAgain
	}
	return fmt.Sprintf("relay cannot notice if unread rows are deleted from %s, because its triggers are missing or disabled%s; run %s",
		strings.Join(names, ", "), again, strings.Join(statements, " "))
}

// initAgain is part of the advice for relay_late_insert. A route that has not run learns of that trigger only from `relay init`.
const initAgain = " (if a route has not run yet, repeat `relay init` after these statements)"

// LateInsertAdvice has the statements that add relay_late_insert to the partitions that lack it, or is "".
// It is for a table that needs no TriggerAdvice.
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
			partitions = append(partitions, on.Name)
			statements = append(statements, s.triggerStatements(on, []string{lateInsertTrigger})...)
		}
	}
	return partitions, statements
}

// SetUpTriggers is AddTriggers for `relay init`, and tries again while a table is locked. It returns the storage as it is afterwards.
func SetUpTriggers(ctx context.Context, t catalog.Table) (Storage, error) {
	const attempts, pause = 20, 200 * time.Millisecond
	for attempt, again := 1, true; ; attempt++ {
		storage, err := Describe(ctx, t)
		if err != nil || !again {
			return storage, err
		}
		added, locked, err := storage.AddTriggers(ctx, true)
		for _, name := range added {
			relay.RecordCreated(ctx, "trigger", name)
		}
		if err != nil {
			return storage, err
		}
		again = locked && attempt < attempts && backoff.Sleep(ctx, pause)
	}
}
