package switching

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/time/rate"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/slot"
	"github.com/relay/relay/source/postgres/internal/wal"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/server"
)

// A route that polls may still have a slot. If the slot's record is marked as retired, the route drops the slot once nothing
// needs it. A slot without the mark stays, since `relay init` may have made it for a coming switch to the WAL.

// releaseWait is how long the server's process may take to end after the route has closed its stream.
const releaseWait = 2 * time.Second

func retireSlot(ctx context.Context, cfg *config.Config, route string) error {
	conn := server.New(cfg)
	defer conn.Close()
	return conn.Transact(ctx, func(batch *pgx.Batch) {
		batch.Queue(`UPDATE relay.slots SET plan = coalesce(plan, '{}') || '{"retired": true}' WHERE route = $1`, route)
	})
}

// keepSlot undoes retireSlot. Once it has returned, dropRetired has either dropped the slot or will leave it.
func keepSlot(ctx context.Context, conn *server.Conn, route string) error {
	return conn.Transact(ctx, func(batch *pgx.Batch) {
		batch.Queue("SELECT pg_advisory_xact_lock"+server.RouteLockKey, route)
		batch.Queue("UPDATE relay.slots SET plan = plan - 'retired' WHERE route = $1", route)
	})
}

// slotDropper wraps the polling reader of a route that has a retired slot. Its goroutine drops the slot once that is possible.
type slotDropper struct {
	relay.Reader
	config  *config.Config
	options relay.ReadOptions

	stop     context.CancelFunc
	running  sync.WaitGroup
	done     bool
	warnings rate.Sometimes
}

// openDroppingSlot opens a polling reader, and drops what the route has left from the WAL. A failure to drop never stops the route.
func openDroppingSlot(ctx context.Context, polling relay.Source, streaming *wal.Source, options relay.ReadOptions) (relay.Reader, error) {
	opened, err := polling.Open(ctx, options)
	if err != nil || options.Route == "" {
		return opened, err
	}
	d := &slotDropper{Reader: opened, config: streaming.Config, options: options, warnings: rate.Sometimes{Interval: 10 * time.Minute}}
	d.try(ctx)
	if d.done {
		return opened, nil
	}
	ctx, d.stop = context.WithCancel(context.WithoutCancel(ctx))
	d.running.Go(func() {
		for pause := time.Second; !d.done && backoff.Sleep(ctx, pause); pause = min(2*pause, 10*time.Second) {
			panics.Log(options.Log, "dropping a replication slot", func() { d.try(ctx) })
		}
	})
	return d, nil
}

func (d *slotDropper) try(ctx context.Context) {
	conn := server.New(d.config)
	defer conn.Close()
	var err error
	d.done, err = dropRetired(ctx, conn, d.options.Route, d.options.Log)
	if err != nil && ctx.Err() == nil {
		d.warnings.Do(func() {
			d.options.Log.Warn("cannot drop what the route used on the WAL; relay will try again", "reason", err)
		})
	}
}

// Close tries once more, because a drain may just have sent the parked event that needed the slot.
func (d *slotDropper) Close() {
	d.stop()
	d.running.Wait()
	d.Reader.Close()
	if !d.done {
		ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
		defer cancel()
		d.try(ctx)
	}
}

// retiredSQL finds a retired slot, with whether the route's checkpoint still needs it and whether a pin needs its publication.
// It reads relay.routes itself, because the slot must be dropped in the same transaction.
const retiredSQL = `
	SELECT slot, EXISTS (SELECT FROM relay.routes WHERE route = $1 AND position->>'kind' = '` + position.Kind + `'),
		EXISTS (SELECT FROM relay.slots WHERE starts_with(route, $1 || '@'))
	FROM relay.slots WHERE route = $1 AND plan ? 'retired'`

