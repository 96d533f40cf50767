package wal

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/slot"
)

// UseDebeziumEnvelope must come before any reading. The name stands in for an unset TopicPrefix.
func (s *Source) UseDebeziumEnvelope(name string) {
	s.envelope = &changes.Envelope{Prefix: cmp.Or(s.TopicPrefix, name), Database: cmp.Or(s.Connection.Database, s.Connection.User)}
}

// OutboxColumns is outbox.Retention's.
func (s *Source) OutboxColumns(ctx context.Context) (relay.OutboxColumns, error) {
	if s.Capture != Outbox {
		return format.UsualColumns, nil
	}
	return s.retention().OutboxColumns(ctx)
}

// appendChange takes a stamped event, so its id is the same in every format. A tombstone takes the next place.
func (s *Source) appendChange(events []*relay.Event, event *relay.Event, layout *changes.Layout, change changes.Change, at place) []*relay.Event {
	if events = append(events, event); s.envelope == nil {
		return events
	}
	if event.Fault == nil {
		s.envelope.Wrap(event, layout, change, changes.Origin{Commit: uint64(at.commit), Record: uint64(at.record), XID: at.xid})
	}
	// A tombstone removes a key, so a table without one has none.
	if change.Type != changes.Delete || layout.Keyless {
		return events
	}
	// A delete that is only too large may yet be sent, so its tombstone waits behind it.
	if _, unkeyed := layout.ID(change.Before); unkeyed != nil {
		return events
	}
	return append(events, at.plus(1).stamp(&relay.Event{
		AggregateType: event.AggregateType, AggregateID: event.AggregateID, Type: changes.Tombstone, Headers: layout.DebeziumHeaders(change),
	}))
}

// takeOver returns the position from which the other slot's reader would go on. The route reads from there through
// its own slot, since a copy of the other would hold changes that are older than the route's publication.
func (s *Source) takeOver(ctx context.Context, db *pgdb.DB, own birth) (lsn, error) {
	if err := s.refuseLateTables(ctx, db, own); err != nil {
		return 0, err
	}
	var other slot.State
	err := db.Do(ctx, s.Timeout, func(ctx context.Context, conn *pgx.Conn) (err error) {
		other, err = slot.Read(ctx, conn, s.TakeOver)
		return err
	})
	switch at := lsn(other.Confirmed); {
	case err != nil:
		return 0, err
	case !other.Exists:
		err = fmt.Errorf("this database has no slot %s to take over from; correct take_over, or remove it if the cut-over is done", s.TakeOver)
	case at < own.lsn:
		err = fmt.Errorf("slot %s is at %s and the route's own begins at %s, so taking over would lose what lies between; "+
			"let Debezium run until its slot's confirmed_flush_lsn has passed that, which takes a write to a table that it captures, and then stop it", s.TakeOver, at, own.lsn)
	case other.Reader != 0:
		err = fmt.Errorf("slot %s is still being read, by the server's process %d; stop Debezium's connector, and the route takes over", s.TakeOver, other.Reader)
	default:
		return at, nil
	}
	return 0, relay.Misconfigured.Wrap(err)
}

// refuseLateTables finds a table that may have been published only after the other slot's position, and would get no snapshot.
func (s *Source) refuseLateTables(ctx context.Context, db *pgdb.DB, own birth) error {
	if s.Capture != Changes || own.plan.Capture != Changes {
		return nil
	}
	found, err := s.readPublication(ctx, db, own.slot)
	if err != nil {
		return err
	}
	for i, listed := range s.Tables {
		if !slices.ContainsFunc(own.plan.Tables, func(table storedTable) bool { return table.OID == found.tables[i] }) {
			return relay.Misconfigured.Wrap(fmt.Errorf("table %s was added after the route's slot was made, so taking over could lose its changes; "+
				"run `relay teardown ROUTE --yes` and `relay init`, and let Debezium pass the new slot", listed.label()))
		}
	}
	return nil
}
