package wal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/stubref"
	"github.com/relay/relay/source/postgres/internal/wal/capture"
	"github.com/relay/relay/source/postgres/internal/wal/columns"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/publication"
	"github.com/relay/relay/source/postgres/internal/wal/reader"
	"github.com/relay/relay/source/postgres/internal/wal/server"
)

// maxDecodingTime bounds the search for one event, during which the route retries no other.
const maxDecodingTime = 5 * time.Minute

var (
	errUncaptured = errors.New("the route no longer reads what it came from")
	errNotInSlot  = errors.New("it came through a replication slot that has been replaced or has passed it, or from another database")
)

// Fetch is relay.SourceFeatures'. It needs no open reader. The event keeps the stub's sequence.
func (s *Source) Fetch(ctx context.Context, stub *relay.Event) (*relay.Event, error) {
	return s.fetchChange(ctx, stub, relay.ChangeOptions{})
}

// fetcher reads one parked stub's event again.
type fetcher struct {
	config  *config.Config
	conn    *server.Conn
	readers *reader.Opener
	stub    *relay.Event
	form    relay.ChangeOptions
}

func (s *Source) fetchChange(ctx context.Context, stub *relay.Event, form relay.ChangeOptions) (event *relay.Event, err error) {
	cfg := s.Config
	conn := server.New(cfg)
	defer conn.Close()
	f := fetcher{config: cfg, conn: conn, readers: s.Readers, stub: stub, form: form}
	change, inWAL := position.ParseChangeRef(stub.Ref())
	row, inTable := position.ParseRowRef(stub.Ref())
	switch {
	case inWAL:
		event, err = f.fromWAL(ctx, change)
	case inTable:
		event, err = f.fromTable(ctx, row)
	case cfg.Capture == config.Outbox:
		return cfg.OutboxTable().Fetch(ctx, stub)
	default:
		err = errUncaptured
	}
	if err != nil {
		// An error would stop the whole route, and a stub holds back only its aggregate.
		event = new(*stub)
		event.SetFault(fmt.Errorf("it was too large, and cannot be read again: %w; "+
			"if that cannot be fixed, drop it with `relay parked skip`", err))
	}
	event.Sequence = stub.Sequence
	return event, ctx.Err()
}

// HasSlotOf reports whether a stub came through a slot that can still be read.
func (s *Source) HasSlotOf(ctx context.Context, stub *relay.Event) bool {
	name := position.SlotOf(stub.Ref())
	if name == "" {
		return false
	}
	conn := server.New(s.Config)
	defer conn.Close()
	_, err := planOf(ctx, conn, name)
	return err == nil
}

// planOf returns the plan by which a slot's events are read under the present config. It starts from the checkpoint
// of the slot's owner: a route, a saved checkpoint or a replay. If the owner has none in the WAL, it starts from the slot's record.
func planOf(ctx context.Context, conn *server.Conn, slotName string) (plan position.Plan, err error) {
	record, err := conn.RecordOfSlot(ctx, slotName)
	if err != nil || record.Slot == "" {
		return plan, cmp.Or(err, errUncaptured)
	}
	info, err := conn.Info(ctx)
	if err != nil {
		return plan, err
	}
	at, err := conn.StoredPosition(ctx, record.Route)
	if err != nil {
		return plan, err
	}
	// A later change to the publication's options does not affect an event that is in the slot already.
	at.PublicationRow = position.PublicationRow{}
	record.Plan.PublicationRow = position.PublicationRow{}
	switch {
	case at.Kind == "":
		at, _, err = publication.SlotStart(ctx, conn, record)
	case at.Database != info.Database || at.Capture != conn.Config.Capture:
		err = errUncaptured
	default:
		err = publication.Sync(ctx, conn, &at)
	}
	at.Database = info.Database
	at.Timeline = info.Timeline
	return at.Plan, err
}

