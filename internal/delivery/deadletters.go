package delivery

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/internal/tracing"
	"github.com/relay/relay/ordering"
)

// The headers that a dead letter gains.
const (
	ReasonHeader = "dead_letter_reason"
	RouteHeader  = "dead_letter_route"
)

const (
	// lettersPerRound bounds the dead letters whose lanes are looked up before any is sent. A whole backlog may expire at once.
	lettersPerRound = 2000
	// failingRound is how long a round whose letters keep failing may keep newer letters waiting.
	failingRound = time.Second
)

// Target describes a route's dead-letter target.
type Target struct {
	Route, Name string
	// Connect is called on another goroutine, and only once there is a dead letter.
	Connect func(context.Context) (relay.Writer, error)
	// Of the Settings, Breaker does not apply, and Observe only lifts the Rate.
	Settings Settings
	// GivesUp makes a Misconfigured error the answer for the letters. Otherwise they wait, as for any other error.
	GivesUp bool
	Log     *slog.Logger
	Tracer  *tracing.Tracer
}

// Letter is a rejected or expired event. It stays unsettled in the route's window until the target has answered for it.
type Letter struct {
	Action ordering.Action
	Reason error
	// Result is the target's answer: Accepted, Rejected or Misconfigured. It is Retry for a letter that was withdrawn.
	Result relay.Result

	added    time.Time
	answered bool
}

// DeadLetters sends a route's dead letters to its target, in order for each aggregate, and retries until the target answers.
// It works in rounds. A round connects if that is needed, looks up the lanes of the first letters, and gives those to a Sender.
type DeadLetters struct {
	target    Target
	tasks     *Tasks
	admission *Admission
	answers   chan Answer
	logEvery  rate.Sometimes

	// waiting has the letters in order, including those of the round. finished has those that TakeAnswered has yet to return.
	waiting, finished []*Letter
	// round is nil between rounds.
	round *round
	// writer is nil unless the target is connected. While a round is being prepared, only that task may use it.
	writer relay.Writer
	// failures counts the rounds in a row that failed with no letter answered. The next may begin at nextRound.
	failures  int
	nextRound time.Time
	history   ordering.History
	// failure is the target's last error, and failingSince the time of the first. Both are zero after a success.
	failure      error
	failingSince time.Time
	// withdrawing is set from Withdraw until the round has ended.
	withdrawing bool
}

type round struct {
	// letters has the round's letters by the event that the target gets.
	letters map[*relay.Event]*Letter
	// sender is nil while the round is being prepared.
	sender *Sender
	began  time.Time
	// A round that is closing starts no call, and ends as soon as none is open. A failure closes the writer too.
	closing bool
	failure error
}

// NewDeadLetters does not connect.
func NewDeadLetters(target Target, tasks *Tasks) *DeadLetters {
	// The target's calls count neither against the pool that all routes share nor in the route's stats.
	pool := resilience.NewPool(target.Settings.InFlight)
	admission := NewAdmission(pool.Join(), routestats.NewRecorder(target.Name), target.Log)
	settings := Settings{InFlight: target.Settings.InFlight, Timeout: target.Settings.Timeout, Backoff: target.Settings.Backoff}
	if !target.Settings.Observe {
		settings.Rate = target.Settings.Rate
	}
	admission.Tune(settings)
	return &DeadLetters{
		target: target, tasks: tasks, admission: admission, answers: make(chan Answer), logEvery: rate.Sometimes{Interval: 5 * time.Second},
	}
}

// Add queues a letter.
func (d *DeadLetters) Add(now time.Time, action ordering.Action, reason error) {
	d.waiting = append(d.waiting, &Letter{Action: action, Reason: reason, added: now})
}

// Waiting returns about how many letters have no answer, and for how long the oldest has waited.
func (d *DeadLetters) Waiting(now time.Time) (letters int, longest time.Duration) {
	if len(d.waiting) == 0 {
		return 0, 0
	}
	return len(d.waiting), now.Sub(d.waiting[0].added)
}

