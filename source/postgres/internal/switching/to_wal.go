package switching

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/mvcc"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/publication"
	"github.com/relay/relay/source/postgres/internal/wal/server"
	"github.com/relay/relay/source/postgres/internal/wal/setup"
)

// tableToWAL polls while the slot is made, which has to wait for every open transaction.
type tableToWAL struct {
	*tableReader
	config  *config.Config
	options relay.ReadOptions

	stop      context.CancelFunc
	preparing sync.WaitGroup
	// beforeSlot sees all that the slot will not give. It is nil until there is a slot.
	beforeSlot atomic.Pointer[mvcc.Snapshot]
	// delayed is set once making the slot has taken longer than the source's timeout.
	delayed atomic.Bool
	ready   bool
}

func (s *Source) openTableBeforeWAL(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	table, err := s.openTable(ctx, options)
	if err != nil {
		return nil, err
	}
	if options.Route == "" {
		return table.Reader, nil
	}
	ctx, stop := context.WithCancel(context.WithoutCancel(ctx))
	r := &tableToWAL{tableReader: table, config: s.types.WAL.Config, options: options, stop: stop}
	r.preparing.Go(func() {
		if err := panics.Catch(func() error { return r.prepare(ctx) }); err != nil {
			options.Fail(err)
		}
	})
	options.Log.Info("switching from polling to the WAL; the route polls until it has a slot and has caught up")
	return r, nil
}

// prepare retries prepareSlot. It returns an error only if no further attempt could succeed.
func (r *tableToWAL) prepare(ctx context.Context) error {
	began := time.Now()
	for failures := 1; ; failures++ {
		beforeSlot, err := prepareSlot(ctx, r.config, r.options.Route)
		switch {
		case err == nil:
			r.beforeSlot.Store(&beforeSlot)
			return nil
		case ctx.Err() != nil:
			return nil //nolint:nilerr // The reader was closed, which is no failure.
		case relay.ResultOf(err).Outcome == relay.Misconfigured:
			return err
		}
		r.options.Log.Warn("cannot switch to the WAL yet, so the route still polls", "reason", err)
		r.delayed.Store(time.Since(began) >= r.config.Limits.Timeout)
		if !backoff.Sleep(ctx, backoff.Policy{Base: 100 * time.Millisecond, Max: 30 * time.Second}.Delay(failures)) {
			return nil
		}
	}
}

// Next implements relay.Reader.
func (r *tableToWAL) Next(ctx context.Context) (relay.Batch, error) {
	// A drain has done its work by polling, and leaves the switch to the next run.
	if r.options.Until != "" && r.sent.Old != "" && r.delayed.Load() && r.beforeSlot.Load() == nil {
		return relay.Batch{}, io.EOF
	}
	batch, err := r.tableReader.Next(ctx)
	sent, notCaughtUp := mvcc.ParseSnapshot(r.sent.Old)
	beforeSlot := r.beforeSlot.Load()
	r.ready = notCaughtUp == nil && beforeSlot != nil && sent.Covers(*beforeSlot)
	return batch, err
}

// CanSwitch implements relay.Switcher.
func (r *tableToWAL) CanSwitch() bool { return r.ready }

// Features implements relay.Reader.
func (r *tableToWAL) Features() relay.ReaderFeatures { return r.featuresWith(r) }

// Close implements relay.Reader.
func (r *tableToWAL) Close() {
	r.stop()
	r.preparing.Wait()
	r.tableReader.Close()
}

// Switch implements relay.Switcher. The position is the slot's first, and skips the transactions that polling has sent.
func (r *tableToWAL) Switch(ctx context.Context) (relay.Position, error) {
	route := r.options.Route
	conn := server.New(r.config)
	defer conn.Close()
	if err := keepSlot(ctx, conn, route); err != nil {
		return "", err
	}
	record, err := conn.Record(ctx, route)
	if err != nil {
		return "", err
	}
	at, found, err := publication.SlotStart(ctx, conn, record)
	switch {
	case publication.NeedsRepair(err):
		// This is no gap, because the checkpoint is still polling's. The next attempt makes a new slot.
		return "", fmt.Errorf("the slot or publication of %s was changed during the switch", route)
	case err != nil:
		return "", err
	case found.Reader != 0:
		return "", fmt.Errorf("slot %s is still in use by the server's process %d", record.Slot, found.Reader)
	}
	if !mvcc.Covers(r.sent.Old, record.Snapshot) {
		return "", fmt.Errorf("slot %s was replaced during the switch", record.Slot)
	}
	info, err := conn.Info(ctx)
	if err != nil {
		return "", err
	}
	at.Database = info.Database
	at.Timeline = info.Timeline
	at.Floor = r.sent.Floor
	table, err := conn.DescribeOutbox(ctx)
	if err != nil {
		return "", err
	}
	if table.Pageable {
		at.Origin = table.Origin
		at.Old = r.sent.Old
	}
	at.Polled = &position.Polled{Snapshot: r.sent.Old}
	at.Polled.Before, err = conn.EmitWatermark(ctx)
	return at.Encode(), err
}

