package wal

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/slot"
)

// stretch is the part of an excerpt's position that says what is to be read. Its
// reader streams from a temporary copy of a slot, and so leaves nothing behind.
type stretch struct {
	// Base is the slot to copy. If it is Loose, it may have moved past the position, unless that is for a replay.
	Base  string `json:"base"`
	Loose bool   `json:"loose,omitempty"`
	First lsn    `json:"first"`
	// End and EndSkip are as in progress. An End of 0 is none.
	End     lsn    `json:"end"`
	EndSkip uint32 `json:"end_skip,omitempty"`
	// A commit from EndTime on ends it sooner.
	EndTime time.Time `json:"end_time,omitzero"`
}

// excludes reports whether a change lies past the end.
func (s *stretch) excludes(at place) bool {
	return s.End != 0 && (at.commit > s.End || at.commit == s.End && at.index >= s.EndSkip) || !s.EndTime.IsZero() && !at.time.Before(s.EndTime)
}

// atEnd reports whether a reader of an excerpt has nothing more to give.
func (r *reader) atEnd() bool {
	s := r.at.Stretch
	return s != nil && r.at.Backfill == nil && (r.overshot || s.End != 0 && (r.at.LSN > s.End || r.at.LSN == s.End && r.at.Skip >= s.EndSkip))
}

// copyBase returns the name of a slot that lasts as long as the connection.
func (r *reader) copyBase(ctx context.Context, conn *pgconn.PgConn) (string, error) {
	base, name := r.at.Stretch.Base, slot.TemporaryName()
	state, err := r.source.readSlot(ctx, r.db, base)
	if err == nil {
		err = slotGap(base, state)
	}
	if err != nil {
		return "", err
	}
	confirmed, err := slot.Copy(ctx, conn, base, name, true)
	if err == nil && lsn(confirmed) > r.at.LSN && (!r.at.Stretch.Loose || r.options.Route != "") {
		err = relay.Gapf("slot %s has moved on from %s to %s", base, r.at.LSN, lsn(confirmed))
	}
	return name, err
}

func (s *Source) openStretch(ctx context.Context, from position, changes relay.ChangeOptions) (*reader, error) {
	opened, err := s.Open(ctx, relay.ReadOptions{
		From: from.encode(), BatchBytes: 1 << 20, Lease: s.Timeout, Log: quiet, Report: func(relay.Metric, float64) {}, Fail: func(error) {},
		Changes: changes,
	})
	if err != nil {
		return nil, err
	}
	return opened.(*reader), nil
}

// walk reads a stretch until it ends or visit returns false, and returns the reader, closed.
func (s *Source) walk(ctx context.Context, from position, visit func(place) bool) (*reader, error) {
	r, err := s.openStretch(ctx, from, relay.ChangeOptions{})
	if err != nil {
		return nil, err
	}
	defer r.Close()
	more := true
	r.onBegin = func(at place) { more = more && visit(at) }
	for more && err == nil && !r.atEnd() {
		_, err = r.Next(ctx)
	}
	return r, err
}