// HasLive reports whether any letter that has no answer is from the source, and not from the store.
func (d *DeadLetters) HasLive() bool {
	return slices.ContainsFunc(d.waiting, func(letter *Letter) bool { return !letter.answered && letter.Action.Item.ParkedUnder == "" })
}

// Failure returns since when the target has been failing, and its last error. The error is nil if it is not failing.
func (d *DeadLetters) Failure() (since time.Time, last error) { return d.failingSince, d.failure }

// Withdraw answers every letter with Retry, as soon as the open calls have ended.
func (d *DeadLetters) Withdraw(now time.Time) {
	d.withdrawing = true
	if d.round == nil {
		d.answerWithdrawn()
		return
	}
	d.round.closing = true
	if d.round.sender != nil {
		d.reviewRound(now)
	}
}

func (d *DeadLetters) answerWithdrawn() {
	for _, letter := range d.waiting {
		d.answer(letter, relay.Result{Outcome: relay.Retry, Err: d.failure})
	}
	d.waiting = nil
	d.withdrawing = false
}

// Pending reports whether any letter has no answer yet.
func (d *DeadLetters) Pending() bool { return len(d.waiting) > 0 }

// Busy reports whether a round is being prepared or a call is open.
func (d *DeadLetters) Busy() bool {
	return d.round != nil && (d.round.sender == nil || d.round.sender.Window.Calls() > 0)
}

// Answers has the answers that the loop must pass to Settle.
func (d *DeadLetters) Answers() <-chan Answer { return d.answers }

// TakeAnswered returns the letters that have got their Result since the last call. Each aggregate's are in order.
func (d *DeadLetters) TakeAnswered() []*Letter {
	answered := d.finished
	d.finished = nil
	return answered
}

// Dispatch starts whatever may start now, and returns when time alone will let more start, or zero.
// The first context bounds connecting, and the second the calls.
func (d *DeadLetters) Dispatch(connecting, calls context.Context, now time.Time) (wakeAt time.Time) {
	if r := d.round; r != nil && r.sender != nil && len(d.waiting) > len(r.letters) && now.Sub(r.began) > failingRound && d.failure != nil {
		r.closing = true
		d.reviewRound(now)
	}
	switch {
	case !d.Pending():
	case d.round == nil && now.Before(d.nextRound):
		wakeAt = d.nextRound
	case d.round == nil:
		d.beginRound(connecting, calls, now)
	case d.round.sender != nil && !d.round.closing:
		_, wakeAt = d.round.sender.Dispatch(calls, now, false)
	}
	return wakeAt
}

func (d *DeadLetters) beginRound(connecting, calls context.Context, now time.Time) {
	r := &round{letters: map[*relay.Event]*Letter{}, began: now}
	d.round = r
	var events []*relay.Event
	for _, letter := range d.waiting[:min(len(d.waiting), lettersPerRound)] {
		event := letter.event(d.target.Route)
		events = append(events, event)
		r.letters[event] = letter
	}
	var items []ordering.Item
	d.tasks.Go(func() (err error) {
		items, err = d.prepare(connecting, calls, events)
		return err
	}, func(err error) {
		if err != nil {
			r.failure = err
			d.endRound(time.Now(), connecting.Err() != nil)
			return
		}
		settings := d.admission.settings
		limits := ordering.Limits{Call: d.writer.Limits(), Calls: settings.InFlight, Backoff: settings.WindowBackoff()}
		window := ordering.New(limits, ordering.Checkpoint{}, nil, &d.history)
		for _, item := range items {
			window.Add(item)
		}
		window.Shrink(time.Now())
		r.sender = &Sender{
			Writer: d.writer, Window: window, Admission: d.admission, Answers: d.answers,
			Log: d.target.Log, Tracer: d.target.Tracer, Route: d.target.Route, Target: d.target.Name,
		}
		d.reviewRound(time.Now())
	})
}

