package switching

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/mvcc"
	"github.com/relay/relay/source/postgres/internal/poll"
	"github.com/relay/relay/source/postgres/internal/rowset"
	"github.com/relay/relay/source/postgres/internal/wal"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/publication"
	"github.com/relay/relay/source/postgres/internal/wal/reader"
	"github.com/relay/relay/source/postgres/internal/wal/server"
	"github.com/relay/relay/source/postgres/internal/wal/setup"
)

// walToPolling reads the WAL for a route that is about to poll, and works out a snapshot that sees exactly what it has returned.
//
// It reads in rounds. Each takes a snapshot, emits a watermark and streams past the watermark. The route has
// then been given the transactions that the snapshot sees, and those others that came through the stream.
type walToPolling struct {
	wal  *reader.Reader
	poll *poll.Source
	// inRound is set until the reader has passed the round's watermark.
	inRound bool
	visible mvcc.Snapshot
	// streamed lists the transactions that came through the stream and that visible does not see.
	streamed []uint64
}

func (s *Source) openWALBeforePolling(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	options.Until = ""
	if options.Route == "" {
		return s.types.WAL.Open(ctx, options)
	}
	// A table that cannot be polled halts the route now, while a return to the WAL is only an edit of the config.
	if _, err := s.types.Poll.End(ctx); err != nil {
		return nil, err
	}
	// If the WAL has a gap, the slot is to be dropped after the reset.
	if err := retireSlot(ctx, s.types.WAL.Config, options.Route); err != nil {
		return nil, err
	}
	opened, err := s.types.WAL.Readers.OpenLive(ctx, options)
	if err != nil {
		return nil, explain("the WAL", err)
	}
	r := &walToPolling{wal: opened, poll: s.types.Poll}
	opened.OnBegin(func(at position.Place) {
		if xid := r.visible.Widen(at.XID); !r.visible.Sees(xid) {
			r.streamed = append(r.streamed, xid)
		}
	})
	options.Log.Info("switching from the WAL to polling; the route reads its slot until it has caught up")
	return r, nil
}

// Next implements relay.Reader.
func (r *walToPolling) Next(ctx context.Context) (relay.Batch, error) {
	if !r.inRound {
		if err := r.beginRound(ctx); err != nil {
			return relay.Batch{}, explain("the WAL", err)
		}
	}
	batch, err := r.wal.Next(ctx)
	r.inRound = !r.wal.Paused()
	return batch, explain("the WAL", err)
}

func (r *walToPolling) beginRound(ctx context.Context) (err error) {
	conn := r.wal.Conn()
	// A commit that waits for a synchronous standby is streamed before it is visible. This one waits behind any that was streamed so far.
	if _, err := conn.EmitWatermark(ctx); err != nil {
		return err
	}
	if r.visible, err = conn.CurrentSnapshot(ctx); err != nil {
		return err
	}
	r.streamed = slices.DeleteFunc(r.streamed, r.visible.Sees)
	end, err := conn.EmitWatermark(ctx)
	r.wal.PauseAt(end)
	return err
}

// CanSwitch implements relay.Switcher. It reports whether the last batch ended a round.
func (r *walToPolling) CanSwitch() bool { return r.wal.Paused() }

// Switch implements relay.Switcher. It waits until queries see all that was sent.
func (r *walToPolling) Switch(ctx context.Context) (relay.Position, error) {
	conn := r.wal.Conn()
	at := r.wal.Position()
	sent := r.visible
	// Retention goes by the position's snapshot, which may be the later one. Polling would take the pruned rows for a gap.
	if old, err := mvcc.ParseSnapshot(at.Old); err == nil {
		sent = sent.Union(old)
	}
	sent = sent.With(r.streamed)
	deadline := time.Now().Add(conn.Timeout)
	for {
		now, err := conn.CurrentSnapshot(ctx)
		if err != nil {
			return "", err
		}
		if now.Covers(sent) {
			return r.poll.PositionAt(ctx, rowset.Boundary{Old: sent.String(), Floor: at.Floor})
		}
		if time.Now().After(deadline) || !backoff.Sleep(ctx, 10*time.Millisecond) {
			return "", errors.New("a transaction that was sent is not visible yet; look for a commit that waits for a synchronous standby")
		}
	}
}

// Commit implements relay.Reader.
func (r *walToPolling) Commit(committed relay.Committed) { r.wal.Commit(committed) }

// Features implements relay.Reader.
func (r *walToPolling) Features() relay.ReaderFeatures { return relay.ReaderFeatures{Switcher: r} }

// Close implements relay.Reader.
func (r *walToPolling) Close() { r.wal.Close() }

// slotOrigin is for a polling route with no checkpoint. If `relay init` made it a slot for this outbox, the route must be
// sent every event since then. slotOrigin returns the slot's first position if the slot can be read, and otherwise the
// boundary among the rows at which the slot was made. It returns neither for a route with no such slot.
func slotOrigin(
	ctx context.Context, source *wal.Source, route string, point relay.Point,
) (_ relay.Position, boundary rowset.Boundary, _ error) {
	conn := server.New(source.Config)
	defer conn.Close()
	record, err := conn.Record(ctx, route)
	// A user who only polls may have no privilege on relay.slots.
	if code := pgdb.Code(err); code == "42501" || code == "42P01" {
		return "", boundary, nil
	}
	if err != nil || record.Slot == "" || cmp.Or(record.Plan.Capture, config.Outbox) != config.Outbox {
		return "", boundary, err
	}
	published, err := publication.Read(ctx, conn, record.Slot)
	if err != nil {
		return "", boundary, err
	}
	tables := record.Plan.Tables
	if len(tables) > 0 && tables[0].OID != published.Tables[0] && tables[0].Name != conn.Config.Tables[0].Label() {
		return "", boundary, nil
	}
	first, err := setup.Start(ctx, conn, route, point)
	if err == nil {
		_, _, err = publication.SlotStart(ctx, conn, record)
	}
	if err != nil && !publication.NeedsRepair(err) {
		return "", boundary, err
	}
	// The polling config's URL may name a pooler.
	if err == nil && conn.TryReplicating(ctx) == nil {
		return first, boundary, nil
	}
	boundary, err = boundaryOfSlot(ctx, conn, record)
	return "", boundary, errors.Join(err, retireSlot(ctx, source.Config, route))
}

// boundaryOfSlot returns the boundary among the outbox's rows at which a slot was made.
func boundaryOfSlot(ctx context.Context, conn *server.Conn, record server.SlotRecord) (rowset.Boundary, error) {
	// Only a commit raises the xmax of the server's snapshots to the slot's.
	if _, err := conn.NewXID(ctx); err != nil {
		return rowset.Boundary{}, err
	}
	now, err := conn.CurrentSnapshot(ctx)
	if err != nil {
		return rowset.Boundary{}, err
	}
	// A snapshot that is ahead of the server's came from another cluster, so only the whole table is sure to have every event.
	if !mvcc.Covers(now.String(), record.Snapshot) {
		return rowset.Boundary{New: now.String()}, nil
	}
	return rowset.Boundary{Old: record.Snapshot, Floor: record.Plan.Floor}, nil
}
