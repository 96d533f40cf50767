package wal

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/slot"
)

// Kind is the field "kind" of a WAL position.
const Kind = positionKind

// polled names the transactions that the slot has and that polling has already sent.
type polled struct {
	// Snapshot sees them, and their commits all start below Before.
	Snapshot string `json:"snapshot"`
	Before   lsn    `json:"before"`
}

// parse returns the zero snapshot for nil.
func (p *polled) parse() (outbox.Snapshot, error) {
	if p == nil {
		return outbox.Snapshot{}, nil
	}
	snapshot, err := outbox.ParseSnapshot(p.Snapshot)
	if err != nil {
		return snapshot, relay.Gapf("the checkpoint is damaged: %w", err)
	}
	return snapshot, nil
}

func (r *reader) wasPolled(begun place) bool {
	return r.at.Polled != nil && begun.commit < r.at.Polled.Before && r.polled.Sees(r.polled.Widen(begun.xid))
}

// PrepareSwitch gives a route that still polls a slot that can be read. It returns a snapshot that sees every
// transaction that the slot will not give. It is safe to repeat.
func (s *Source) PrepareSwitch(ctx context.Context, route string) (outbox.Snapshot, error) {
	if err := s.dropUnreadableSlot(ctx, route); err != nil {
		return outbox.Snapshot{}, err
	}
	db := pgdb.New(s.Connection)
	defer db.Close()
	found, err := s.checkAll(ctx, db)
	if err != nil {
		return outbox.Snapshot{}, err
	}
	made, err := s.recordedBirth(ctx, db, route)
	if err == nil && made.slot == "" {
		if err = s.publishOutbox(ctx, db, route); err == nil {
			made, err = s.ensureSlot(ctx, db, route, found)
		}
	}
	// If the config goes back to polling before the switch is over, the slot is to be dropped. That may be why ctx has ended.
	retiring, cancel := context.WithTimeout(context.WithoutCancel(ctx), releaseWait)
	defer cancel()
	if err = cmp.Or(err, retire(retiring, db, s.Timeout, route)); err != nil {
		return outbox.Snapshot{}, err
	}
	// The commit makes the next snapshot's xmax higher than the slot's.
	if _, err := mark(ctx, db, s.Timeout); err != nil {
		return outbox.Snapshot{}, err
	}
	now, err := s.currentSnapshot(ctx, db)
	before, damaged := outbox.ParseSnapshot(made.snapshot)
	if err = cmp.Or(err, damaged); err == nil && !now.Covers(before) {
		err = errors.New("a transaction that is older than the slot is not visible yet")
	}
	return now, err
}

func (s *Source) currentSnapshot(ctx context.Context, db *pgdb.DB) (outbox.Snapshot, error) {
	var text string
	err := db.Do(ctx, s.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, "SELECT pg_current_snapshot()::text").Scan(&text)
	})
	if err != nil {
		return outbox.Snapshot{}, err
	}
	return outbox.ParseSnapshot(text)
}

// publishOutbox changes nothing if the publication is right, because only its owner may change it.
func (s *Source) publishOutbox(ctx context.Context, db *pgdb.DB, route string) error {
	if _, err := s.survey(ctx, db, route); !needsRepair(err) {
		return err
	}
	if err := pgdb.Migrate(ctx, s.Connection, s.publicationSQL(route, true)); err != nil {
		return fmt.Errorf("cannot publish the outbox for the switch to the WAL; run `relay init`: %w", err)
	}
	return nil
}

func needsRepair(err error) bool {
	return errors.Is(err, relay.ErrGap) || err != nil && relay.ResultOf(err).Outcome == relay.Misconfigured
}

// ReclaimSlot is for a route that still polls. It keeps the route's slot from being dropped if the
// slot can be read, and otherwise removes it, so that a new one can be made. The table has the route's events.
func (s *Source) ReclaimSlot(ctx context.Context, route string) error {
	db := pgdb.New(s.Connection)
	defer db.Close()
	if err := keepSlot(ctx, db, s.Timeout, route); err != nil {
		return err
	}
	return s.dropUnreadableSlot(ctx, route)
}

