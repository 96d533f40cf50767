package route

import (
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/routestats"
)

// readState is what a loop knows of its reading.
type readState struct {
	// requested is set while the prefetcher is reading.
	requested bool
	// old and caughtUp are the last batch's.
	old, caughtUp bool
	// full is set while the route does not read for lack of room.
	full bool
	// failedEvent is the event whose lane could not be found, if that ended the reading.
	failedEvent *relay.Event
}

// haltProbe keeps a route that has halted from showing as running until it has got past the cause.
type haltProbe struct {
	active bool
	// forSink is set if the sink was the cause. The probe then lasts until the sink takes an event, or there is none to send.
	forSink bool
	// event is the first that was pending in this session, and so the one at which the route halted.
	event *relay.Event
}

// readIfAllowed asks the prefetcher for the next batch.
func (l *loop) readIfAllowed(now time.Time) {
	if l.read.requested || l.phase != running {
		return
	}
	// After a halt the parked events go first, since they may be what caused it.
	if l.probe.active && !l.probe.forSink && l.parked.Retrying() {
		return
	}
	if l.waitsToSwitch(now) {
		return
	}
	batchBytes := l.session.batchBytes
	l.read.full = !l.window.HasRoom(batchBytes) || l.deferredAreFull() || l.hasReadAhead()
	storeIsBehind := l.parked.UnstoredBytes() > batchBytes
	if storeIsBehind && l.parked.Changed() {
		l.offerCheckpoint()
	}
	l.route.admission.SetBufferFull(l.read.full || storeIsBehind)
	if !l.read.full && !storeIsBehind {
		l.read.requested = true
		l.prefetcher.requests <- struct{}{}
	}
}

func (l *loop) takeBatch(batch fetchedBatch) {
	l.read.requested = false
	if l.phase != running {
		return
	}
	l.lag.add(batch)
	for _, item := range batch.items {
		l.window.Add(item)
		l.carryOutActions()
	}
	clear(batch.items) // The prefetcher reuses this memory, which must not keep delivered events alive.
	if batch.filtered > 0 {
		l.route.stats.Update(func(s *routestats.Stats) { s.Counts.Filtered += batch.filtered })
	}
	if batch.end.reason == notEnded {
		l.window.EndBatch(batch.position, batch.caughtUp)
		l.progress.moved = true
		l.read.old = batch.old
		l.read.caughtUp = batch.caughtUp
	} else {
		l.read.failedEvent = batch.failedEvent
		l.endReading(batch.end)
	}
	if l.probe.active && !l.probe.forSink && l.probe.event == nil {
		l.probe.event = l.window.Oldest()
		if l.probe.event == nil && (batch.caughtUp || l.parked.Changed()) {
			l.endProbe()
		}
	}
}

// endReading still delivers what was read before a halt, since after a gap it may be the only copy.
func (l *loop) endReading(end ending) {
	if end.reason == failed {
		l.stop(end)
	} else {
		l.finish(end)
	}
}

// checkProbe ends the probe once its event is settled.
func (l *loop) checkProbe() {
	switch {
	case !l.probe.active:
	case l.probe.forSink:
		if l.read.caughtUp && l.window.Unsettled() == 0 && l.parked.Deferred().Events == 0 && !l.parked.Retrying() && !l.transaction.Open() {
			l.endProbe()
		}
	case l.probe.event != nil && l.probe.event != l.window.Oldest():
		l.endProbe()
	}
}

func (l *loop) endProbe() {
	l.probe = haltProbe{}
	if l.end.reason != halted {
		l.route.haltedForSink = false
		l.route.status.showRunning()
	}
}