// dropRetired drops a route's retired slot, and then the publication, and reports whether nothing is left. The slot stays while
// it has the only copy of a parked event, and the publication while a saved checkpoint or a replay has a copy of the slot.
func dropRetired(ctx context.Context, conn *server.Conn, route string, log *slog.Logger) (done bool, err error) {
	var name string
	var inUse bool
	err = conn.QueryRow(ctx, retiredSQL, route).Scan(&name, &inUse, nil)
	if errors.Is(err, pgx.ErrNoRows) {
		return true, nil
	}
	if err != nil || inUse {
		return false, err
	}
	if needed, err := parkedNeedSlot(ctx, conn, route); err != nil || needed {
		return false, err
	}
	if err := conn.AwaitFreeSlot(ctx, name, releaseWait); err != nil {
		return false, err
	}
	var dropped, notOwner bool
	// The route's lock is taken for one transaction, because a polling route's URL may name a pooler.
	err = conn.Transact(ctx, func(batch *pgx.Batch) {
		batch.Queue("SELECT pg_advisory_xact_lock"+server.RouteLockKey, route)
		batch.Queue(`
			WITH retired (name, in_use, copied) AS MATERIALIZED (`+retiredSQL+`)
			SELECT count(pg_drop_replication_slot(slot_name)::text) > 0 FROM pg_replication_slots JOIN retired ON name = slot_name
			WHERE database = current_database() AND NOT in_use`, route).
			QueryRow(pgquery.Into(&dropped))
		batch.Queue(`
			WITH retired (name, in_use, copied) AS MATERIALIZED (`+retiredSQL+`), forgotten AS (
				DELETE FROM relay.slots USING retired WHERE route = $1 AND NOT in_use AND NOT copied RETURNING name
			), published AS (
				SELECT pubname, pg_has_role(pubowner, 'USAGE') AS owned FROM pg_publication JOIN forgotten ON name = pubname
			)
			SELECT EXISTS (SELECT FROM forgotten), EXISTS (SELECT FROM published WHERE NOT owned),
				set_config('relay.publication', coalesce((SELECT pubname::text FROM published WHERE owned), ''), true)`, route).
			QueryRow(pgquery.Into(&done, &notOwner, nil))
		batch.Queue(`DO $$ DECLARE name text := current_setting('relay.publication'); BEGIN
			IF name <> '' THEN
				EXECUTE format('DROP PUBLICATION IF EXISTS %I, %I', name, name || '` + slot.DeletesPublication("") + `');
			END IF;
		END $$`)
	})
	if err != nil {
		return false, fmt.Errorf("cannot drop slot %s, which the route no longer reads: %w", name, err)
	}
	if dropped {
		log.Info("dropped the replication slot, which polling does not need", "slot", name)
	}
	if notOwner {
		log.Info(fmt.Sprintf("publication %[1]s is no longer needed and keeps no WAL; "+
			"its owner can remove it with DROP PUBLICATION %[1]s", name))
	}
	return done, nil
}

// parkedNeedSlot reports whether the route has parked an event of the WAL that polling cannot find in the table.
// It asks the store and not the route, since the last attempt comes after the reader has closed.
func parkedNeedSlot(ctx context.Context, conn *server.Conn, route string) (needed bool, err error) {
	parked, err := conn.Slots.ParkedStubs(ctx, route)
	if err != nil {
		return false, err
	}
	var seqs []string
	for _, stub := range parked {
		if change, _ := position.ParseChangeRef(stub.Ref); change.Seq != "" {
			seqs = append(seqs, change.Seq)
		} else if position.SlotOf(stub.Ref) != "" {
			return true, nil
		}
	}
	if len(seqs) == 0 {
		return false, nil
	}
	table, err := conn.DescribeOutbox(ctx)
	if err != nil || !table.Pageable {
		return true, err
	}
	err = conn.QueryRow(ctx, `
		SELECT EXISTS (SELECT FROM unnest($1::text[]) parked (wanted)
			WHERE NOT EXISTS (SELECT FROM `+table.NormalizedSQL()+` WHERE seq = wanted::bigint))`, seqs).Scan(&needed)
	return needed, err
}
