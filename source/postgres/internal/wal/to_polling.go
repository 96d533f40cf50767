package wal

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// FinalReader reads the WAL for a route that is about to poll, and works out a snapshot that sees exactly what it has returned.
//
// It reads in rounds. Each takes a snapshot, commits a marker and streams past the marker. The route has
// then been given the transactions that the snapshot sees, and those others that came through the stream.
type FinalReader struct {
	*reader
	snapshot outbox.Snapshot
	// streamed lists the transactions that came through the stream and that snapshot does not see.
	streamed []uint64
}

// OpenFinal is Open for a route that is about to poll.
func (s *Source) OpenFinal(ctx context.Context, options relay.ReadOptions) (*FinalReader, error) {
	opened, err := s.Open(ctx, options)
	if err != nil {
		return nil, err
	}
	r := &FinalReader{reader: opened.(*reader)}
	r.onBegin = func(begun place) {
		if xid := r.snapshot.Widen(begun.xid); !r.snapshot.Sees(xid) {
			r.streamed = append(r.streamed, xid)
		}
	}
	return r, nil
}

// Next implements relay.Reader.
func (r *FinalReader) Next(ctx context.Context) (relay.Batch, error) {
	if r.pauseAt == 0 || r.CanSwitch() {
		if err := r.beginRound(ctx); err != nil {
			return relay.Batch{}, err
		}
	}
	return r.reader.Next(ctx)
}

func (r *FinalReader) beginRound(ctx context.Context) (err error) {
	// A commit that waits for a synchronous standby is streamed before it is visible. This one waits behind any that an earlier reader streamed.
	if _, err = mark(ctx, r.db, r.source.Timeout); err != nil {
		return err
	}
	if r.snapshot, err = r.source.currentSnapshot(ctx, r.db); err != nil {
		return err
	}
	r.streamed = slices.DeleteFunc(r.streamed, r.snapshot.Sees)
	r.pauseAt, err = mark(ctx, r.db, r.source.Timeout)
	return err
}

func (r *reader) atPause() bool { return r.pauseAt != 0 && !r.inside && r.at.reached(r.pauseAt) }

// CanSwitch reports whether the last batch ended a round.
func (r *FinalReader) CanSwitch() bool { return r.atPause() }

// Sent returns the cut after the last round, once queries see all that lies before it.
func (r *FinalReader) Sent(ctx context.Context) (outbox.Cut, error) {
	sent := r.snapshot
	// Retention goes by the position's snapshot, which may be the later one. Polling would take the pruned rows for a gap.
	if old, err := outbox.ParseSnapshot(r.at.Old); err == nil {
		sent = sent.Union(old)
	}
	sent = sent.With(r.streamed)
	for deadline := time.Now().Add(r.source.Timeout); ; {
		now, err := r.source.currentSnapshot(ctx, r.db)
		if err != nil || now.Covers(sent) {
			return outbox.Cut{Old: sent.String(), Floor: r.at.Floor}, err
		}
		if time.Now().After(deadline) || !backoff.Sleep(ctx, 10*time.Millisecond) {
			return outbox.Cut{}, errors.New("a transaction that was sent is not visible yet; look for a commit that waits for a synchronous standby")
		}
	}
}

// RowCut finds a WAL position among the outbox's rows. If the WAL cannot say exactly where it is, the cut errs
// towards more rows: it lies earlier for the start of an excerpt, and later for its end.
func (s *Source) RowCut(ctx context.Context, request relay.RangeRequest, given relay.Position, isEnd bool) (cut outbox.Cut, exact bool, err error) {
	at, err := parsePosition(given)
	if err != nil {
		return cut, false, err
	}
	db := pgdb.New(s.Connection)
	defer db.Close()
	// With no Live, the planner would begin the route.
	request.Live, request.To = cmp.Or(request.Live, given), relay.Bound{Position: given}
	p, err := s.newPlanner(ctx, db, request)
	if err != nil {
		return cut, false, err
	}
	past, err := s.retention().OpenPast(ctx, "")
	if err != nil {
		return cut, false, err
	}
	defer past.Close()
	if cut, exact, err = p.cutAt(ctx, given, past); err == nil && !exact && !isEnd {
		cut = at.cut(past)
	}
	return cut, exact, err
}
