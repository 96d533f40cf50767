package wal

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/dedupe"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
	"github.com/relay/relay/source/postgres/internal/replication"
)

const (
	// idleWait is how long a batch with no events is put off, so that other
	// tables' commits do not each cost one.
	idleWait = 100 * time.Millisecond
	// quietWait is for a stream on which nothing happens, where waking up is all that a route costs.
	quietWait = time.Second
	// lateness is the delay from a commit to its sending at which the server counts as catching up.
	lateness = 20 * time.Millisecond
)

// capture turns the stream's changes into events.
type capture interface {
	describe(ctx context.Context, relation *pgoutput.Relation) error
	// decode appends the events of a row's change, a truncate or a logical
	// message. It may be called twice with one message.
	decode(ctx context.Context, events []*relay.Event, message *pgoutput.Message, at place) ([]*relay.Event, error)
}

// place is where in the WAL a change is. A row's own LSN would not do, since
// those go backwards from one transaction to the next.
type place struct {
	generation uint32
	commit     lsn
	index      uint32
	xid        uint32
	time       time.Time
	// record is the change's own LSN, and table the OID of what it changed, or 0 for a message.
	record lsn
	table  uint32
}

func (p place) plus(changes int) place {
	p.index += uint32(changes)
	return p
}

func (p place) appendSequence(buffer []byte) []byte {
	return relay.AppendSequence(buffer, p.generation, relay.PhaseStream, uint64(p.commit), p.index)
}

func (p place) mark() relay.Mark { return relay.Mark{Major: uint64(p.commit), Minor: uint64(p.index)} }

// id is the same on a promoted standby, and differs on a history that forked and reused the LSN.
// The index counts only what one publication lets through, so it takes the record and the table
// to tell apart what two pipelines read from one transaction.
func (p place) id() string {
	var parts [4*8 + 4]byte
	binary.BigEndian.PutUint64(parts[:], uint64(p.commit))
	binary.BigEndian.PutUint64(parts[8:], uint64(p.xid)<<32|uint64(p.index))
	binary.BigEndian.PutUint64(parts[16:], uint64(p.time.UnixMicro()))
	binary.BigEndian.PutUint64(parts[24:], uint64(p.record))
	binary.BigEndian.PutUint32(parts[32:], p.table)
	return dedupe.EventID(positionKind, string(parts[:]))
}

// stamp gives an event all that it takes from its place.
func (p place) stamp(event *relay.Event) *relay.Event {
	var sequence [relay.SequenceSize]byte
	event.ID, event.Time, event.Sequence, event.Mark = p.id(), p.time, string(p.appendSequence(sequence[:0])), p.mark()
	return p.locateDefect(event)
}

func (p place) locateDefect(event *relay.Event) *relay.Event {
	if event.Fault != nil {
		event.SetFault(fmt.Errorf("change %d of transaction %d, committed at %s: %w", p.index, p.xid, p.commit, event.Err()))
	}
	return event
}

// follow returns the events that have arrived, or waits a little for some.
func (r *reader) follow(ctx context.Context) ([]*relay.Event, error) {
	var batch collector
	quiet := r.hadNoEvents && r.caughtUp && r.until == 0 && r.pauseAt == 0 && r.at.Scan == nil && r.at.Stretch == nil
	for began := time.Now(); !batch.full && !r.atEnd() && !r.atPause(); {
		frame, arrived, err := r.nextFrame(ctx)
		switch {
		case err != nil:
		case arrived:
			quiet = false
			if err := r.apply(ctx, frame, &batch); err != nil {
				return nil, err
			}
		case len(batch.events) > 0, r.until != 0 && r.at.reached(r.until), time.Since(began) >= idleWait:
			r.hadNoEvents = len(batch.events) == 0
			return batch.events, nil
		case quiet:
			// A wait that runs out asks the server for a sign of life, which needs the rest of the timeout.
			err = r.link.Await(ctx, min(quietWait, r.source.Timeout/8))
		default:
			err = r.link.Fill(ctx, idleWait, r.behind())
		}
		if err != nil {
			return nil, explain(r.at.Slot, err)
		}
	}
	return batch.events, nil
}

// behind is how long after its commit the latest change was sent, or 0 if the server is keeping up.
func (r *reader) behind() time.Duration {
	if lag := pgoutput.Time(r.sent).Sub(r.place.time); lag > lateness || r.place.index > 1000 {
		return max(lag, lateness)
	}
	return 0
}

type collector struct {
	events []*relay.Event
	bytes  int
	full   bool
}

