package delivery_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/delivery"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/ordering"
)

var (
	errDown  = errors.New("down")
	quiet    = slog.New(slog.DiscardHandler)
	settings = delivery.Settings{InFlight: 2, Timeout: time.Second, Backoff: backoff.Policy{Base: time.Second, Max: time.Second}}
)

// fakeWriter takes one event in a call, and fails each event with its errors in turn.
type fakeWriter struct {
	features relay.WriterFeatures
	mutex    sync.Mutex
	errors   map[string][]error
	sent     []string
	closed   int
}

func (*fakeWriter) Limits() relay.CallLimits { return relay.CallLimits{Events: 1, Bytes: 1 << 20} }

func (*fakeWriter) Lane(context.Context, *relay.Event) (relay.Lane, error) { return relay.Lane{}, nil }

func (w *fakeWriter) Features() relay.WriterFeatures { return w.features }

func (w *fakeWriter) Close() { w.closed++ }

func (w *fakeWriter) Publish(_ context.Context, _ relay.Lane, events []*relay.Event) []relay.Result {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	id := events[0].ID
	if id == "panic" {
		panic("a bug")
	}
	if left := w.errors[id]; len(left) > 0 {
		w.errors[id] = left[1:]
		return []relay.Result{relay.ResultOf(left[0])}
	}
	w.sent = append(w.sent, id)
	return []relay.Result{{Outcome: relay.Accepted}}
}

// itemOf takes a name like "a1", whose letter is the aggregate.
func itemOf(name string) ordering.Item {
	return ordering.Item{Event: &relay.Event{ID: name, AggregateID: name[:1]}, Aggregate: uint64(name[0])}
}

type bench struct {
	sender  *delivery.Sender
	answers chan delivery.Answer
	pool    *resilience.Pool
	stats   *routestats.Recorder
}

func newBench(writer *fakeWriter, settings delivery.Settings, names ...string) bench {
	b := bench{answers: make(chan delivery.Answer), pool: resilience.NewPool(10), stats: routestats.NewRecorder("p/s")}
	admission := delivery.NewAdmission(b.pool.Join(), b.stats, quiet)
	admission.Tune(settings)
	window := ordering.New(ordering.Limits{Call: writer.Limits(), Calls: settings.InFlight, Backoff: settings.WindowBackoff()}, ordering.Checkpoint{}, nil, &ordering.History{})
	for _, name := range names {
		window.Add(itemOf(name))
	}
	b.sender = &delivery.Sender{Writer: writer, Window: window, Admission: admission, Answers: b.answers, Log: quiet}
	return b
}

// alarm returns nil for the zero time.
func alarm(at time.Time) <-chan time.Time {
	if at.IsZero() {
		return nil
	}
	return time.After(time.Until(at))
}

// drain plays the route's loop until every event is settled.
func (b bench) drain(ctx context.Context) {
	for !b.sender.Window.Idle() {
		_, wakeAt := b.sender.Dispatch(ctx, time.Now(), false)
		select {
		case answer := <-b.answers:
			b.sender.Settle(time.Now(), answer)
		case <-alarm(wakeAt):
		}
	}
}

func TestSenderRetriesInOrderThroughAnOpenBreaker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		writer := &fakeWriter{errors: map[string][]error{"a1": {errDown, errDown, errDown}}}
		withBreaker := settings
		withBreaker.Breaker = resilience.BreakerSettings{MinCalls: 2, FailurePercent: 50, OpenFor: time.Minute}
		b := newBench(writer, withBreaker, "a1", "a2")
		b.drain(t.Context())
		stats := b.stats.Stats()
		if fmt.Sprint(writer.sent) != "[a1 a2]" || stats.Counts.BreakerTransitions["open"] != 2 || stats.Breaker != resilience.Closed {
			t.Errorf("sent %v, with the transitions %v", writer.sent, stats.Counts.BreakerTransitions)
		}
	})
}

func TestSenderKeepsToItsRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limited := settings
		limited.Rate = 1
		b := newBench(&fakeWriter{}, limited, "a1", "b2", "c3")
		began := time.Now()
		b.drain(t.Context())
		if took := time.Since(began).Round(time.Second); took != 2*time.Second || b.stats.Stats().Counts.LimitHits["rate"] == 0 {
			t.Errorf("three events took %s", took)
		}
	})
}

func TestPanicInACallBreaksTheWriterAndFreesThePool(t *testing.T) {
	b := newBench(&fakeWriter{}, settings, "panic")
	b.sender.Dispatch(t.Context(), time.Now(), false)
	if answer := <-b.answers; answer.Results[0].Outcome != relay.Broken || b.pool.Usage().Used != 0 {
		t.Errorf("the answer is %+v, and the pool %+v", answer.Results, b.pool.Usage())
	}
}

