package route

import (
	"context"
	"time"

	"github.com/relay/relay/internal/delivery"
	"github.com/relay/relay/internal/lease"
	"github.com/relay/relay/internal/parking"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/ordering"
)

const (
	// checkpointEvery bounds what a crash repeats while events flow.
	checkpointEvery = 200 * time.Millisecond
	// surveyEvery is the period of the work that looks at the whole window or all parked events.
	surveyEvery = time.Second
	// bufferSamples is how many of the buffer's events a survey looks at.
	bufferSamples = 1000
	// mostSettledAhead bounds the size of the checkpoint behind a stuck event.
	mostSettledAhead = 100_000
)

// phase is how far a loop is on its way to its end. It never goes back.
type phase uint8

const (
	// running reads and sends.
	running phase = iota
	// finishing reads no more, but still delivers what it has read.
	finishing
	// stopping starts no more calls, and waits for those that are open.
	stopping
)

// loop is a session's event loop. It passes the results of other goroutines to its parts, and starts whatever they allow.
type loop struct {
	route   *Route
	session *session
	lease   *lease.Writer
	tuning  *Tuning
	// control is the last that was applied.
	control lease.Control

	phase phase
	// end is why the phase is not running.
	end ending
	// work ends when the phase becomes stopping. calls outlives it, so that a clean stop learns the results of the open calls.
	work, calls context.Context
	stopWork    context.CancelFunc

	prefetcher  *prefetcher
	window      *ordering.Window
	parked      *parking.Index
	sender      *delivery.Sender
	answers     chan delivery.Answer
	deadLetters *delivery.DeadLetters
	tasks       *delivery.Tasks
	transaction delivery.Transaction
	// confirmation is nil unless the sink has to confirm its events before a checkpoint passes them.
	confirmation *delivery.Confirmation

	read       readState
	lag        lagState
	progress   progress
	probe      haltProbe
	refusal    refusal
	gate       retryGate
	switchWait switchWait
	// showsFailure is set while the status has the error of a failed call.
	showsFailure bool
	// awaiting is as of the last survey.
	awaiting parking.Awaiting
	// began is when the loop started, surveyedAt when it last surveyed, and deferredAt when it last looked for aggregates to defer.
	began, surveyedAt, deferredAt time.Time
}

func newLoop(s *session, parked *parking.Index) *loop {
	r := s.route
	// After a halt the parked events may be the cause, so no earlier failure of their lanes may keep them from being retried.
	afterHalt := r.status.state() == routestats.Halted
	if resume := s.lease.Control().Breaker; resume != r.appliedResume || afterHalt && !r.haltedForSink {
		r.appliedResume = resume
		r.forgetFailures()
	}
	l := &loop{
		route: r, session: s, lease: s.lease, tuning: r.tuning.Load(), control: s.lease.Control(), parked: parked,
		prefetcher:   s.newPrefetcher(),
		answers:      make(chan delivery.Answer, 16),
		transaction:  delivery.Transaction{Sink: s.writer.Features().Transactor},
		confirmation: delivery.NewConfirmation(s.writer, r.status.warn),
		progress:     progress{awaitingRemoval: s.reader.Features().AwaitingRemoval},
		probe:        haltProbe{active: afterHalt, forSink: afterHalt && r.haltedForSink},
		began:        time.Now(),
	}
	r.haltedForSink = l.probe.forSink
	from := ordering.Checkpoint{Position: s.stored.Position, Settled: s.stored.Settled}
	l.window = ordering.New(l.windowLimits(), from, parked.Holds(), r.history)
	l.sender = &delivery.Sender{
		Writer: s.writer, Window: l.window, Admission: r.admission, Answers: l.answers, Log: r.log, Tracer: r.host.Tracer, Route: s.config.Name,
	}
	return l
}

func (l *loop) windowLimits() ordering.Limits {
	limits := ordering.Limits{
		Call: l.session.writer.Limits(), Calls: l.tuning.InFlight, Bytes: l.tuning.Buffer, Settled: mostSettledAhead,
		Attempts: l.tuning.MaxAttempts, TTL: l.tuning.TTL, Backoff: l.tuning.deliverySettings().WindowBackoff(),
		LongWait: l.tuning.longWait(), LoneWait: l.tuning.loneWait(),
		// If one retry aborted the transaction of another, that one could never be delivered.
		OneFailingCall: l.transaction.Sink != nil,
		// If the sink has in fact gone down, a parked event is delivered later. A dead letter never is.
		RejectWhenIdle: l.route.config.OnReject == Park,
		// With no target an expired event is sent all the same. Parking it would hold up its aggregate's fresh events for good.
		Expire: l.route.config.DeadLetter != nil,
	}
	if l.tuning.Observe {
		limits.Calls = MostInFlight
	}
	return limits
}