// prepareSlot gives a route that still polls a slot that can be read. It returns a snapshot
// that sees every transaction that the slot will not give. It is safe to repeat.
func prepareSlot(ctx context.Context, cfg *config.Config, route string) (now mvcc.Snapshot, err error) {
	conn := server.New(cfg)
	defer conn.Close()
	if err := dropUnreadableSlot(ctx, conn, route); err != nil {
		return now, err
	}
	info, err := setup.CheckAll(ctx, conn)
	if err != nil {
		return now, err
	}
	record, err := ensureSlot(ctx, conn, route, info)
	// If the config goes back to polling before the switch is over, the slot is to be dropped. That may be why ctx has ended.
	retiring, cancel := context.WithTimeout(context.WithoutCancel(ctx), releaseWait)
	defer cancel()
	retireErr := retireSlot(retiring, cfg, route)
	if err := cmp.Or(err, retireErr); err != nil {
		return now, err
	}
	// The commit makes the next snapshot's xmax higher than the slot's.
	if _, err := conn.EmitWatermark(ctx); err != nil {
		return now, err
	}
	if now, err = conn.CurrentSnapshot(ctx); err != nil {
		return now, err
	}
	if !mvcc.Covers(now.String(), record.Snapshot) {
		return now, setup.ErrNotVisible
	}
	return now, nil
}

// ensureSlot is setup.EnsureSlot, but publishes the outbox first. It leaves a correct publication alone, since only its owner may change it.
func ensureSlot(ctx context.Context, conn *server.Conn, route string, info server.Info) (server.SlotRecord, error) {
	record, err := conn.Record(ctx, route)
	if err != nil || record.Slot != "" {
		return record, err
	}
	if _, err := setup.PresentPlan(ctx, conn, route); publication.NeedsRepair(err) {
		if err := pgdb.Migrate(ctx, conn.Config.Connection, publication.RepairSQL(conn.Config, route)); err != nil {
			return record, fmt.Errorf("cannot publish the outbox for the switch to the WAL; run `relay init`: %w", err)
		}
	}
	return setup.EnsureSlot(ctx, conn, route, info)
}

// reclaimingProvisioner wraps the WAL's, for routes that still poll.
type reclaimingProvisioner struct {
	relay.Provisioner
	config *config.Config
}

// Setup keeps the earlier slot of a route that polls from being dropped. If that slot
// cannot be read, Setup replaces it, which loses nothing since the table has the route's events.
func (p reclaimingProvisioner) Setup(ctx context.Context, routes []string) ([]string, error) {
	for _, route := range routes {
		if err := p.reclaimSlot(ctx, route); err != nil {
			return nil, err
		}
	}
	return p.Provisioner.Setup(ctx, routes)
}

func (p reclaimingProvisioner) reclaimSlot(ctx context.Context, route string) error {
	conn := server.New(p.config)
	defer conn.Close()
	if kind, err := storedKind(ctx, conn, route); err != nil || !polls(kind) {
		return err
	}
	if err := keepSlot(ctx, conn, route); err != nil {
		return err
	}
	return dropUnreadableSlot(ctx, conn, route)
}

// storedKind returns the kind of a route's checkpoint, or "". It cannot use the route's Store,
// because `relay init` needs it before it has migrated the schema, and a Store refuses an old schema.
func storedKind(ctx context.Context, conn *server.Conn, route string) (kind string, err error) {
	var exists bool
	if err := conn.QueryRow(ctx, "SELECT to_regclass('relay.routes') IS NOT NULL").Scan(&exists); err != nil || !exists {
		return "", err
	}
	err = conn.QueryRow(ctx, "SELECT coalesce((SELECT position->>'kind' FROM relay.routes WHERE route = $1), '')", route).Scan(&kind)
	return kind, err
}

// dropUnreadableSlot drops a polling route's slot and its record, unless the slot and its publication are intact.
func dropUnreadableSlot(ctx context.Context, conn *server.Conn, route string) error {
	// A server that is too old for the WAL also has no timeout that would take the lock from a frozen process.
	if info, err := conn.Info(ctx); err != nil || info.Version < server.OldestVersion {
		return cmp.Or(err, info.Check(0))
	}
	locking := server.New(conn.Config)
	defer locking.Close()
	return locking.WithRouteLock(ctx, route, func(ctx context.Context, locked *pgx.Conn, record server.SlotRecord) error {
		// Another instance may have finished the switch since the caller looked.
		if kind, err := storedKind(ctx, conn, route); err != nil || kind == position.Kind {
			return err
		}
		if record.Slot != "" {
			if _, _, err := publication.SlotStart(ctx, conn, record); !publication.NeedsRepair(err) {
				return err
			}
		}
		if _, err := conn.Slots.Drop(ctx, locked, cmp.Or(record.Slot, conn.Slots.Name(route))); err != nil {
			return err
		}
		_, err := locked.Exec(ctx, "DELETE FROM relay.slots WHERE route = $1", route)
		return err
	})
}
