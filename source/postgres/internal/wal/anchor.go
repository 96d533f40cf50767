package wal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/slot"
)

// birth is a row of relay.slots.
type birth struct {
	slot     string
	lsn      lsn
	snapshot string
	// publication is the OID of the one that was older than the slot, or 0.
	publication uint32
	// plan has only the tables and the publication's row if the printed script made the slot, and nothing if the first release's did.
	plan plan
}

func readBirth(ctx context.Context, conn *pgx.Conn, route string) (made birth, err error) {
	err = conn.QueryRow(ctx, `
		SELECT slot, lsn - '0/0', coalesce(snapshot, pg_current_snapshot()::text), coalesce(publication, 0), coalesce(plan, '{}')
		FROM relay.slots WHERE route = $1`, route).
		Scan(&made.slot, (*uint64)(&made.lsn), &made.snapshot, &made.publication, &made.plan)
	if errors.Is(err, pgx.ErrNoRows) {
		return birth{}, nil
	}
	return made, err
}

// routeLock is the key of the advisory lock on a route's slot. The number is arbitrary, and fixed for good.
const routeLock = "(1919249505, hashtext($1))"

// limitIdlingSQL has the server drop the connection of a process that freezes. 0 ends the limit.
const limitIdlingSQL = "SELECT set_config(name, $2, false) FROM pg_settings WHERE name = 'idle_session_timeout'"

// withRoute runs work while no other process is changing the route's slot.
func (s *Source) withRoute(ctx context.Context, db *pgdb.DB, route string, work func(context.Context, *pgx.Conn, birth) error) error {
	return db.Do(ctx, (2+slot.CreationTime)*s.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		// An error drops the connection, and the lock with it.
		longestIdle := max(s.Timeout*2/3, 2*time.Second)
		if _, err := conn.Exec(ctx, "SELECT pg_advisory_lock"+routeLock+";"+limitIdlingSQL, route, longestIdle.Milliseconds()); err != nil {
			return err
		}
		made, err := readBirth(ctx, conn, route)
		if err == nil {
			err = work(ctx, conn, made)
		}
		if err == nil {
			_, err = conn.Exec(ctx, "SELECT pg_advisory_unlock"+routeLock+";"+limitIdlingSQL, route, 0)
		}
		return err
	})
}

// ensureSlot makes a slot only for a route that never had one.
func (s *Source) ensureSlot(ctx context.Context, db *pgdb.DB, route string, found server) (made birth, err error) {
	if made, err = s.recordedBirth(ctx, db, route); err != nil || made.slot != "" {
		return made, err
	}
	present, err := s.survey(ctx, db, route)
	if err != nil {
		return birth{}, err
	}
	err = s.withRoute(ctx, db, route, func(ctx context.Context, conn *pgx.Conn, recorded birth) error {
		if made = recorded; made.slot == "" {
			made, err = s.makeSlot(ctx, conn, route, found, present)
		}
		return err
	})
	return made, err
}

func (s *Source) recordedBirth(ctx context.Context, db *pgdb.DB, route string) (made birth, err error) {
	err = db.Do(ctx, s.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		made, err = readBirth(ctx, conn, route)
		return err
	})
	return made, err
}

// survey notes what is published before a slot is made, so that what happens before the route's first run shows too.
func (s *Source) survey(ctx context.Context, db *pgdb.DB, route string) (plan, error) {
	at := position{plan: plan{Slot: s.Name(route), Capture: s.Capture}}
	if err := s.adoptTables(ctx, db, &at, relay.Latest, false); err != nil || s.Capture != Outbox {
		return at.plan, err
	}
	table, err := outbox.Describe(ctx, db, s.spec(), s.Timeout)
	if err != nil || !table.Pageable {
		return at.plan, err
	}
	extent, err := table.Measure(ctx, db, s.Timeout)
	at.Floor = extent.Floor
	return at.plan, err
}