// run relays until the term ends or something else ends the loop, and then offers the last checkpoint.
func (l *loop) run(term context.Context) ending {
	// After a panic the window and the parked index may be half changed, so nothing more is stored from them.
	// The next session then retries the parked events, as it does if this one leaves a retry unfinished.
	retriesFinished := false
	defer func() {
		if !retriesFinished {
			l.route.parkedRetriedAt = time.Time{}
		}
	}()
	l.serve(term)
	retriesFinished = !l.parked.Retrying() && !l.parked.ParkedAwaitLane() && !l.transaction.Open()
	showStored(l.route.stats, l.parked)
	if err := l.offerLastCheckpoint(); err != nil && l.end.reason != halted {
		return endedBy(err)
	}
	return l.end
}

// serve returns once the prefetcher and all tasks have ended.
func (l *loop) serve(term context.Context) {
	var abandonCalls context.CancelFunc
	l.calls, abandonCalls = context.WithCancel(context.WithoutCancel(term))
	l.work, l.stopWork = context.WithCancel(term)
	l.tasks = delivery.NewTasks(l.calls)
	l.deadLetters = delivery.NewDeadLetters(l.session.deadLetterTarget(), l.tasks)
	l.prefetcher.start(l.work)
	defer func() {
		l.stopWork()
		abandonCalls()
		l.leave()
	}()
	l.enter()

	ticker := time.NewTicker(checkpointEvery)
	defer ticker.Stop()
	alarm := time.NewTimer(time.Hour)
	defer alarm.Stop()
	var alarmAt time.Time
	termOver := term.Done()
	var graceOver <-chan time.Time
	for {
		now := time.Now()
		wakeAt := l.advance(now)
		if l.done() {
			return
		}
		if wakeAt.After(now) && !wakeAt.Equal(alarmAt) {
			alarm.Reset(wakeAt.Sub(now))
		}
		alarmAt = wakeAt
		select {
		case batch := <-l.prefetcher.batches:
			l.takeBatch(batch)
		case answer := <-l.answers:
			l.takeAnswer(answer)
		case answer := <-l.deadLetters.Answers():
			l.deadLetters.Settle(time.Now(), answer)
		case finish := <-l.tasks.Finished():
			finish()
		case <-alarm.C:
		case <-l.route.pool.Woken:
		case <-ticker.C:
			l.tick(time.Now())
		case <-l.lease.Renewed():
			l.applyControl()
		case err := <-l.session.readerFailed:
			l.endReading(endedBy(err))
		case <-termOver:
			termOver = nil
			graceOver = time.After(callGrace)
			l.endTerm(context.Cause(term))
		case <-graceOver:
			return
		}
	}
}

func (l *loop) enter() {
	r := l.route
	l.applyTuning()
	l.parked.Rotate(r.loops)
	r.loops++
	if !l.probe.active {
		r.status.showRunning()
	}
	// A restart or a new config may be just what the parked events need.
	if l.probe.active || r.parkedRetriedAt.IsZero() || l.control.Retry != r.appliedRetry {
		l.retryParked()
	}
	l.closeRetryGate()
	l.wakeStored(l.began)
}

// leave needs the loop's contexts to have ended.
func (l *loop) leave() {
	l.prefetcher.running.Wait()
	l.tasks.Wait()
	l.sender.Abandon(time.Now())
	l.deadLetters.Close()
	l.showWaiting(time.Now())
	l.route.stats.Update(func(s *routestats.Stats) {
		s.Bulkhead.InFlight = 0
		s.Bulkhead.WaitingEvents = 0
		s.Bulkhead.BufferBytes = 0
	})
}

// advance starts whatever may start now. It returns when time alone will let more start, or zero.
func (l *loop) advance(now time.Time) (wakeAt time.Time) {
	l.takeAnsweredLetters()
	wakeAt = l.send(now)
	wakeAt = delivery.Earliest(wakeAt, l.commitIfDue(now))
	if l.phase != stopping && l.deadLetters.Pending() && l.lease.MaySend() {
		wakeAt = delivery.Earliest(wakeAt, l.deadLetters.Dispatch(l.work, l.calls, now))
	}
	l.loadParked()
	l.readIfAllowed(now)
	l.haltIfRefused(now)
	l.checkProbe()
	l.showProgress()
	return wakeAt
}