// slotHas reports whether the slot that a stub's Ref names still has its event.
func (f fetcher) slotHas(ctx context.Context, ref position.ChangeRef) (bool, error) {
	info, err := f.conn.Info(ctx)
	if err != nil || ref.Database != "" && ref.Database != info.Database {
		return false, err
	}
	found, err := f.conn.Slot(ctx, ref.Slot)
	if err != nil || !found.Exists || ref.Commit < found.Confirmed || ref.Commit > info.Flushed {
		return false, err
	}
	record, err := f.conn.RecordOfSlot(ctx, ref.Slot)
	if err != nil || record.ParkedBefore == 0 {
		return err == nil, err
	}
	parked, err := f.conn.Slots.ParkedStubs(ctx, record.Route)
	ofEarlierSlot := func(other relay.ParkedStub) bool {
		return other.Ref == f.stub.Ref() && other.Ordinal <= record.ParkedBefore
	}
	return !slices.ContainsFunc(parked, ofEarlierSlot), err
}

// fromWAL reads the event from the outbox if that has its row, so that an UPDATE can repair it, and otherwise from the slot.
func (f fetcher) fromWAL(ctx context.Context, ref position.ChangeRef) (*relay.Event, error) {
	inSlot, err := f.slotHas(ctx, ref)
	if err != nil {
		return nil, err
	}
	if ref.Seq != "" && f.config.Capture == config.Outbox {
		f.conn.Close() // The next call makes a connection of its own.
		if event, err := f.bySeq(ctx, ref, inSlot); err != nil || !inSlot || !errors.Is(event.Err(), stubref.ErrDeleted) {
			return event, err
		}
	}
	if !inSlot {
		return nil, errNotInSlot
	}
	if ref.Settings == f.config.Fingerprint() {
		return f.stub, nil // Decoding the change again would give the same stub.
	}
	plan, err := planOf(ctx, f.conn, ref.Slot)
	if err != nil {
		return nil, err
	}
	f.conn.Close()
	event, err := f.decodeAgain(ctx, ref, plan)
	if err == nil && position.LacksCopy(event) {
		event.Fault.RefOrigin = f.stub.Fault.RefOrigin
		ref.Settings = f.config.Fingerprint()
		ref.Attach(event)
	}
	return event, err
}

func (f fetcher) bySeq(ctx context.Context, ref position.ChangeRef, inSlot bool) (*relay.Event, error) {
	bySeq := *f.stub
	bySeq.Fault = &relay.Fault{Err: f.stub.Fault.Err, Ref: ref.Seq, RefOrigin: f.stub.Fault.RefOrigin}
	event, err := f.config.OutboxTable().Fetch(ctx, &bySeq)
	switch {
	case err != nil || event.Fault == nil:
	case inSlot:
		ref.Attach(event)
	default:
		event.Fault.Ref = f.stub.Ref()
	}
	return event, err
}

// decodeAgain reads one change through a copy of its slot.
func (f fetcher) decodeAgain(ctx context.Context, ref position.ChangeRef, plan position.Plan) (*relay.Event, error) {
	ctx, cancel := context.WithTimeout(ctx, maxDecodingTime)
	defer cancel()
	change := position.Position{Progress: position.Progress{LSN: ref.Commit, Skip: ref.Change}, Plan: plan}
	from := change.RangeFrom(ref.Slot)
	from.Range.End = ref.Commit
	from.Range.EndSkip = ref.Change + 1
	r, err := f.readers.Inspect(ctx, from, f.form)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	var sameCommit bool
	r.OnBegin(func(at position.Place) { sameCommit = at.Time.UnixMicro() == ref.Micros })
	mark := position.Place{Commit: ref.Commit, Index: ref.Index}.Mark()
	for !r.AtEnd() {
		batch, err := r.Next(ctx)
		if err != nil {
			return nil, err
		}
		if i := slices.IndexFunc(batch.Events, func(event *relay.Event) bool { return event.Mark == mark }); i >= 0 && sameCommit {
			return batch.Events[i], nil
		}
	}
	return nil, errUncaptured
}