func (r *reader) nextFrame(ctx context.Context) (replication.Frame, bool, error) {
	if frame := r.unread; frame != nil {
		r.unread = nil
		return *frame, true, nil
	}
	return r.link.Next(ctx)
}

func (r *reader) apply(ctx context.Context, frame replication.Frame, batch *collector) error {
	if frame.Data == nil {
		if !r.inside && r.endsMerge(place{commit: lsn(frame.End)}) {
			r.putBack(frame, batch)
			return nil
		}
		// The position only takes effect behind every event that was read before it.
		if !r.inside && lsn(frame.End) > r.at.LSN {
			r.at.LSN, r.at.Skip = lsn(frame.End), 0
		}
		return nil
	}
	message := &r.message
	if err := message.Decode(frame.Data); err != nil {
		return err
	}
	if err := r.transcode(ctx, message); err != nil {
		return err
	}
	switch message.Kind {
	case pgoutput.Begin:
		r.place = place{generation: r.place.generation, commit: lsn(message.LSN), xid: message.XID, time: message.Time}
		if r.endsMerge(r.place) {
			r.putBack(frame, batch)
			return nil
		}
		r.inside, r.sent = true, frame.Sent
		r.skipping = r.wasPolled(r.place)
		if r.overshot = r.at.Stretch != nil && r.at.Stretch.excludes(r.place); !r.overshot && !r.skipping && r.onBegin != nil {
			r.onBegin(r.place)
		}
	case pgoutput.Commit:
		if r.inside = false; lsn(message.LSN) > r.at.LSN {
			r.at.LSN, r.at.Skip = lsn(message.LSN), 0
		}
	case pgoutput.Type:
		r.typeNames[message.TypeName.OID] = message.TypeName
	case pgoutput.Describe:
		return r.capture.describe(ctx, message.Relation)
	case pgoutput.Insert, pgoutput.Update, pgoutput.Delete, pgoutput.Truncate, pgoutput.Logical:
		return r.applyChange(ctx, frame, batch)
	default:
	}
	return nil
}

var ignoredMetric = relay.Metric{
	Name: "relay_wal_ignored_messages_total", Help: "Logical messages that were not sent because they were not transactional.",
}

func (r *reader) applyChange(ctx context.Context, frame replication.Frame, batch *collector) (err error) {
	message := &r.message
	if message.Kind == pgoutput.Logical && !message.Transactional {
		if r.source.Capture == Messages && string(message.Prefix) == r.source.Prefix {
			r.options.Report(ignoredMetric, 1)
		}
		return nil
	}
	if !r.inside {
		return errors.New("the server sent a change outside a transaction")
	}
	if message.Kind == pgoutput.Delete && r.source.Capture == Outbox {
		r.deleted.set(message, r.place) // It takes no index, since a reader may run without the publication that sends it.
		return nil
	}
	// Every change counts, wanted or not, so that no setting can shift an index.
	r.place.record, r.sent = lsn(frame.Start), frame.Sent
	next := r.place.plus(max(1, len(message.Tables)))
	if message.Kind == pgoutput.Update && len(message.Old) > 0 {
		next.index += 2 // It may be a delete, its tombstone and an insert.
	} else if message.Kind == pgoutput.Delete {
		next.index++ // It may have a tombstone.
	}
	if r.skipping || r.place.commit < r.at.LSN || r.place.commit == r.at.LSN && r.place.index < r.at.Skip {
		r.place = next
		return nil
	}
	merging := r.at.merging()
	if merging != nil && (r.endsMerge(r.place) || r.followsRows(message)) {
		r.putBack(frame, batch)
		return nil
	}
	before := len(batch.events)
	endsChunk := r.at.Scan != nil && r.snapshots.awaits(message)
	if endsChunk {
		if batch.full = true; before > 0 {
			r.unread = new(frame)
			return nil
		}
		batch.events = r.snapshots.finishChunk(r.place)
	} else if batch.events, err = r.capture.decode(ctx, batch.events, message, r.place); err != nil {
		return err
	}
	for _, event := range batch.events[before:] {
		batch.bytes += event.Footprint()
	}
	if before > 0 && batch.bytes > r.options.BatchBytes {
		batch.events, batch.full, r.unread = batch.events[:before], true, new(frame)
		return nil
	}
	if !endsChunk {
		r.referToChange(batch.events[before:])
	}
	if merging != nil {
		merging.Changes++
	}
	r.place, r.at.LSN, r.at.Skip = next, next.commit, next.index
	return nil
}