// done reports that the loop has nothing left to wait for.
func (l *loop) done() bool {
	switch {
	case l.phase == running || l.transaction.Unfinished():
		return false
	case l.phase == stopping:
		return l.window.Calls() == 0 && !l.deadLetters.Busy()
	}
	// A drain is not over until its deferred events are delivered too.
	storedAreDone := !l.parked.Retrying() && (l.end.reason != drained || l.parked.Deferred().Events == 0)
	return l.window.Idle() && !l.deadLetters.Pending() && (l.end.reason == halted || storedAreDone)
}

// finish stops the reading. The first reason stands, except that any other replaces drained.
func (l *loop) finish(end ending) {
	l.phase = max(l.phase, finishing)
	if l.end.reason != notEnded && l.end.reason != drained {
		return
	}
	l.end = end
	if end.reason == halted {
		l.route.haltedForSink = false
		l.route.status.showHalted(WithHint(l.route.config, end.err))
		l.progress.moved = true // The checkpoint may have a gap to store.
	}
}

// stop lets only the open calls finish.
func (l *loop) stop(end ending) {
	l.phase = stopping
	l.stopWork()
	l.finish(end)
}

func (l *loop) endTerm(cause error) {
	l.stop(endedBy(cause))
	if isDeposed(cause) {
		l.transaction.Abort()
		// The next leader may be waiting for what the reader holds.
		l.prefetcher.running.Wait()
		l.session.closeReader()
	}
}

func (l *loop) tick(now time.Time) {
	r := l.route
	l.applyTuning()
	l.deferWaiting(now)
	l.offerCheckpoint()
	if now.Sub(l.surveyedAt) >= surveyEvery {
		l.surveyedAt = now
		r.stats.UpdateHot(now, l.window.Sample(bufferSamples))
		l.window.Shrink(now)
		showStored(r.stats, l.parked)
		l.awaiting = l.parked.Awaiting()
		l.forgetFailuresIfIdle()
	}
	if l.phase == running && !now.Before(l.nextParkedRetry()) {
		l.retryParked()
	}
	l.wakeStored(now)
	l.probeLanes(now)
	l.clearFailureIfOver()
	l.showWaiting(now)
}

// forgetFailuresIfIdle closes the breaker once no event is left to send, as after all have expired.
// No call could then show that the sink is back.
func (l *loop) forgetFailuresIfIdle() {
	if l.window.HasFailures() || l.parked.Deferred().Events > 0 || !l.read.caughtUp {
		return
	}
	l.route.costlyFailures = costlyFailures{}
	if l.window.Unsettled() == 0 && !l.parked.Retrying() && l.awaiting.Lanes == 0 {
		l.route.admission.CloseBreaker()
	}
}

func (l *loop) applyTuning() {
	l.tuning = l.route.tuning.Load()
	l.window.SetLimits(l.windowLimits())
	l.route.admission.Tune(l.tuning.deliverySettings())
}

// applyControl acts on the notes that the last renewal has brought.
func (l *loop) applyControl() {
	r := l.route
	notes := l.lease.Notes()
	before := l.control
	l.control = lease.ControlIn(notes)
	switch {
	case l.control.Paused():
		l.stop(ending{reason: paused})
	case l.control.Breaker != before.Breaker:
		r.appliedResume = l.control.Breaker
		r.admission.CloseBreaker()
		l.window.CancelRetryAfter()
		l.window.RetryNow()
		l.gate.opensAt = time.Time{}
	}
	if l.control.Retry != r.appliedRetry {
		l.parked.ExpectSkips()
		l.parked.RetryDeferred()
		l.retryParked()
	}
	if l.control.Bid != before.Bid && l.phase == running && !l.session.draining && r.candidate.AcceptsBid(notes) {
		l.stop(ending{reason: yielded})
	}
}

func (l *loop) showProgress() {
	l.route.stats.Update(func(s *routestats.Stats) {
		l.sender.FillStats(s)
		countStored(s, l.parked)
		l.showLag(s)
		l.dropInheritedProblems(s)
	})
}
