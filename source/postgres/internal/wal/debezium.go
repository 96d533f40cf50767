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
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/slot"
)

// OutboxColumns is outbox.Retention's.
func (s *Source) OutboxColumns(ctx context.Context) (relay.OutboxColumns, error) {
	if s.Capture != Outbox {
		return format.UsualColumns, nil
	}
	return s.retention().OutboxColumns(ctx)
}

// appendChange appends a stamped event in the form that the options ask for, so its id is the same in every form.
// A tombstone takes the next place.
func (s *Source) appendChange(
	events []*relay.Event, event *relay.Event, layout *rowchange.Layout, change rowchange.Change, at place, options relay.ChangeOptions,
) []*relay.Event {
	events = append(events, event)
	if !options.Typed {
		return events
	}
	layout.Typed(event, change, relay.ChangeSource{
		Connector:   "postgresql",
		Name:        cmp.Or(s.TopicPrefix, options.Pipeline),
		Database:    cmp.Or(s.Connection.Database, s.Connection.User),
		Commit:      uint64(at.commit),
		Record:      uint64(at.record),
		Transaction: uint64(at.xid),
	})
	if tombstone := layout.Tombstone(change); tombstone != nil {
		events = append(events, at.plus(1).stamp(tombstone))
	}
	return events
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