// sendLetters plays the route's loop until the target has answered for every letter.
func sendLetters(ctx context.Context, connect func(context.Context) (relay.Writer, error), names ...string) (answered string) {
	tasks := delivery.NewTasks(ctx)
	letters := delivery.NewDeadLetters(delivery.Target{Connect: connect, Settings: settings, GivesUp: true, Log: quiet}, tasks)
	for _, name := range names {
		letters.Add(time.Now(), ordering.Action{Item: itemOf(name)}, errDown)
	}
	for letters.Pending() {
		wakeAt := letters.Dispatch(ctx, ctx, time.Now())
		select {
		case answer := <-letters.Answers():
			letters.Settle(time.Now(), answer)
		case finish := <-tasks.Finished():
			finish()
		case <-alarm(wakeAt):
		}
		for _, letter := range letters.TakeAnswered() {
			answered += fmt.Sprint(letter.Action.Item.Event.ID, " ", letter.Result.Outcome, "; ")
		}
	}
	return answered
}

func TestDeadLettersOutlastAFailingTarget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		writer := &fakeWriter{errors: map[string][]error{"a2": {errDown, relay.Broken.Wrap(errDown)}, "a3": {relay.Rejected.Wrap(errDown)}}}
		connects := 0
		got := sendLetters(t.Context(), func(context.Context) (relay.Writer, error) {
			connects++
			if connects == 1 {
				return nil, errDown
			}
			return writer, nil
		}, "a1", "a2", "a3", "a4")
		if got != "a1 accepted; a2 accepted; a3 rejected; a4 accepted; " || len(writer.sent) != 3 || connects != 3 || writer.closed != 1 {
			t.Errorf("%ssent %v over %d connections", got, writer.sent, connects)
		}
	})
}

func TestMisconfiguredTargetAnswersForTheRestOfTheRound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		writer := &fakeWriter{errors: map[string][]error{"a2": {relay.Misconfigured.Wrap(errDown)}}}
		got := sendLetters(t.Context(), func(context.Context) (relay.Writer, error) { return writer, nil }, "a1", "a2", "a3")
		if got != "a1 accepted; a2 misconfigured; a3 misconfigured; " {
			t.Error(got)
		}
	})
}

// failOnce returns a relay.WriterFeatures.Confirm.
func failOnce(err error) func(context.Context) error {
	return func(context.Context) error {
		defer func() { err = nil }()
		return err
	}
}

func TestUnconfirmedDeadLetterIsSentAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		writer := &fakeWriter{features: relay.WriterFeatures{Confirm: failOnce(errDown)}}
		got := sendLetters(t.Context(), func(context.Context) (relay.Writer, error) { return writer, nil }, "a1")
		if got != "a1 accepted; " || len(writer.sent) != 2 {
			t.Errorf("%ssent %v", got, writer.sent)
		}
	})
}

func TestCheckpointIsReleasedOnlyOnceConfirmed(t *testing.T) {
	for answer, want := range map[error]int{errDown: 1, relay.Broken.Wrap(errDown): 0} {
		synctest.Test(t, func(t *testing.T) {
			confirmation := delivery.NewConfirmation(&fakeWriter{features: relay.WriterFeatures{Confirm: failOnce(answer)}}, nil)
			confirmation.Hold(relay.StoreWrite{})
			if released := confirmation.Release(confirmation.Ask(t.Context(), time.Second)); len(released) != want {
				t.Errorf("after %s, %d writes were released", relay.ResultOf(answer).Outcome, len(released))
			}
		})
	}
}

// ledger is both a transactional sink and a store, and logs what it is asked.
type ledger struct {
	steps      []string
	stored     relay.Checkpoint
	flushError error
	committed  string
}

func (*ledger) Prepare(context.Context) (string, error) { return "token", nil }

func (l *ledger) Commit(context.Context) error {
	l.steps = append(l.steps, "commit")
	l.committed = "token"
	return nil
}

func (l *ledger) Committed(_ context.Context, token string) (bool, error) {
	return token == l.committed, nil
}

func (l *ledger) LastOffered() relay.Checkpoint { return l.stored }

func (l *ledger) Flush(_ context.Context, write relay.StoreWrite) error {
	l.steps = append(l.steps, fmt.Sprintf("store %s and unpark %v", write.Checkpoint.Position, write.Unpark))
	l.stored = *write.Checkpoint
	return l.flushError
}

func TestPendingCheckpointHoldsOnlyIfTheSinkHasCommitted(t *testing.T) {
	for flushError, want := range map[error]string{
		nil:                "store 1 and unpark []; commit; store 2 and unpark [7]",
		relay.ErrLeaseLost: "store 1 and unpark []; store 1 and unpark []",
	} {
		l := &ledger{stored: relay.Checkpoint{Position: "1"}, flushError: flushError}
		transaction := delivery.Transaction{Sink: l}
		next := relay.StoreWrite{Checkpoint: &relay.Checkpoint{Position: "2"}, Unpark: []uint64{7}}
		if err := transaction.Commit(t.Context(), l, next); !errors.Is(err, flushError) {
			t.Errorf("the commit gave %v", err)
		}
		if _, _, _, err := state.DecodePending(l.stored); err != nil {
			t.Error(err)
		}
		// The leader crashes here, and the next one finds the pending checkpoint.
		l.flushError = nil
		testkit.Check(t, l.Flush(t.Context(), testkit.Must(delivery.ResolvePending(t.Context(), l, l.stored))(t)))
		if got := strings.Join(l.steps, "; "); got != want || l.stored.Pending != nil {
			t.Errorf("the steps are %q, want %q", got, want)
		}
	}
}