// makeSlot adopts one that is there already. Its snapshot is then a late one, which can only repeat events.
func (s *Source) makeSlot(ctx context.Context, conn *pgx.Conn, route string, found server, present plan) (birth, error) {
	name := s.Name(route)
	state, err := slot.AwaitFree(ctx, conn, name, s.Timeout)
	origin := slot.Origin{LSN: state.Confirmed}
	if err == nil && !state.Exists {
		if err = found.refusalOfSlots(1); err == nil {
			origin, err = s.Create(ctx, conn, name, s.Failover && found.version >= failoverVersion)
		}
		if err == nil {
			slog.Info("created a replication slot, which keeps WAL until the route has read it or is torn down", "route", route, "slot", name)
		}
	}
	if err != nil {
		return birth{}, err
	}
	_, err = conn.Exec(ctx, `
		INSERT INTO relay.slots (route, slot, lsn, snapshot, publication, plan)
		VALUES ($1, $2::text, $3::pg_lsn, coalesce(nullif($4, ''), pg_current_snapshot()::text), (SELECT oid FROM pg_publication WHERE pubname = $2 AND $4 <> ''), $5::jsonb)
		ON CONFLICT (route) DO UPDATE
		SET slot = excluded.slot, lsn = excluded.lsn, snapshot = excluded.snapshot, publication = excluded.publication, plan = excluded.plan`,
		route, name, lsn(origin.LSN).String(), origin.Snapshot, present.encodePlan())
	if err == nil && !state.Exists {
		err = recordNewSlot(ctx, conn, route)
	}
	if err != nil {
		return birth{}, err
	}
	return readBirth(ctx, conn, route)
}

// Begin starts where the slot was made, so that nothing committed since `init` is missed.
func (s *Source) Begin(ctx context.Context, route string, point relay.Point) (relay.Position, error) {
	db := pgdb.New(s.Connection)
	defer db.Close()
	found, err := s.checkAll(ctx, db)
	if err != nil {
		return "", err
	}
	made, err := s.recordedBirth(ctx, db, route)
	if err == nil && made.slot == "" {
		if err = pgdb.Migrate(ctx, s.Connection, s.publicationSQL(route, false)); err != nil {
			return "", fmt.Errorf("cannot set the new route up; run `relay init`: %w", err)
		}
		made, err = s.ensureSlot(ctx, db, route, found)
	}
	if err == nil && s.TakeOver != "" {
		made.lsn, err = s.takeOver(ctx, db, made)
		point = relay.Latest
	}
	if err != nil {
		return "", err
	}
	return s.firstPosition(ctx, db, found, made, point, false)
}

func (s *Source) checkAll(ctx context.Context, db *pgdb.DB) (server, error) {
	found, err := s.describeServer(ctx, db)
	if err == nil {
		err = found.refusal()
	}
	if err == nil {
		_, err = s.checkTables(ctx, db)
	}
	return found, err
}

// Restart keeps a slot that can still be read, since it may hold the only copy of some events.
func (s *Source) Restart(ctx context.Context, route string, point relay.Point, stop func() error) (relay.Position, error) {
	db := pgdb.New(s.Connection)
	defer db.Close()
	found, err := s.checkAll(ctx, db)
	if err != nil {
		return "", err
	}
	unpublished, err := s.hasPublicationGap(ctx, db, route)
	if err != nil {
		return "", err
	}
	if err := pgdb.Migrate(ctx, s.Connection, s.publicationSQL(route, true)); err != nil {
		return "", fmt.Errorf("a reset needs the user who ran `relay init`: %w", err)
	}
	present, err := s.survey(ctx, db, route)
	if err == nil {
		err = s.keepExclusions(ctx, db, route, found.database, present)
	}
	if err == nil {
		err = s.keepHistory(ctx, db, route, found.database, present)
	}
	if err == nil {
		err = s.refuseToDropHeld(ctx, db, route, present)
	}
	if err == nil {
		err = stop()
	}
	if err != nil {
		return "", err
	}
	var made birth
	var kept bool
	err = s.withRoute(ctx, db, route, func(ctx context.Context, conn *pgx.Conn, recorded birth) error {
		state, err := slot.AwaitFree(ctx, conn, present.Slot, s.Timeout)
		if kept = recorded.publication == present.Publication && slotGap(present.Slot, state) == nil; err != nil || kept {
			made = birth{slot: present.Slot, lsn: lsn(state.Confirmed), publication: present.Publication, plan: present}
			return cmp.Or(err, s.republish(ctx, conn, route, recorded.plan, present, unpublished))
		}
		for _, name := range []string{recorded.slot, present.Slot} {
			dropped, err := s.Drop(ctx, conn, name)
			if err != nil {
				return err
			}
			if dropped {
				found.freeSlots++
			}
		}
		made, err = s.makeSlot(ctx, conn, route, found, present)
		return err
	})
	if err == nil && kept && point == relay.Latest {
		made.lsn, err = mark(ctx, db, s.Timeout)
	}
	if err != nil {
		return "", err
	}
	return s.firstPosition(ctx, db, found, made, point, kept)
}