// fromTable reads a row as it is now.
func (f fetcher) fromTable(ctx context.Context, ref position.RowRef) (*relay.Event, error) {
	plan, err := planOf(ctx, f.conn, ref.Slot)
	if err != nil {
		return nil, err
	}
	index := plan.Tables.IndexOfOID(ref.Table)
	if index < 0 {
		return nil, errUncaptured
	}
	scanner := &changes.Scanner{Catalog: f.conn.NewCatalog(), Limits: f.config.Limits, Bytes: 1}
	today, err := scanner.Catalog.Table(ctx, f.config.Tables[index].Name.SQL())
	if err != nil {
		return nil, err
	}
	paged := columns.PagedTable{Table: today}
	if f.config.Capture == config.Changes {
		paged = columns.Paged(f.config.Tables[index], today, plan.Tables[index])
	}
	if today.OID != ref.Table || paged.KeyIsHidden() || !slices.Equal(paged.Table.Key, ref.Columns) || len(ref.Key) != len(ref.Columns) {
		return nil, fmt.Errorf("table %s or its primary key has been replaced", today.Name)
	}
	var event *relay.Event
	switch {
	case f.config.Capture == config.Outbox:
		event, err = f.outboxRow(ctx, scanner, today, ref)
	case isOfAnotherDatabase(ref, f.stub.AggregateType, plan, index):
		err = fmt.Errorf("it came from table %s of another database", f.stub.AggregateType)
	default:
		event, err = f.capturedRow(ctx, scanner, paged, ref)
	}
	if err == nil && event.Fault != nil {
		event.SetFault(fmt.Errorf("row %.200q of %s: %w", ref.Key, today.Name, event.Err()))
		event.Fault.Ref = f.stub.Ref()
	}
	return event, err
}

// isOfAnotherDatabase detects that a restore has given the plan's table at an index the OID that the stub's table had.
func isOfAnotherDatabase(ref position.RowRef, tableName string, plan position.Plan, index int) bool {
	if ref.Database == plan.Database || tableName == plan.Tables[index].Name {
		return false
	}
	return ref.Database != "" || slices.ContainsFunc(plan.Tables, func(other position.Table) bool { return other.Name == tableName })
}

func deletedError(ref position.RowRef, table changes.Table) error {
	return fmt.Errorf("row %.200q of %s has been deleted, or has another key now", ref.Key, table.Name)
}

func (f fetcher) outboxRow(ctx context.Context, scanner *changes.Scanner, table changes.Table, ref position.RowRef) (*relay.Event, error) {
	described, err := f.conn.DescribeOutbox(ctx)
	if err != nil {
		return nil, err
	}
	chunk, layout, err := capture.ReadOutboxChunk(ctx, scanner, described, table, changes.Range{Keys: [][]string{ref.Key}})
	if err != nil || len(chunk.Rows) == 0 {
		return nil, cmp.Or(err, deletedError(ref, table))
	}
	fallback := func() (string, time.Time) { return f.stub.ID, f.stub.Time }
	event := layout.Event(chunk.Rows[0], fallback, []byte(f.stub.Sequence), f.stub.Mark, f.config.Limits.EventSize)
	if difference := stubref.DifferenceByKey(described, f.stub, event, table.Key); difference != "" {
		return nil, fmt.Errorf("row %.200q of %s %s, so it is not the parked event", ref.Key, table.Name, difference)
	}
	return event, nil
}

func (f fetcher) capturedRow(
	ctx context.Context, scanner *changes.Scanner, paged columns.PagedTable, ref position.RowRef,
) (*relay.Event, error) {
	chunk, err := paged.Read(ctx, scanner, changes.Range{Keys: [][]string{ref.Key}})
	switch {
	case err != nil:
		return nil, err
	case paged.Table.IsByLocation() && chunk.Files != ref.Files:
		return nil, fmt.Errorf("table %s has no key and has been rewritten, so the row cannot be found", paged.Table.Name)
	case len(chunk.Rows) == 0:
		return nil, deletedError(ref, paged.Table)
	}
	change := rowchange.Change{Type: relay.ChangeSnapshot, After: chunk.Rows[0]}
	event := chunk.Layout.Event(change, f.config.Limits.EventSize)
	event.ID = f.stub.ID
	event.Time = f.stub.Time
	if f.form.Typed {
		chunk.Layout.Typed(event, change, position.Place{Commit: ref.At, Record: ref.At}.ChangeSource(f.config, f.form))
	}
	return event, nil
}
