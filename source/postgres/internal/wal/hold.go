package wal

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/state"
)

const warnOfHoldEvery = 10 * time.Minute

// hold keeps a slot from passing an event that was parked without its contents.
type hold struct {
	active bool
	// limit is the highest position that the slot may be told of, and last the commit of the latest such event that was read.
	limit, last lsn
	warned      time.Time
}

func (h *hold) cap(at lsn) lsn {
	if h.active {
		return min(at, h.limit)
	}
	return at
}

// keep must be called before the route is given the stub.
func (w *watcher) keep(commit lsn) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.held.last = commit; !w.held.active {
		w.held.active, w.held.limit = true, commit
	}
}

// reviewHold returns the highest position that is stored and that no parked event is before.
// A stub is parked no later than the position after it is stored, so the table has all
// those before a position that was stored before the query, and the limit covers the rest.
func (w *watcher) reviewHold(ctx context.Context) (lsn, error) {
	w.mutex.Lock()
	stored, active := w.stored, w.held.active
	w.mutex.Unlock()
	if !active {
		return stored, nil
	}
	earliest, err := w.source.earliestHolder(ctx, w.db, w.options.Route, w.expected.Slot)
	if err != nil {
		return 0, err
	}
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if earliest.commit != 0 && earliest.commit < stored && time.Since(w.held.warned) > warnOfHoldEvery {
		w.held.warned = time.Now()
		w.options.Log.Warn("the slot keeps all WAL since a parked event that relay could not store whole; see `relay parked list`", "id", earliest.id, "bytes", uint64(stored-earliest.commit))
	}
	if w.held.limit, w.held.active = stored, earliest.commit != 0 || stored <= w.held.last; earliest.commit != 0 {
		w.held.limit = min(stored, earliest.commit)
	}
	return w.held.limit, nil
}

// databaseSQL is an expression for plan.Database.
const databaseSQL = `concat_ws('/', (SELECT system_identifier FROM pg_control_system()), (SELECT oid FROM pg_database WHERE datname = current_database()))`

// recordNewSlot stores that the events which the route has parked so far did not come through its slot.
func recordNewSlot(ctx context.Context, conn *pgx.Conn, route string) error {
	_, err := conn.Exec(ctx, `
		UPDATE relay.slots s SET plan = plan || jsonb_build_object('parked_before', last_parked)
		FROM relay.routes r WHERE s.route = $1 AND r.route = $1 AND last_parked > 0`, route)
	return err
}

// slotHas reports whether the slot of a reference still has its event.
func (s *Source) slotHas(ctx context.Context, ref changeRef, stored string) (has bool, err error) {
	db := pgdb.New(s.Connection)
	defer db.Close()
	err = db.Do(ctx, s.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, `
			SELECT $3::text IN ('', `+databaseSQL+`)
				AND EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = $1::text AND $2::pg_lsn BETWEEN confirmed_flush_lsn AND pg_current_wal_lsn())
				AND NOT EXISTS (SELECT FROM relay.parked JOIN relay.slots USING (route) WHERE ref = $4 AND slot = $1::text AND ordinal <= (plan->>'parked_before')::bigint)`,
			ref.Slot, ref.Commit.String(), ref.Database, stored).Scan(&has)
	})
	return has, err
}

// holder is a parked event whose WAL a slot still has.
type holder struct {
	commit lsn
	id     string
}

// earliestHolder returns the zero value if there is none. An event holds nothing if its WAL is gone already, as after a gap,
// or if it came from another slot: one of another name or database, or an earlier one of this name, whose LSNs may be of another cluster.
func (s *Source) earliestHolder(ctx context.Context, db *pgdb.DB, route, slot string) (holder, error) {
	var commit uint64
	var parked relay.ParkedEvent
	err := db.Do(ctx, s.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, `
			WITH refs AS MATERIALIZED (
				SELECT substr(ref, length($3) + 1)::jsonb AS ref, summary FROM relay.parked
				WHERE route = $1 AND starts_with(ref, $3 || '{"slot":"' || $2::text || '"') AND ordinal <= (SELECT last_parked FROM relay.routes WHERE route = $1)
					AND ordinal > coalesce((SELECT (plan->>'parked_before')::bigint FROM relay.slots WHERE route = $1), 0)
			), held AS (
				SELECT (ref->>'commit')::pg_lsn AS lsn, summary FROM refs WHERE (ref->>'database' = `+databaseSQL+`) IS NOT FALSE)
			SELECT coalesce(lsn, '0/0') - '0/0', summary FROM (SELECT) one LEFT JOIN held
				ON lsn >= (SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE slot_name = $2::text) ORDER BY lsn LIMIT 1`,
			route, slot, changePrefix).Scan(&commit, &parked.Summary)
	})
	if err != nil || commit == 0 {
		return holder{}, err
	}
	summary, err := state.Describe(parked)
	return holder{lsn(commit), summary.ID}, err
}

// refuseToDropHeld keeps a reset from discarding what a parked event needs.
func (s *Source) refuseToDropHeld(ctx context.Context, db *pgdb.DB, route string, present plan) error {
	recorded, err := s.recordedBirth(ctx, db, route)
	if err != nil || recorded.publication == present.Publication {
		return err
	}
	found, err := s.readSlot(ctx, db, present.Slot)
	if readable := slotGap(present.Slot, found) == nil; err != nil || !readable {
		return err
	}
	earliest, err := s.earliestHolder(ctx, db, route, present.Slot)
	if err != nil || earliest.commit == 0 {
		return err
	}
	return fmt.Errorf("the reset would replace slot %s, which may have the only copy of the parked event %q; have that sent, or run `relay parked skip %s ID`, and reset again",
		present.Slot, earliest.id, db.RouteName(ctx, s.Timeout, route))
}
