package wal

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/slot"
)

// KnowsSlotOf reports whether a stub came through a slot that is still kept for it.
func (s *Source) KnowsSlotOf(stub *relay.Event) bool {
	change, _ := parseRef[changeRef](stub.Ref(), changePrefix)
	row, inTable := parseRef[rowRef](stub.Ref(), rowPrefix)
	if inTable {
		change.Slot = row.Slot
	}
	_, known := s.plans.Load(change.Slot)
	return known
}

// Retire marks the slot of a route that is about to poll, so that DropRetired can tell it from a slot
// that `relay init` has made for a coming switch to the WAL.
func (s *Source) Retire(ctx context.Context, route string) error {
	db := pgdb.New(s.Connection)
	defer db.Close()
	return retire(ctx, db, s.Timeout, route)
}

func retire(ctx context.Context, db *pgdb.DB, timeout time.Duration, route string) error {
	return db.Transact(ctx, timeout, func(batch *pgx.Batch) {
		batch.Queue(`UPDATE relay.slots SET plan = coalesce(plan, '{}') || '{"retired": true}' WHERE route = $1`, route)
	})
}

// keepSlot undoes retire. Once it has returned, DropRetired has either dropped the slot or will leave it.
func keepSlot(ctx context.Context, db *pgdb.DB, timeout time.Duration, route string) error {
	return db.Transact(ctx, timeout, func(batch *pgx.Batch) {
		batch.Queue("SELECT pg_advisory_xact_lock"+routeLock, route)
		batch.Queue("UPDATE relay.slots SET plan = plan - 'retired' WHERE route = $1", route)
	})
}

const releaseWait = 2 * time.Second

// retiredSQL finds a retired slot, with whether the route's checkpoint still needs it and whether its publication has other readers.
const retiredSQL = `
	SELECT slot, EXISTS (SELECT FROM relay.routes WHERE route = $1 AND position->>'kind' = $2),
		EXISTS (SELECT FROM relay.slots WHERE starts_with(route, $1 || '@'))
	FROM relay.slots WHERE route = $1 AND plan ? 'retired'`

// DropRetired drops the slot that a route read before it switched to polling, and then the publication. The slot stays
// while its WAL has the only copy of a parked event, and the publication while a saved checkpoint or a replay has a copy of the slot.
// It reports whether nothing is left.
func (s *Source) DropRetired(ctx context.Context, route string, log *slog.Logger) (done bool, err error) {
	db := pgdb.New(s.Connection)
	defer db.Close()
	var name string
	var inUse, copied bool
	err = db.Do(ctx, s.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, retiredSQL, route, positionKind).Scan(&name, &inUse, &copied)
	})
	if done = errors.Is(err, pgx.ErrNoRows); done {
		return true, nil
	} else if err != nil || inUse {
		return false, err
	}
	if needed, err := s.parkedNeedSlot(ctx, db, route); err != nil {
		return false, err
	} else if needed {
		return false, s.recallSlot(ctx, db, route)
	}
	// The server's process takes a moment to end after the route has closed its stream.
	err = db.Do(ctx, s.Timeout+releaseWait, func(ctx context.Context, conn *pgx.Conn) error {
		_, err := slot.AwaitFree(ctx, conn, name, releaseWait)
		return err
	})
	if err != nil {
		return false, err
	}
	var dropped, notOwner bool
	// The lock is withRoute's. It is taken for one transaction, because a polling route's URL may name a pooler.
	err = db.Transact(ctx, s.Timeout, func(batch *pgx.Batch) {
		batch.Queue("SELECT pg_advisory_xact_lock"+routeLock, route)
		batch.Queue(`
			WITH retired (name, in_use, copied) AS MATERIALIZED (`+retiredSQL+`)
			SELECT count(pg_drop_replication_slot(slot_name)::text) > 0 FROM pg_replication_slots JOIN retired ON name = slot_name
			WHERE database = current_database() AND NOT in_use`, route, positionKind).
			QueryRow(func(row pgx.Row) error { return row.Scan(&dropped) })
		batch.Queue(`
			WITH retired (name, in_use, copied) AS MATERIALIZED (`+retiredSQL+`), forgotten AS (
				DELETE FROM relay.slots USING retired WHERE route = $1 AND NOT in_use AND NOT copied RETURNING name
			), published AS (
				SELECT pubname, pg_has_role(pubowner, 'USAGE') AS owned FROM pg_publication JOIN forgotten ON name = pubname
			)
			SELECT EXISTS (SELECT FROM forgotten), EXISTS (SELECT FROM published WHERE NOT owned),
				set_config('relay.publication', coalesce((SELECT pubname::text FROM published WHERE owned), ''), true)`, route, positionKind).
			QueryRow(func(row pgx.Row) error { return row.Scan(&done, &notOwner, nil) })
		batch.Queue(`DO $$ BEGIN
			IF current_setting('relay.publication') <> '' THEN
				EXECUTE format('DROP PUBLICATION IF EXISTS %I, %I', current_setting('relay.publication'), current_setting('relay.publication') || '` + slot.DeletesPublication("") + `');
			END IF;
		END $$`)
	})
	if err != nil {
		return false, fmt.Errorf("cannot drop slot %s, which the route no longer reads: %w", name, err)
	}
	if s.plans.Delete(name); dropped {
		log.Info("dropped the replication slot, which polling does not need", "slot", name)
	}
	if notOwner {
		log.Info(fmt.Sprintf("publication %[1]s is no longer needed and keeps no WAL; its owner can remove it with DROP PUBLICATION %[1]s", name))
	}
	return done, nil
}

// parkedNeedSlot reports whether the route has parked an event of the WAL that polling cannot find in the table.
func (s *Source) parkedNeedSlot(ctx context.Context, db *pgdb.DB, route string) (needed bool, err error) {
	table, err := outbox.Describe(ctx, db, s.spec(), s.Timeout)
	if err != nil {
		return false, err
	}
	inTable := "false"
	if table.Pageable {
		inTable = "EXISTS (SELECT FROM " + table.Log() + " WHERE seq = (substr(ref, length($2) + 1)::jsonb->>'seq')::bigint)"
	}
	err = db.Do(ctx, s.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, `SELECT EXISTS (SELECT FROM relay.parked WHERE route = $1
			AND CASE WHEN starts_with(ref, $2) THEN NOT `+inTable+` ELSE starts_with(ref, $3) END)`, route, changePrefix, rowPrefix).Scan(&needed)
	})
	return needed, err
}

// recallSlot lets Reload find the events that a route parked before it switched to polling.
func (s *Source) recallSlot(ctx context.Context, db *pgdb.DB, route string) error {
	made, err := s.recordedBirth(ctx, db, route)
	if err != nil || made.slot == "" {
		return err
	}
	made.plan = made.plan.forReload()
	at, _, err := s.slotStart(ctx, db, made)
	if needsRepair(err) {
		return nil // Reload then says that the event cannot be read.
	} else if err != nil {
		return err
	}
	found, err := s.describeServer(ctx, db)
	if at.Database, at.Timeline = found.database, found.timeline; err == nil {
		s.plans.Store(at.Slot, at.forReload())
	}
	return err
}