func (s *Source) dropUnreadableSlot(ctx context.Context, route string) error {
	locked, db := pgdb.New(s.Connection), pgdb.New(s.Connection)
	defer locked.Close()
	defer db.Close()
	// A server that is too old for the WAL also has no timeout that would take the lock from a frozen process.
	if found, err := s.describeServer(ctx, db); err != nil || found.version < oldestVersion {
		return cmp.Or(err, found.refusal())
	}
	return s.withRoute(ctx, locked, route, func(ctx context.Context, conn *pgx.Conn, made birth) error {
		// Another instance may have finished the switch since the caller looked.
		if reads, err := checkpointIsInWAL(ctx, conn, route); err != nil || reads {
			return err
		}
		if made.slot != "" {
			if _, _, err := s.slotStart(ctx, db, made); !needsRepair(err) {
				return err
			}
		}
		_, err := s.Drop(ctx, conn, cmp.Or(made.slot, s.Name(route)))
		if err == nil {
			_, err = conn.Exec(ctx, "DELETE FROM relay.slots WHERE route = $1", route)
		}
		return err
	})
}

func checkpointIsInWAL(ctx context.Context, conn *pgx.Conn, route string) (inWAL bool, err error) {
	err = conn.QueryRow(ctx, "SELECT EXISTS (SELECT FROM relay.routes WHERE route = $1 AND position->>'kind' = $2)", route, positionKind).Scan(&inWAL)
	return inWAL, err
}

// slotStart returns the first position that a recorded slot can give, if the slot and its publication are intact.
func (s *Source) slotStart(ctx context.Context, db *pgdb.DB, made birth) (position, slot.State, error) {
	state, err := s.readSlot(ctx, db, made.slot)
	if err == nil {
		err = slotGap(made.slot, state)
	}
	if err == nil && cmp.Or(made.plan.Capture, Outbox) != Outbox {
		err = relay.Gapf("slot %s was made for capture %s", made.slot, made.plan.Capture)
	}
	at := position{progress{LSN: lsn(state.Confirmed)}, plan{
		Kind: positionKind, Version: positionVersion, Capture: Outbox,
		Slot: made.slot, Publication: cmp.Or(made.publication, made.plan.Publication), PublicationRow: made.plan.PublicationRow, Tables: made.plan.Tables,
	}}
	if err == nil {
		err = s.adoptTables(ctx, db, &at, relay.Latest, false)
	}
	return at, state, err
}

// PositionAfter returns the position that follows the rows that sent.Old sees. That snapshot must cover PrepareSwitch's.
func (s *Source) PositionAfter(ctx context.Context, route string, sent outbox.Cut) (relay.Position, error) {
	db := pgdb.New(s.Connection)
	defer db.Close()
	if err := keepSlot(ctx, db, s.Timeout, route); err != nil {
		return "", err
	}
	made, err := s.recordedBirth(ctx, db, route)
	if err != nil {
		return "", err
	}
	at, state, err := s.slotStart(ctx, db, made)
	if needsRepair(err) {
		// This is no gap, because the checkpoint is still polling's. The next attempt makes a new slot.
		return "", fmt.Errorf("the slot or publication of %s was changed during the switch", route)
	} else if err != nil {
		return "", err
	}
	if state.Reader != 0 {
		return "", fmt.Errorf("slot %s is still in use by the server's process %d", made.slot, state.Reader)
	}
	if before, err := outbox.ParseSnapshot(made.snapshot); err != nil {
		return "", err
	} else if old, err := outbox.ParseSnapshot(sent.Old); err != nil || !old.Covers(before) {
		return "", cmp.Or(err, fmt.Errorf("slot %s was replaced during the switch", made.slot))
	}
	found, err := s.describeServer(ctx, db)
	if err != nil {
		return "", err
	}
	at.Database, at.Timeline, at.Floor = found.database, found.timeline, sent.Floor
	table, err := outbox.Describe(ctx, db, s.spec(), s.Timeout)
	if err != nil {
		return "", err
	}
	if table.Pageable {
		at.Origin, at.Old = table.Origin, sent.Old
	}
	at.Polled = &polled{Snapshot: sent.Old}
	at.Polled.Before, err = mark(ctx, db, s.Timeout)
	return at.encode(), err
}
