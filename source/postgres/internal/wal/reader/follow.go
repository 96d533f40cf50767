package reader

import (
	"context"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
	"github.com/relay/relay/source/postgres/internal/stubref"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/stream"
)

// quietWait is how long the reader sleeps on a stream on which nothing happens, where waking up is all that a route costs.
const quietWait = time.Second

var ignoredMetric = relay.Metric{
	Name: "relay_wal_ignored_messages_total", Help: "Logical messages that were not sent because they were not transactional.",
}

// batch collects the events of one call of follow.
type batch struct {
	events []*relay.Event
	bytes  int
	full   bool
}

// follow returns the events that have arrived. If there are none, it waits for
// stream.IdleWait, so that the commits of other tables do not each cost a batch.
func (r *Reader) follow(ctx context.Context) ([]*relay.Event, error) {
	var b batch
	quiet := r.idle && r.caughtUp && r.mode == live && r.until == 0 && r.pauseAt == 0 && r.at.Scan == nil
	began := time.Now()
	for !b.full && !r.AtEnd() && !r.Paused() {
		item, err := r.stream.Peek(ctx)
		switch {
		case err != nil:
		case item != nil:
			quiet = false
			if err := r.apply(ctx, item, &b); err != nil {
				return nil, err
			}
		case len(b.events) > 0 || r.reachedUntil() || time.Since(began) >= stream.IdleWait:
			r.idle = len(b.events) == 0
			return b.events, nil
		case quiet:
			// A wait that runs out asks the server for a reply, which needs the rest of the timeout.
			err = r.stream.Link.Await(ctx, min(quietWait, r.conn.Timeout/8))
		default:
			err = r.stream.Fill(ctx)
		}
		if err != nil {
			return nil, stream.Explain(r.at.Slot, err)
		}
	}
	return b.events, nil
}

// apply either consumes the stream's next item, or ends the batch and leaves the item for a later one.
func (r *Reader) apply(ctx context.Context, item *stream.Item, b *batch) (err error) {
	switch message := item.Message; {
	case message == nil:
		if r.stream.InTransaction() {
			break // The keepalive's LSN may be past changes that have yet to arrive.
		}
		if r.mergeInterrupts(position.Place{Commit: item.End}, nil, b) {
			return nil
		}
		r.at.Advance(item.End)
	case message.Kind == pgoutput.Delete && r.outbox != nil:
		r.outbox.NoteDelete(message, r.stream.Place())
	case stream.IsChange(message):
		return r.applyChange(ctx, message, b)
	case message.Kind == pgoutput.Begin:
		if r.mergeInterrupts(r.stream.Place(), nil, b) {
			return nil
		}
		r.begin(r.stream.Place())
	case message.Kind == pgoutput.Commit:
		r.at.Advance(position.LSN(message.LSN))
	case message.Kind == pgoutput.Type:
		r.typeNames[message.TypeName.OID] = message.TypeName
	case message.Kind == pgoutput.Describe:
		err = r.decoder.Describe(ctx, message.Relation, r.stream.Place())
	case message.Kind == pgoutput.Logical && r.config.Capture == config.Messages && string(message.Prefix) == r.config.Prefix:
		r.options.Report(ignoredMetric, 1)
	}
	r.stream.Consume()
	return err
}

// mergeInterrupts ends the batch if a merge has rows to send before a place, and reports whether it did.
func (r *Reader) mergeInterrupts(at position.Place, change *pgoutput.Message, b *batch) bool {
	if !r.at.Merging() || !r.backfill.Interrupts(at, change) {
		return false
	}
	b.full = true
	return true
}

func (r *Reader) begin(at position.Place) {
	r.inPolled = r.at.Polled != nil && at.Commit < r.at.Polled.Before && r.polled.Sees(r.polled.Widen(at.XID))
	r.pastRange = r.at.Range.Excludes(at)
	if r.onBegin != nil && !r.inPolled && !r.pastRange {
		r.onBegin(at)
	}
}

func (r *Reader) applyChange(ctx context.Context, change *pgoutput.Message, b *batch) error {
	at := r.stream.Place()
	if r.inPolled || r.at.Passed(at) {
		r.stream.Consume()
		return nil
	}
	if r.mergeInterrupts(at, change, b) {
		return nil
	}
	if r.at.Scan != nil && r.snapshot.Awaits(change) {
		// A chunk is a batch of its own.
		b.full = true
		if len(b.events) == 0 {
			b.events = r.snapshot.FinishChunk(at)
			r.at.Scan = r.snapshot.Progress()
			r.passChange()
		}
		return nil
	}
	events, err := r.decoder.Decode(ctx, b.events, change, at)
	if err != nil {
		return err
	}
	added := events[len(b.events):]
	for _, event := range added {
		b.bytes += event.Footprint()
	}
	if len(b.events) > 0 && b.bytes > r.options.BatchBytes {
		b.full = true
		return nil
	}
	for _, event := range added {
		if event.Fault != nil {
			r.referToChange(event, at)
		}
	}
	if r.at.Merging() {
		r.backfill.Merge(added, change)
	}
	if len(b.events) == 0 && len(events) > 0 {
		r.firstCommit = r.stream.CommittedAt()
	}
	b.events = events
	r.passChange()
	return nil
}

// passChange moves the stream and the position past the current change.
func (r *Reader) passChange() {
	r.stream.Consume()
	next := r.stream.Place()
	r.at.LSN = next.Commit
	r.at.Skip = next.Index
}

// referToChange gives a Ref to a stub that has no copy of its change, so that the stub can be parked.
func (r *Reader) referToChange(stub *relay.Event, at position.Place) {
	if _, isRow := position.ParseRowRef(stub.Ref()); isRow {
		return // The snapshot has made the stub refer to its row.
	}
	seq := stub.Ref()
	if seq != "" {
		stub.Fault.RefOrigin = stubref.Reference{Origin: r.at.Origin, Version: stubref.Version{TxID: at.XID}}.String()
	}
	if !position.LacksCopy(stub) {
		return
	}
	ref := position.ChangeRef{
		Slot: r.at.Slot, Database: r.at.Database, Commit: at.Commit, Micros: at.Time.UnixMicro(),
		Change: at.Index, Index: uint32(stub.Mark.Minor), Settings: r.config.Fingerprint(), Seq: seq,
	}
	switch r.mode {
	case live:
		ref.Attach(stub)
	case replay:
		// A replay reads the event again through the slot that it copies, which already keeps that WAL.
		ref.Slot = r.at.Range.Base
		stub.Fault.Ref = ref.String()
	case inspect:
	}
}
