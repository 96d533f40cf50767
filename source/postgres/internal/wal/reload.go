package wal

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// longestDecoding bounds the search for one event, during which the route retries no other.
const longestDecoding = 5 * time.Minute

var (
	errUncaptured = errors.New("the route no longer reads what it came from")
	errNotInSlot  = errors.New("it came through a replication slot that has been replaced or has passed it, or from another database")
)

// Reload is part of the adapter's features. The event keeps the stub's place in its aggregate.
func (s *Source) Reload(ctx context.Context, stub *relay.Event) (*relay.Event, error) {
	return s.FetchChange(ctx, stub, relay.ChangeOptions{})
}

// FetchChange is the feature of that name.
func (s *Source) FetchChange(ctx context.Context, stub *relay.Event, options relay.ChangeOptions) (event *relay.Event, err error) {
	if change, inWAL := parseRef[changeRef](stub.Ref(), changePrefix); inWAL {
		event, err = s.reloadChange(ctx, change, stub, options)
	} else if row, inTable := parseRef[rowRef](stub.Ref(), rowPrefix); inTable {
		event, err = s.reloadRow(ctx, row, stub, options)
	} else if s.Capture == Outbox {
		return outbox.Reload(ctx, s.Connection, s.spec(), s.Limits, stub)
	} else {
		err = errUncaptured
	}
	if err != nil {
		// An error would stop the whole route, and this holds back only the aggregate.
		event = new(*stub)
		event.SetFault(fmt.Errorf("it was too large, and cannot be read again: %w; if that cannot be cured, drop it with `relay parked skip`", err))
	}
	event.Sequence = stub.Sequence
	return event, ctx.Err()
}

// planOf returns what the route that reads a slot was last opened with.
func (s *Source) planOf(slot string) (plan, error) {
	if stored, opened := s.plans.Load(slot); opened {
		return stored.(plan), nil
	}
	return plan{}, errUncaptured
}

// reloadChange spares the server the decoding for as long as it would give the same stub.
func (s *Source) reloadChange(ctx context.Context, ref changeRef, stub *relay.Event, options relay.ChangeOptions) (*relay.Event, error) {
	inSlot, err := s.slotHas(ctx, ref, stub.Ref())
	if err != nil {
		return nil, err
	}
	if ref.Seq != "" && s.Capture == Outbox {
		if event, err := s.reloadBySeq(ctx, ref, *stub, inSlot); err != nil || !inSlot || !errors.Is(event.Err(), outbox.ErrDeleted) {
			return event, err
		}
	}
	if !inSlot {
		return nil, errNotInSlot
	}
	if ref.Settings == s.settings() {
		return stub, nil
	}
	ctx, cancel := context.WithTimeout(ctx, longestDecoding)
	defer cancel()
	known, err := s.planOf(ref.Slot)
	if err != nil {
		return nil, err
	}
	from := foothold{position: position{progress{LSN: ref.Commit, Skip: ref.Change}, known}, slot: ref.Slot}.excerpt()
	from.Stretch.End, from.Stretch.EndSkip = ref.Commit, ref.Change+1
	r, err := s.openStretch(ctx, from, options)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	for !r.atEnd() {
		batch, err := r.Next(ctx)
		if err != nil {
			return nil, err
		}
		for _, event := range batch.Events {
			if event.Mark != (place{commit: ref.Commit, index: ref.Index}).mark() || r.place.time.UnixMicro() != ref.Micros {
				continue
			}
			if ref.Settings = s.settings(); lacksCopy(event) {
				event.Fault.RefOrigin = stub.Fault.RefOrigin
				ref.attach(event)
			}
			return event, nil
		}
	}
	return nil, errUncaptured
}

// reloadBySeq lets an UPDATE repair the event.
func (s *Source) reloadBySeq(ctx context.Context, ref changeRef, stub relay.Event, inSlot bool) (*relay.Event, error) {
	stored := stub.Ref()
	stub.Fault = &relay.Fault{Err: stub.Fault.Err, Ref: ref.Seq, RefOrigin: stub.Fault.RefOrigin}
	event, err := outbox.Reload(ctx, s.Connection, s.spec(), s.Limits, &stub)
	switch {
	case err != nil || event.Fault == nil:
	case inSlot:
		ref.attach(event)
	default:
		event.Fault.Ref = stored
	}
	return event, err
}