// republish waits for the transactions that may have written to an outbox while
// it was not published. Their rows would be in neither the slot nor a backfill.
// After a gap in the publication, it records where in the WAL the unpublished rows end.
func (s *Source) republish(ctx context.Context, conn *pgx.Conn, route string, before, present plan, unpublished bool) error {
	if s.Capture != Outbox || !unpublished && len(before.Tables) == 1 && before.Tables[0].Member == present.Tables[0].Member {
		return nil
	}
	var next, oldest uint64
	err := conn.QueryRow(ctx, "SELECT pg_current_xact_id()::text::bigint").Scan(&next)
	for deadline := time.Now().Add(s.Timeout); err == nil && oldest < next; {
		if oldest > 0 && (time.Now().After(deadline) || !backoff.Sleep(ctx, 25*time.Millisecond)) {
			return fmt.Errorf("transaction %d may have written events that were not published; end it or wait, and try again", oldest)
		}
		err = conn.QueryRow(ctx, "SELECT pg_snapshot_xmin(pg_current_snapshot())::text::bigint").Scan(&oldest)
	}
	if err == nil {
		_, err = conn.Exec(ctx, `
			UPDATE relay.slots SET plan = $2::jsonb || jsonb_strip_nulls(jsonb_build_object('parked_before', plan->'parked_before',
				'unpublished_before', CASE WHEN $3 THEN pg_current_wal_insert_lsn()::text ELSE plan->>'unpublished_before' END))
			WHERE route = $1`, route, present.encodePlan(), unpublished)
	}
	return err
}

// firstPosition takes a birth with no snapshot if the slot is an old one.
func (s *Source) firstPosition(ctx context.Context, db *pgdb.DB, found server, made birth, point relay.Point, oldSlot bool) (relay.Position, error) {
	at := position{progress{LSN: made.lsn}, plan{
		Kind: positionKind, Version: positionVersion, Capture: cmp.Or(made.plan.Capture, s.Capture), Database: found.database, Timeline: found.timeline,
		Slot: made.slot, Publication: made.publication, PublicationRow: made.plan.PublicationRow, Tables: made.plan.Tables, Floor: made.plan.Floor,
	}}
	if at.Capture != s.Capture {
		return at.encode(), nil // Opening it names the gap.
	}
	for i := range at.Tables {
		at.Tables[i].Pending = point == relay.Earliest && s.Capture == Changes
	}
	if err := s.adoptTables(ctx, db, &at, point, len(at.Tables) > 0); err != nil {
		return "", err
	}
	now, err := s.describeServer(ctx, db)
	if err != nil {
		return "", err
	}
	if oldSlot {
		made.snapshot = now.snapshot
	} else {
		at.streamedSinceSlot(made)
	}
	// A commit that waits for a synchronous standby is in the WAL before queries see it.
	current, err := outbox.ParseSnapshot(now.snapshot)
	before, damaged := outbox.ParseSnapshot(made.snapshot)
	switch {
	case err != nil || damaged != nil:
		return "", cmp.Or(err, damaged)
	case before.Xmax <= current.Xmax && !current.Covers(before):
		return "", errors.New("a transaction that is older than the slot is not visible yet")
	case s.Capture == Outbox:
		err = s.planBackfill(ctx, db, &at, made.snapshot, point)
		if err == nil && oldSlot {
			err = s.narrowBackfill(ctx, db, &at, false)
		}
	case oldSlot && at.Scan != nil:
		err = s.awaitOpenTransactions(ctx, db, at.Scan)
	}
	return at.encode(), err
}
