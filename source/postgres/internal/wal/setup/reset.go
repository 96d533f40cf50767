package setup

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/slot"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/publication"
	"github.com/relay/relay/source/postgres/internal/wal/server"
	"github.com/relay/relay/source/postgres/internal/wal/watch"
)

// CheckReset is relay.SourceFeatures'. It returns what would make Restart fail.
func (p Provisioner) CheckReset(ctx context.Context, reset relay.Reset) error {
	if reset.To != relay.Earliest && reset.To != relay.Latest {
		return nil
	}
	conn := server.New(p.Config)
	defer conn.Close()
	info, err := CheckAll(ctx, conn)
	if err != nil {
		return err
	}
	found, err := conn.Slot(ctx, conn.Slots.Name(reset.Route))
	if err != nil {
		return err
	}
	if !found.Exists {
		if err := info.Check(1); err != nil {
			return err
		}
	}
	err = pgdb.TryMigration(ctx, p.Config.Connection, publication.RepairSQL(p.Config, reset.Route))
	if pgdb.Code(err) == "42501" {
		return needsOwner(err)
	}
	if err != nil {
		return err
	}
	published, err := publication.Read(ctx, conn, found.Name)
	if err != nil {
		return err
	}
	return refuseToDropHeld(ctx, conn, reset.Route, info, published.OID)
}

func needsOwner(err error) error {
	return fmt.Errorf("a reset needs the user who ran `relay init`: %w", err)
}

// Restart is relay.SourceFeatures'. It keeps a slot that can still be read, since that may hold the only copy of some events.
func (p Provisioner) Restart(ctx context.Context, route string, point relay.Point, stop func() error) (relay.Position, error) {
	conn := server.New(p.Config)
	defer conn.Close()
	info, err := CheckAll(ctx, conn)
	if err != nil {
		return "", err
	}
	stored, err := conn.StoredPosition(ctx, route)
	if err != nil {
		return "", err
	}
	r := reset{config: p.Config, route: route, info: info}
	if r.afterGap, err = hasPublicationGap(ctx, conn, route, stored); err != nil {
		return "", err
	}
	if err := pgdb.Migrate(ctx, p.Config.Connection, publication.RepairSQL(p.Config, route)); err != nil {
		return "", needsOwner(err)
	}
	if r.present, err = PresentPlan(ctx, conn, route); err != nil {
		return "", err
	}
	// A restore into another database may have numbered the tables and columns differently.
	if stored.Database == info.Database {
		inheritTables(r.present.Tables, stored.Tables)
	}
	if err := refuseToDropHeld(ctx, conn, route, info, r.present.Publication); err != nil {
		return "", err
	}
	if err := stop(); err != nil {
		return "", err
	}
	if err := conn.WithRouteLock(ctx, route, r.keepOrReplaceSlot); err != nil {
		return "", err
	}
	if r.keptSlot && point == relay.Latest {
		if r.record.LSN, err = conn.EmitWatermark(ctx); err != nil {
			return "", err
		}
	}
	return firstPosition(ctx, conn, info, r.record, point, r.keptSlot)
}

// reset is the part of Restart that runs under the route's lock.
type reset struct {
	config  *config.Config
	route   string
	info    server.Info
	present position.Plan
	// afterGap is set if outbox rows may have gone unpublished.
	afterGap bool

	// record and keptSlot are the result.
	record   server.SlotRecord
	keptSlot bool
}

func (r *reset) keepOrReplaceSlot(ctx context.Context, locked *pgx.Conn, old server.SlotRecord) error {
	slots := server.Slots(r.config)
	found, err := slot.AwaitFree(ctx, locked, r.present.Slot, slots.Timeout)
	if err != nil {
		return err
	}
	r.keptSlot = old.Publication == r.present.Publication && found.Gap() == nil
	if r.keptSlot {
		r.record = server.SlotRecord{Slot: found.Name, LSN: found.Confirmed, Publication: old.Publication, Plan: r.present}
		return r.recordRepublishing(ctx, locked, old.Plan)
	}
	for _, name := range []string{old.Slot, r.present.Slot} {
		dropped, err := slots.Drop(ctx, locked, name)
		if err != nil {
			return err
		}
		if dropped {
			r.info.FreeSlots++
		}
	}
	r.record, err = makeSlot(ctx, r.config, locked, r.route, r.info, r.present)
	return err
}

