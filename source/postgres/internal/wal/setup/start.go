package setup

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/mvcc"
	"github.com/relay/relay/source/postgres/internal/slot"
	"github.com/relay/relay/source/postgres/internal/wal/backfill"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/publication"
	"github.com/relay/relay/source/postgres/internal/wal/server"
)

// Start is relay.Source's. A route starts where its slot was made, so that nothing committed since `relay init` is missed.
func Start(ctx context.Context, conn *server.Conn, route string, point relay.Point) (relay.Position, error) {
	info, err := CheckAll(ctx, conn)
	if err != nil {
		return "", err
	}
	record, err := conn.Record(ctx, route)
	if err != nil {
		return "", err
	}
	if record.Slot == "" {
		if err := pgdb.Migrate(ctx, conn.Config.Connection, publication.CreateSQL(conn.Config, route)); err != nil {
			return "", fmt.Errorf("cannot set the new route up; run `relay init`: %w", err)
		}
		if record, err = EnsureSlot(ctx, conn, route, info); err != nil {
			return "", err
		}
	}
	if conn.Config.TakeOver != "" {
		if record.LSN, err = takeOver(ctx, conn, record); err != nil {
			return "", err
		}
		point = relay.Latest
	}
	return firstPosition(ctx, conn, info, record, point, false)
}

// EnsureSlot makes a slot only for a route that never had one. The route's publication must exist.
func EnsureSlot(ctx context.Context, conn *server.Conn, route string, info server.Info) (server.SlotRecord, error) {
	record, err := conn.Record(ctx, route)
	if err != nil || record.Slot != "" {
		return record, err
	}
	present, err := PresentPlan(ctx, conn, route)
	if err != nil {
		return record, err
	}
	err = conn.WithRouteLock(ctx, route, func(ctx context.Context, locked *pgx.Conn, recorded server.SlotRecord) (err error) {
		record = recorded
		if record.Slot == "" {
			record, err = makeSlot(ctx, conn.Config, locked, route, info, present)
		}
		return err
	})
	return record, err
}

// PresentPlan returns what is published for a route now. A new slot's record keeps it, so that DDL before the route's first run shows too.
func PresentPlan(ctx context.Context, conn *server.Conn, route string) (position.Plan, error) {
	at := position.Position{Plan: position.Plan{Slot: conn.Slots.Name(route), Capture: conn.Config.Capture}}
	if err := publication.Sync(ctx, conn, &at); err != nil || conn.Config.Capture != config.Outbox {
		return at.Plan, err
	}
	table, err := conn.DescribeOutbox(ctx)
	if err != nil || !table.Pageable {
		return at.Plan, err
	}
	extent, err := table.Measure(ctx)
	at.Floor = extent.Floor
	return at.Plan, err
}

// makeSlot creates a route's slot and records it. If the slot exists already, the record gets a late snapshot, which can only repeat events.
func makeSlot(
	ctx context.Context, cfg *config.Config, locked *pgx.Conn, route string, info server.Info, present position.Plan,
) (record server.SlotRecord, err error) {
	slots := server.Slots(cfg)
	name := slots.Name(route)
	found, err := slot.AwaitFree(ctx, locked, name, slots.Timeout)
	if err != nil {
		return record, err
	}
	origin := slot.Origin{LSN: found.Confirmed}
	if !found.Exists {
		if err := info.Check(1); err != nil {
			return record, err
		}
		if origin, err = slots.Create(ctx, locked, name, cfg.Failover && info.HasFailoverSlots()); err != nil {
			return record, err
		}
		slog.Info("created a replication slot, which keeps WAL until the route has read it or is torn down", "route", route, "slot", name)
	}
	// The events that the route has parked so far did not come through a new slot. The statement reads their count itself:
	// the route's Store would need another connection, and if that failed, the new slot's snapshot would be lost.
	_, err = locked.Exec(ctx, `
		INSERT INTO relay.slots (route, slot, lsn, snapshot, publication, plan)
		VALUES ($1, $2::text, $3::pg_lsn, coalesce(nullif($4, ''), pg_current_snapshot()::text),
			(SELECT oid FROM pg_publication WHERE pubname = $2 AND $4 <> ''),
			$5::jsonb || jsonb_strip_nulls(jsonb_build_object('parked_before',
				(SELECT nullif(last_parked, 0) FROM relay.routes WHERE route = $1 AND $6::boolean))))
		ON CONFLICT (route) DO UPDATE
		SET slot = excluded.slot, lsn = excluded.lsn, snapshot = excluded.snapshot, publication = excluded.publication, plan = excluded.plan`,
		route, name, origin.LSN.String(), origin.Snapshot, present.JSON(), !found.Exists)
	if err != nil {
		return record, err
	}
	return server.ReadRecord(ctx, locked, route)
}

