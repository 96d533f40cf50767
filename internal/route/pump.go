package route

import (
	"context"
	"errors"
	"hash/maphash"
	"slices"
	"sync"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/ordering"
)

// mostSettledAhead bounds the checkpoint behind a stuck event.
const mostSettledAhead = 100_000

// pump is a session's event loop. It alone touches the window; reading, calling
// the sink and storing checkpoints each happen on other goroutines.
type pump struct {
	*session
	tuning      *Tuning
	writer      relay.Writer
	window      *ordering.Window
	feed        *feed
	lot         *lot
	transaction transaction
	switchWait  switchWait
	// confirmation is for a sink that has to confirm its events before a checkpoint passes them.
	confirmation confirmation
	// targetWriter is the dead-letter target, once it has been needed.
	targetWriter relay.Writer

	// term ends when the pump begins to stop. calls outlives it, so that a clean stop learns their results.
	calls, term context.Context
	endTerm     context.CancelFunc
	requests    chan struct{}
	readings    chan reading
	answers     chan answer
	// finished carries what has to be done on this goroutine when work on another has ended; see spawn.
	finished chan func()
	spawned  sync.WaitGroup

	rests   []rest // by time
	wakeAt  time.Time
	sending int // events in open calls

	reading  bool
	old      bool  // the last batch was part of a snapshot
	ending   error // set once nothing more will be read
	stopping bool  // set once no more calls will start
	troubled bool  // set while the status shows a failed call
	// doubted is set while an earlier halt has not been shown to be cured, and
	// suspect is then the first event, which is the one that caused it.
	doubted bool
	suspect *relay.Event
	culprit *relay.Event
	// What has changed since the keeper was last offered a checkpoint.
	delivered, moved bool
	// heeded are the notes that have been acted on.
	heeded relay.Notes
}

func newPump(s *session, writer relay.Writer, parked *lot) *pump {
	p := &pump{
		session:  s,
		tuning:   s.tuned.Load(),
		writer:   writer,
		lot:      parked,
		feed:     &feed{reader: s.reader, writer: writer, filter: s.config.Filter, groupByID: writer.Limits().GroupByID, seed: maphash.MakeSeed(), inherited: s.stored.Settled},
		requests: make(chan struct{}, 1),
		readings: make(chan reading, 1),
		answers:  make(chan answer, 16),
		finished: make(chan func()),
		doubted:  s.Status().State == routestats.Halted,
		heeded:   *s.keeper.notes.Load(),
	}
	p.transaction.writer = writer.Features().Transactor
	p.confirmation = newConfirmation(writer)
	p.window = ordering.New(p.limits(), ordering.Checkpoint{Position: s.stored.Position, Settled: s.stored.Settled}, p)
	return p
}

func (p *pump) limits() ordering.Limits {
	limits := ordering.Limits{Call: p.writer.Limits(), Calls: p.tuning.InFlight, Bytes: p.tuning.Buffer, Settled: mostSettledAhead, Attempts: p.tuning.MaxAttempts}
	if p.tuning.Observe {
		limits.Calls = MostInFlight
	}
	return limits
}

// run returns nil if the reader ended and all that it gave was delivered or parked.
func (p *pump) run(term context.Context) error {
	result := p.loop(term)
	if err := p.confirmLast(); err != nil && !isHalt(result) {
		return err
	}
	return result
}

func (p *pump) loop(term context.Context) error {
	calls, abandonCalls := context.WithCancel(context.WithoutCancel(term))
	feeding, stopFeed := context.WithCancel(term)
	p.calls, p.term, p.endTerm = calls, feeding, stopFeed
	var fed sync.WaitGroup
	fed.Go(func() { p.feed.run(feeding, p.requests, p.readings) })
	panicked := true
	defer func() {
		stopFeed()
		abandonCalls()
		fed.Wait()
		p.spawned.Wait()
		p.leave()
		if panicked {
			// The window and the parked index may be half changed, so nothing more is stored from them.
			p.lastRetry = time.Time{}
			return
		}
		p.offerLastCheckpoint()
	}()
	ending := p.serve(term, &fed)
	panicked = false
	return ending
}