// recordRepublishing is for an outbox that was not published all the time. It waits for the transactions that may have written
// meanwhile, whose rows would be in neither the slot nor a backfill. After a gap it records where in the WAL the unpublished rows end.
func (r *reset) recordRepublishing(ctx context.Context, locked *pgx.Conn, before position.Plan) error {
	if r.config.Capture != config.Outbox || !r.afterGap && len(before.Tables) == 1 && before.Tables[0].Member == r.present.Tables[0].Member {
		return nil
	}
	var next, oldest uint64
	if err := locked.QueryRow(ctx, "SELECT pg_current_xact_id()::text::bigint").Scan(&next); err != nil {
		return err
	}
	deadline := time.Now().Add(r.config.Limits.Timeout)
	for oldest < next {
		if oldest > 0 && (time.Now().After(deadline) || !backoff.Sleep(ctx, 25*time.Millisecond)) {
			return fmt.Errorf("transaction %d may have written events that were not published; end it or wait, and try again", oldest)
		}
		if err := locked.QueryRow(ctx, "SELECT pg_snapshot_xmin(pg_current_snapshot())::text::bigint").Scan(&oldest); err != nil {
			return err
		}
	}
	_, err := locked.Exec(ctx, `
		UPDATE relay.slots SET plan = $2::jsonb || jsonb_strip_nulls(jsonb_build_object('parked_before', plan->'parked_before',
			'unpublished_before', CASE WHEN $3 THEN pg_current_wal_insert_lsn()::text ELSE plan->>'unpublished_before' END))
		WHERE route = $1`, r.route, r.present.JSON(), r.afterGap)
	return err
}

// hasPublicationGap compares an outbox's publication with the stored position, or with the slot's record if there is none.
func hasPublicationGap(ctx context.Context, conn *server.Conn, route string, at position.Position) (bool, error) {
	if conn.Config.Capture != config.Outbox {
		return false, nil
	}
	if at.Kind == "" {
		record, err := conn.Record(ctx, route)
		if err != nil || record.Slot == "" {
			return false, err
		}
		at.Plan = record.Plan
		at.Slot = record.Slot
	}
	err := publication.Sync(ctx, conn, &at)
	if publication.NeedsRepair(err) {
		return errors.Is(err, relay.ErrGap), nil
	}
	return false, err
}

// inheritTables gives a reset's tables what the old checkpoint knows of their past, since the slot may keep their older changes.
func inheritTables(present, old position.Tables) {
	for i, table := range present {
		known := old.IndexOfOID(table.OID)
		if known < 0 {
			continue
		}
		present[i].TableHistory = old[known].TableHistory
		for name, numbers := range table.Excluded {
			all := slices.Concat(numbers, old[known].Excluded[name])
			slices.Sort(all)
			table.Excluded[name] = slices.Compact(all)
		}
	}
}

// refuseToDropHeld keeps a reset from replacing a slot that a parked event needs. It takes the OID of the route's present publication.
func refuseToDropHeld(ctx context.Context, conn *server.Conn, route string, info server.Info, published uint32) error {
	record, err := conn.Record(ctx, route)
	if err != nil || record.Publication == published {
		return err
	}
	found, err := conn.Slot(ctx, conn.Slots.Name(route))
	if readable := found.Gap() == nil; err != nil || !readable {
		return err
	}
	parked, err := conn.Slots.ParkedStubs(ctx, route)
	if err != nil {
		return err
	}
	hold := watch.Hold{Slot: found.Name, Database: info.Database, ParkedBefore: record.ParkedBefore}
	hold.SetParked(parked)
	first, held := hold.First(found.Confirmed)
	if !held {
		return nil
	}
	return fmt.Errorf("the reset would replace slot %s, which may have the only copy of the parked event %q; "+
		"have that sent, or run `relay parked skip %s ID`, and reset again", found.Name, first.ID, conn.RouteName(ctx, route))
}