// ErrNotVisible is temporary: a commit that waits for a synchronous standby is in the WAL before queries see it.
var ErrNotVisible = errors.New("a transaction that is older than the slot is not visible yet")

// firstPosition returns a route's position at the record's LSN. With oldSlot, a reset has kept the slot, and the record has no Snapshot.
func firstPosition(
	ctx context.Context, conn *server.Conn, info server.Info, record server.SlotRecord, point relay.Point, oldSlot bool,
) (relay.Position, error) {
	captured := conn.Config.Capture
	at := record.Position(captured)
	at.Database = info.Database
	at.Timeline = info.Timeline
	if at.Capture != captured {
		return at.Encode(), nil // Opening it names the gap.
	}
	for i := range at.Tables {
		at.Tables[i].Pending = point == relay.Earliest && captured == config.Changes
	}
	if err := publication.Adopt(ctx, conn, &at, point, len(at.Tables) > 0); err != nil {
		return "", err
	}
	now, err := conn.CurrentSnapshot(ctx)
	if err != nil {
		return "", err
	}
	if oldSlot {
		record.Snapshot = now.String()
	} else {
		streamKeylessTablesFromSlot(at.Tables, record)
	}
	before, err := mvcc.ParseSnapshot(record.Snapshot)
	if err != nil {
		return "", err
	}
	if before.Xmax <= now.Xmax && !now.Covers(before) {
		return "", ErrNotVisible
	}
	if captured == config.Outbox {
		err = backfill.Plan(ctx, conn, &at, record.Snapshot, point)
		if err == nil && oldSlot {
			err = backfill.ExcludeSlot(ctx, conn, &at, false)
		}
	} else if oldSlot && at.Scan != nil {
		at.Scan.NotBefore, err = conn.NewXID(ctx)
	}
	return at.Encode(), err
}

// streamKeylessTablesFromSlot sets StreamedAfter for a new slot. A table that was published before the slot
// was made has every change in the stream, apart from those of the transactions that the slot's snapshot sees.
func streamKeylessTablesFromSlot(tables position.Tables, record server.SlotRecord) {
	for i, table := range tables {
		wasPublished := slices.ContainsFunc(record.Plan.Tables, func(other position.Table) bool { return other.Member == table.Member })
		if wasPublished && table.AwaitsKeylessSnapshot() {
			tables[i].StreamedAfter = record.Snapshot
		}
	}
}

// takeOver returns the LSN from which the reader of the slot in take_over would go on. The route reads from there
// through its own slot, since a copy of the other would hold changes that are older than the route's publication.
func takeOver(ctx context.Context, conn *server.Conn, own server.SlotRecord) (position.LSN, error) {
	if err := refuseLateTables(ctx, conn, own); err != nil {
		return 0, err
	}
	other, err := conn.Slot(ctx, conn.Config.TakeOver)
	if err != nil {
		return 0, err
	}
	switch at := other.Confirmed; {
	case !other.Exists:
		err = fmt.Errorf("this database has no slot %s to take over from; correct take_over, or remove it if the cut-over is done", other.Name)
	case at < own.LSN:
		err = fmt.Errorf("slot %s is at %s and the route's own begins at %s, so taking over would lose what lies between; "+
			"let Debezium run until its slot's confirmed_flush_lsn has passed that, which takes a write to a table that it captures, "+
			"and then stop it", other.Name, at, own.LSN)
	case other.Reader != 0:
		err = fmt.Errorf("slot %s is still being read, by the server's process %d; stop Debezium's connector, and the route takes over",
			other.Name, other.Reader)
	default:
		return at, nil
	}
	return 0, relay.Misconfigured.Wrap(err)
}

// refuseLateTables finds a table that may have been published only after the other slot's position, and would get no snapshot.
func refuseLateTables(ctx context.Context, conn *server.Conn, own server.SlotRecord) error {
	if conn.Config.Capture != config.Changes || own.Plan.Capture != config.Changes {
		return nil
	}
	found, err := publication.Read(ctx, conn, own.Slot)
	if err != nil {
		return err
	}
	for i, listed := range conn.Config.Tables {
		if own.Plan.Tables.IndexOfOID(found.Tables[i]) < 0 {
			return relay.Misconfigured.Wrap(fmt.Errorf("table %s was added after the route's slot was made, "+
				"so taking over could lose its changes; "+
				"run `relay teardown ROUTE --yes` and `relay init`, and let Debezium pass the new slot", listed.Label()))
		}
	}
	return nil
}
