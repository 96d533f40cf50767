package route

import (
	"context"
	"io"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/routestats"
)

// readTimes bound when a batch's events were committed, by this host's clock.
type readTimes struct {
	// began and ended are those of the call of Next. notBefore is the batch's NotBefore.
	began, ended, notBefore time.Time
}

// pendingSince is the event's own time, as far as that is possible. An application may write any time into a row, or none.
func (t readTimes) pendingSince(event *relay.Event) time.Time {
	switch {
	case !event.Time.IsZero() && event.Time.Before(t.began):
		if event.Time.Before(t.notBefore) {
			return t.notBefore
		}
		return event.Time
	case !t.notBefore.IsZero() && t.notBefore.Before(t.began):
		// The event has waited for as long as the route was behind when it asked for the batch.
		return t.ended.Add(t.notBefore.Sub(t.began))
	case !event.Time.IsZero() && event.Time.Before(t.ended):
		return event.Time
	}
	return t.ended
}

// readBatch calls Next, and shows in the stats for how long the source has not answered.
func readBatch(ctx context.Context, reader relay.Reader, stats *routestats.Recorder) (relay.Batch, readTimes, error) {
	began := time.Now()
	stats.Update(func(s *routestats.Stats) {
		if s.Waits.Read.IsZero() {
			s.Waits.Read = began
		}
	})
	batch, err := reader.Next(ctx)
	ended := time.Now()
	answered := err == nil && !batch.Blocked || err == io.EOF //nolint:errorlint // A wrapped EOF is a broken connection.
	stats.Update(func(s *routestats.Stats) {
		// A read that the route itself cut short says nothing against the source, unless it had already taken too long.
		if answered || ctx.Err() != nil && !s.SourceSilent(ended) {
			s.Waits.Read = time.Time{}
		}
	})
	return batch, readTimes{began: began, ended: ended, notBefore: batch.NotBefore}, err
}

// arrival is when a batch was read. Its events are those before end, as ordering.Window.Passed counts them.
type arrival struct {
	end   uint64
	times readTimes
}

// lagState is what a loop needs to tell how long its events have waited.
type lagState struct {
	// arrivals has the batches that were read, in order, from that of the oldest pending event on. read counts their events.
	arrivals []arrival
	read     uint64
	// caughtUp is set once the reader has returned all that was committed before it was opened.
	caughtUp bool
	// oldest is the event at the last look, and since is when that began to wait.
	oldest *relay.Event
	since  time.Time
	// handled changes whenever an event leaves the route's memory. moved is set once it has changed in this loop.
	handled       [4]int
	looked, moved bool
	// longest is the longest wait that was seen in the second before longestAt.
	longest, longestAt time.Time
}

// add takes a batch before the window does.
func (g *lagState) add(batch fetchedBatch) {
	g.caughtUp = g.caughtUp || batch.caughtUp
	if batch.failedEvent != nil {
		g.read++
	} else if len(batch.items) == 0 {
		return
	}
	g.read += uint64(len(batch.items))
	g.arrivals = append(g.arrivals, arrival{g.read, batch.times})
}

// moveTo takes the oldest pending event and the number of those before it, and forgets the earlier batches.
func (g *lagState) moveTo(oldest *relay.Event, passed uint64, now time.Time) {
	g.oldest = oldest
	for len(g.arrivals) > 0 && g.arrivals[0].end <= passed {
		g.arrivals = g.arrivals[1:]
	}
	times := readTimes{began: now, ended: now}
	if len(g.arrivals) > 0 {
		times = g.arrivals[0].times
	}
	g.since = times.pendingSince(oldest)
}

// showLag updates the lag, and the time for which nothing has been delivered. The counts in the stats must be up to date.
func (l *loop) showLag(s *routestats.Stats) {
	g, now := &l.lag, time.Now()
	handled := [4]int{int(s.Delivered), s.Counts.DeadLetters, s.Parked.Events, s.Deferred.Events}
	if g.looked && handled != g.handled {
		g.moved = true
		s.Waits.Delivery = time.Time{}
	}
	g.handled, g.looked = handled, true
	g.showDeferred(s, now)

	oldest := l.window.Oldest()
	if oldest == nil {
		oldest = l.read.failedEvent
	}
	switch {
	case oldest != nil:
		if oldest != g.oldest {
			g.moveTo(oldest, l.window.Passed(), now)
			s.SetOldestPending(oldest.ID, g.since)
		}
		if !g.since.After(g.longest) || now.Sub(g.longestAt) > time.Second {
			g.longest, g.longestAt = g.since, now
		}
	case l.transaction.Open() || l.phase == stopping:
		// The events that have left the window may yet have to be sent again.
		g.arrivals = nil
	default:
		g.arrivals, g.oldest = nil, nil
		// Until the reader has caught up there may be more to come, and the last lag is the best that is known.
		if g.caughtUp {
			s.SetOldestPending("", time.Time{})
		}
		if g.caughtUp || g.moved {
			s.Waits.Delivery = time.Time{}
		}
		return
	}
	if s.Waits.Delivery.IsZero() && (oldest != nil || l.transaction.Open()) {
		s.Waits.Delivery = now
	}
}

// showDeferred keeps the lag from falling when events are deferred, since the first of them had waited in memory before.
func (g *lagState) showDeferred(s *routestats.Stats, now time.Time) {
	first := s.Deferred.Since
	switch {
	case s.Deferred.Events == 0:
		s.DeferredWait = routestats.DeferredWait{}
	case first.Equal(s.DeferredWait.DeferredAt):
	case s.DeferredWait.DeferredAt.IsZero() && now.Sub(g.longestAt) < 2*time.Second && g.longest.Before(first):
		s.DeferredWait = routestats.DeferredWait{DeferredAt: first, Since: g.longest}
	default:
		s.DeferredWait = routestats.DeferredWait{DeferredAt: first, Since: first}
	}
}

// peekAtLag reads up to the first pending event, so that the route shows its lag while it sends nothing.
func (s *session) peekAtLag(ctx context.Context) {
	stats := s.route.stats
	if !stats.Stats().OldestPending.IsZero() {
		return
	}
	for {
		batch, times, err := readBatch(ctx, s.reader, stats)
		if at := slices.IndexFunc(batch.Events, s.config.Filter.Keeps); at >= 0 {
			first := batch.Events[at]
			stats.Update(func(stats *routestats.Stats) { stats.SetOldestPending(first.ID, times.pendingSince(first)) })
			return
		}
		if err != nil {
			return
		}
		if batch.CaughtUp {
			stats.Update(func(stats *routestats.Stats) { stats.SetOldestPending("", time.Time{}) })
			return
		}
	}
}