// reloadRow reads the row as it is now.
func (s *Source) reloadRow(ctx context.Context, ref rowRef, stub *relay.Event, options relay.ChangeOptions) (*relay.Event, error) {
	known, err := s.planOf(ref.Slot)
	at := slices.IndexFunc(known.Tables, func(table storedTable) bool { return table.OID == ref.Table })
	if err != nil || at < 0 {
		return nil, errUncaptured
	}
	db := pgdb.New(s.Connection)
	defer db.Close()
	scanner := &changes.Scanner{Catalog: &changes.Catalog{DB: db, Timeout: s.Timeout}, Limits: s.Limits, Bytes: 1}
	listed, stored := s.Tables[at], known.Tables[at]
	table, err := scanner.Catalog.Table(ctx, listed.Name.SQL())
	if err != nil {
		return nil, err
	}
	if s.Capture == Changes {
		table = listed.pagedBy(table, stored)
	}
	if table.OID != ref.Table || pagedByHiddenKey(table) || !slices.Equal(table.Key, ref.Columns) || len(ref.Key) != len(ref.Columns) {
		return nil, fmt.Errorf("table %s or its primary key has been replaced", table.Name)
	}
	// A restore can give a table the OID that another one had.
	if s.Capture == Changes && ref.Database != known.Database && stub.AggregateType != stored.Name &&
		(ref.Database != "" || slices.ContainsFunc(known.Tables, func(other storedTable) bool { return other.Name == stub.AggregateType })) {
		return nil, fmt.Errorf("it came from table %s of another database", stub.AggregateType)
	}
	var described outbox.Table
	var chunk changes.Chunk
	selected := changes.Range{Keys: [][]string{ref.Key}}
	if s.Capture == Outbox {
		if described, err = outbox.Describe(ctx, db, s.spec(), s.Timeout); err != nil {
			return nil, err
		}
		scanner.Naming = described.Layout.Naming()
		chunk, err = scanner.Read(ctx, table, func(column string) bool { return !described.Layout.Sends(column) }, selected)
	} else {
		chunk, err = listed.readRows(ctx, scanner, table, stored, selected)
	}
	if err != nil {
		return nil, err
	}
	if table.IsByLocation() && chunk.Files != ref.Files {
		return nil, fmt.Errorf("table %s has no key and has been rewritten, so the row cannot be found", table.Name)
	}
	if len(chunk.Rows) == 0 {
		return nil, fmt.Errorf("row %.200q of %s has been deleted, or has another key now", ref.Key, table.Name)
	}
	var event *relay.Event
	if s.Capture == Outbox {
		fallback := func() (string, time.Time) { return stub.ID, stub.Time }
		event = newQueriedLayout(described, chunk.Layout.Columns).event(chunk.Rows[0], fallback, []byte(stub.Sequence), stub.Mark, s.Limits.EventSize)
		if difference := described.Difference(stub, event, described.KeyedRowOf(event, table.Key)); difference != "" {
			return nil, fmt.Errorf("row %.200q of %s %s, so it is not the parked event", ref.Key, table.Name, difference)
		}
	} else {
		change := rowchange.Change{Type: relay.ChangeSnapshot, After: chunk.Rows[0]}
		event = chunk.Layout.Event(change, s.Limits.EventSize)
		event.ID, event.Time = stub.ID, stub.Time
		event = s.appendChange(nil, event, chunk.Layout, change, place{commit: ref.At, record: ref.At}, options)[0]
	}
	if event.Fault != nil {
		event.Fault = &relay.Fault{Err: fmt.Errorf("row %.200q of %s: %w", ref.Key, table.Name, event.Err()), Ref: stub.Ref()}
	}
	return event, nil
}