func (p *pump) serve(term context.Context, fed *sync.WaitGroup) error {
	p.enter()

	ticker, alarm := time.NewTicker(checkpointEvery), time.NewTimer(time.Hour)
	defer ticker.Stop()
	defer alarm.Stop()
	var graceOver <-chan time.Time
	for termOver := term.Done(); ; {
		if p.advance(alarm); p.done() {
			if errors.Is(p.ending, errReachedEnd) {
				return nil
			}
			return p.ending
		}
		select {
		case next := <-p.readings:
			p.take(next)
		case next := <-p.answers:
			p.settle(next)
		case finish := <-p.finished:
			finish()
		case <-alarm.C:
		case <-p.governor.member.Woken:
		case <-ticker.C:
			p.tick()
		case <-p.keeper.written: // Sending may have been waiting for the renewal, too.
			p.heedNotes()
		case err := <-p.readerFailed:
			p.endReading(err)
		case <-termOver:
			termOver, graceOver = nil, time.After(callGrace)
			p.stop(context.Cause(term))
			// The next leader may be waiting for what the reader holds.
			if _, deposed := errors.AsType[deposedError](context.Cause(term)); deposed {
				p.transaction.spoil()
				fed.Wait()
				p.closeReader()
			}
		case <-graceOver:
			return p.ending
		}
	}
}

func (p *pump) enter() {
	p.retune()
	if !p.doubted {
		p.becomeRunning()
	}
	// A restart or a new config may be the very cure.
	if p.doubted || p.lastRetry.IsZero() || p.heeded[state.Retry] != p.heededRetry {
		p.retryParked()
	}
}

func (p *pump) leave() {
	p.governor.withdraw()
	p.governor.breaker.Abandon(time.Now())
	p.closeDeadLetters()
	p.metrics.showIdle()
}

func (p *pump) offerLastCheckpoint() {
	if p.lot.retrying() || p.transaction.open {
		p.lastRetry = time.Time{} // The next session takes the retry up again.
	}
	p.moved = true
	p.offerCheckpoint()
	p.lot.list(p.metrics)
}

// done reports that the session has nothing left to wait for.
func (p *pump) done() bool {
	switch {
	case p.ending == nil || p.transaction.unfinished():
		return false
	case p.stopping:
		return p.window.Calls() == 0 && !p.lot.forwarding
	}
	return p.window.Idle() && !p.lot.forwarding && (isHalt(p.ending) || !p.lot.retrying())
}

// spawn runs work on another goroutine, and then what it returns on this one.
func (p *pump) spawn(work func() (finish func())) {
	p.spawned.Go(func() {
		var finish func()
		if err := panics.Catch(func() error { finish = work(); return nil }); err != nil {
			finish = func() {
				p.transaction.spoil()
				p.lot.forwarding = false
				p.stop(err)
			}
		}
		select {
		case p.finished <- finish:
		case <-p.calls.Done():
		}
	})
}

// advance starts whatever may start now.
func (p *pump) advance(alarm *time.Timer) {
	now, before := time.Now(), p.wakeAt
	p.wakeAt = time.Time{}
	p.dispatch(now)
	p.commitIfDue(now)
	p.forwardDeadLetters()
	p.loadParked()
	if p.wakeAt.After(now) && !p.wakeAt.Equal(before) {
		alarm.Reset(p.wakeAt.Sub(now))
	}
	// After a halt the parked events go first, since they may be what caused it.
	if !p.reading && p.ending == nil && (!p.doubted || !p.lot.retrying()) && !p.waitsToSwitch(now) &&
		!p.governor.block(limitBuffer, !p.window.HasRoom(p.batchBytes) || p.lot.unstoredBytes > p.batchBytes) {
		p.reading = true
		p.requests <- struct{}{}
	}
	if p.doubted && p.suspect != nil && p.suspect != p.window.Oldest() {
		p.clearDoubt()
	}
	p.show()
}

// wakeBy has advance called again at a time, unless that is zero.
func (p *pump) wakeBy(at time.Time) {
	if !at.IsZero() && (p.wakeAt.IsZero() || at.Before(p.wakeAt)) {
		p.wakeAt = at
	}
}