// event is the letter as the target gets it.
func (l *Letter) event(route string) *relay.Event {
	event := *l.Action.Item.Event
	event.Fault = nil
	headers := []relay.Header{{Name: ReasonHeader, Value: state.Abridge(l.Reason.Error())}, {Name: RouteHeader, Value: route}}
	for _, header := range event.Headers {
		if header.Name != ReasonHeader && header.Name != RouteHeader {
			headers = append(headers, header)
		}
	}
	event.Headers = headers
	return &event
}

// prepare runs on a goroutine of its own, and finds the lanes of the events.
func (d *DeadLetters) prepare(connecting, calls context.Context, events []*relay.Event) (items []ordering.Item, _ error) {
	if d.writer == nil {
		writer, err := d.target.Connect(connecting)
		if err != nil {
			return nil, err
		}
		d.writer = confirmEachCall(writer)
	}
	ctx, cancel := context.WithTimeout(calls, d.target.Settings.Timeout)
	defer cancel()
	placer := NewPlacer(d.writer)
	for _, event := range events {
		item, err := placer.placeUnchecked(ctx, event)
		if err != nil {
			return nil, err
		}
		items = append(items, item)
	}
	return items, nil
}

// Settle takes one of Answers.
func (d *DeadLetters) Settle(now time.Time, answer Answer) {
	r := d.round
	for i, result := range answer.Results {
		switch {
		case result.Outcome == relay.Accepted:
			d.answer(r.letters[answer.Events[i]], result)
			d.failure = nil
			d.failingSince = time.Time{}
		case result.Outcome == relay.Broken, result.Outcome == relay.Misconfigured && r.failure == nil:
			r.failure = result.Outcome.Wrap(result.Err)
			r.closing = true
		}
	}
	if settled := r.sender.Settle(now, answer); settled.Failed > 0 && r.failure == nil {
		d.recordFailure(now, settled.Failure.Err)
	}
	d.reviewRound(now)
}

func (d *DeadLetters) answer(letter *Letter, result relay.Result) {
	if !letter.answered {
		letter.answered = true
		letter.Result = result
		d.finished = append(d.finished, letter)
		d.failures = 0
	}
}

// reviewRound takes the target's rejections from the round's window, and ends the round if there is nothing to wait for.
func (d *DeadLetters) reviewRound(now time.Time) {
	r := d.round
	window := r.sender.Window
	for action, found := window.NextAction(); found; action, found = window.NextAction() {
		d.answer(r.letters[action.Item.Event], relay.ResultOf(relay.Rejected.Wrap(action.Reason)))
		window.Resolve(action)
	}
	if window.Calls() == 0 && (window.Unsettled() == 0 || r.closing) {
		d.endRound(now, false)
	}
}

// endRound leaves the letters that have no answer to the next round. If the route is stopping, a failure is not worth a log line.
func (d *DeadLetters) endRound(now time.Time, stopping bool) {
	r := d.round
	d.round = nil
	if r.failure != nil {
		// The writer may be broken, or a new one may have new credentials.
		d.Close()
		if result := relay.ResultOf(r.failure); result.Outcome == relay.Rejected || result.Outcome == relay.Misconfigured && d.target.GivesUp {
			for _, letter := range d.waiting[:len(r.letters)] {
				d.answer(letter, result)
			}
		} else {
			d.failures++
			d.nextRound = now.Add(d.target.Settings.Backoff.Delay(d.failures))
			if !stopping {
				d.recordFailure(now, r.failure)
			}
		}
	}
	d.waiting = slices.DeleteFunc(d.waiting, func(letter *Letter) bool { return letter.answered })
	if d.withdrawing {
		d.answerWithdrawn()
	}
}

func (d *DeadLetters) recordFailure(now time.Time, reason error) {
	if d.failure == nil {
		d.failingSince = now
	}
	d.failure = reason
	d.logEvery.Do(func() {
		d.target.Log.Warn("the dead-letter target failed; retrying", "target", d.target.Name, "reason", reason)
	})
}

// Close closes the target's writer, if it is connected. No task may be running.
func (d *DeadLetters) Close() {
	if d.writer != nil {
		d.writer.Close()
		d.writer = nil
	}
}