func (p *pump) show() {
	g, m := p.governor, p.metrics
	limit := g.limiter.Calls(p.tuning.InFlight)
	_, resting := p.window.Slots()
	m.inFlight.Set(float64(p.window.Calls()))
	m.inFlightLimit.Set(float64(limit))
	m.inFlightFree.Set(float64(max(0, min(limit, p.tuning.InFlight-resting)-p.window.Calls())))
	m.waiting.Set(float64(p.window.Unsettled() - p.sending))
	m.bufferBytes.Set(float64(p.window.Bytes()))
	m.pace.Set(g.limiter.Pace())
	m.retryBudget.Set(float64(g.budget.Left()))
	p.lot.show(m)
	// Until something has been read, the previous session's figure is the true one.
	if oldest := p.window.Oldest(); (oldest != nil || p.culprit != nil || p.delivered || p.moved) && p.lot.out[oldest] == nil {
		if oldest == nil {
			oldest = p.culprit
		}
		m.setOldest(oldest)
	}
}

func (p *pump) tick() {
	now := time.Now()
	p.retune()
	p.offerCheckpoint()
	if p.hot.survey(now, p.window, p.metrics) {
		p.governor.forgetIdleLanes(now)
		p.window.Shrink()
		p.lot.list(p.metrics)
	}
	if p.ending == nil && !now.Before(p.nextRetry()) {
		p.retryParked()
	}
}

func (p *pump) retune() {
	p.tuning = p.tuned.Load()
	p.window.SetLimits(p.limits())
	p.governor.breaker.Settings = p.tuning.Breaker
}

func (p *pump) take(next reading) {
	p.reading = false
	if p.ending != nil {
		return
	}
	for _, item := range next.items {
		p.window.Add(item)
	}
	p.metrics.filtered.Add(float64(next.filtered))
	if next.err == nil {
		p.window.EndBatch(next.position, next.caughtUp)
		p.moved, p.old = true, next.old
	} else {
		p.culprit = next.culprit
		p.endReading(next.err)
	}
	if p.doubted && p.suspect == nil {
		p.suspect = p.window.Oldest()
	}
	if p.doubted && p.suspect == nil && (next.caughtUp || p.lot.changed()) {
		p.clearDoubt()
	}
}

func (p *pump) clearDoubt() {
	if p.doubted = false; !isHalt(p.ending) {
		p.becomeRunning()
	}
}

// endReading still delivers what was read before a halt, since after a gap it may be the only copy.
func (p *pump) endReading(cause error) {
	if errors.Is(cause, errReachedEnd) || isHalt(cause) {
		p.end(cause)
	} else {
		p.stop(cause)
	}
}

// end stops reading. What was read before the cause is still delivered.
func (p *pump) end(cause error) {
	if isHalt(p.ending) {
		return
	}
	if p.ending == nil || errors.Is(p.ending, errReachedEnd) {
		p.ending = cause
	}
	if isHalt(p.ending) {
		p.halt(WithHint(p.config, p.ending))
		p.moved = true
	}
}

// stop lets only the open calls finish.
func (p *pump) stop(cause error) {
	p.stopping = true
	p.endTerm()
	p.end(cause)
}

// count takes the events that a call got accepted.
func (p *pump) count(accepted int) {
	if p.transaction.open {
		p.transaction.accepted += accepted
		return
	}
	p.delivered = p.delivered || accepted > 0
	p.metrics.delivered.Add(float64(accepted))
}

// offerCheckpoint leaves an open transaction's checkpoint to its commit.
func (p *pump) offerCheckpoint() {
	if urgent := p.delivered || p.lot.changed(); (urgent || p.moved) && !p.transaction.open {
		if p.confirmation.sink != nil {
			p.offerOnceConfirmed(urgent)
			return
		}
		write := p.nextWrite()
		p.lot.offered(write.Park, p.keeper.offer(write, urgent))
	}
}

// nextWrite takes all that has changed. The caller must have it stored.
func (p *pump) nextWrite() relay.StoreWrite {
	checkpoint := p.stored
	progress := p.window.Checkpoint()
	checkpoint.Position, checkpoint.Settled = progress.Position, progress.Settled
	checkpoint.Gap, checkpoint.LastParked = fadingGap(p.ending), p.lot.last
	if c := p.keeper.committer.Load(); c != nil && c.reader.Features().AwaitingRemoval != nil {
		checkpoint.Settled = append(c.reader.Features().AwaitingRemoval(checkpoint.Position), checkpoint.Settled...)
		slices.SortFunc(checkpoint.Settled, relay.Mark.Compare)
	}
	write := relay.StoreWrite{Checkpoint: &checkpoint}
	write.Park, write.Unpark = p.lot.takeChanges()
	p.delivered, p.moved = false, false
	return write
}
