package route_test

import (
	"context"
	"errors"
	"strconv"
	"time"

	"github.com/relay/relay"
)

// modelSink is the world as a sink.
type modelSink struct{ *world }

func (modelSink) Features() relay.SinkFeatures { return relay.SinkFeatures{} }

func (w *world) Connect(context.Context, relay.WriteOptions) (relay.Writer, error) {
	if err := w.hook(&w.onConnect); err != nil || w.transactions == nil {
		return &modelWriter{world: w}, err
	}
	writer := &modelTransactor{modelWriter: &modelWriter{world: w}}
	w.with(func() { w.transactions.owner, writer.provisional = writer, []string{} })
	return writer, nil
}

type modelWriter struct {
	*world
	// provisional is nil unless the writer has transactions.
	provisional []string
}

func (*modelWriter) Close() {}

func (*modelWriter) Features() relay.WriterFeatures { return relay.WriterFeatures{} }

func (w *modelWriter) Limits() relay.CallLimits { return w.limits }

// Lane gives each aggregate of a serial sink one of two. An event with a type has a lane to itself, in a destination of that name.
func (w *modelWriter) Lane(_ context.Context, event *relay.Event) (lane relay.Lane, _ error) {
	if w.onePartition {
		return relay.Lane{Destination: event.Type}, nil
	}
	if event.Type != "" && !w.oneDestination {
		return relay.Lane{Destination: event.Type, Partition: int32(event.Mark.Minor)}, nil
	}
	if w.limits.Serial {
		lane.Partition = int32(event.AggregateID[0] % 2)
	}
	return lane, nil
}

func (w *modelWriter) Publish(ctx context.Context, _ relay.Lane, events []*relay.Event) []relay.Result {
	var judge func(context.Context, *relay.Event) error
	var judgeCall func(context.Context, []*relay.Event) error
	w.with(func() {
		w.calls, w.open, judge, judgeCall = w.calls+1, w.open+1, w.onEvent, w.onCall
		w.mostOpen = max(w.mostOpen, w.open)
	})
	defer w.with(func() { w.open-- })
	var failure error
	if judgeCall != nil {
		failure = judgeCall(ctx, events)
	}
	results := make([]relay.Result, len(events))
	for i, event := range events {
		err := failure
		if err == nil && judge != nil {
			err = judge(ctx, event)
		}
		results[i] = relay.ResultOf(err)
		if asked, ok := errors.AsType[comeBackIn](err); ok {
			results[i].RetryAfter = time.Duration(asked)
		}
		if err == nil {
			w.store(event)
		} else if w.limits.Serial && failure == nil {
			failure = errors.New("an earlier one failed")
		}
	}
	return results
}

func (w *modelWriter) store(event *relay.Event) {
	w.with(func() {
		if w.provisional != nil {
			w.provisional = append(w.provisional, event.ID)
		} else {
			w.sent = append(w.sent, event.ID)
		}
	})
}

// modelTransactions is a broker's side of exactly once.
type modelTransactions struct {
	owner     *modelTransactor
	tokens    int
	committed string
}

type modelTransactor struct {
	*modelWriter
	token string
}

func (t *modelTransactor) Features() relay.WriterFeatures { return relay.WriterFeatures{Transactor: t} }

func (t *modelTransactor) Prepare(context.Context) (string, error) {
	t.with(func() {
		t.transactions.tokens++
		t.token = strconv.Itoa(t.transactions.tokens)
	})
	return t.token, nil
}

func (t *modelTransactor) Commit(context.Context) (err error) {
	t.with(func() {
		if t.transactions.owner != t {
			err = errDown
			return
		}
		t.sent, t.provisional, t.transactions.committed = append(t.sent, t.provisional...), []string{}, t.token
	})
	return err
}

func (t *modelTransactor) Committed(_ context.Context, token string) (committed bool, _ error) {
	t.with(func() { committed = t.transactions.committed == token })
	return committed, nil
}

// failing is an onEvent that fails one event.
func failing(id string, err error) func(context.Context, *relay.Event) error {
	return func(_ context.Context, event *relay.Event) error {
		if event.ID == id {
			return err
		}
		return nil
	}
}

func hanging(ctx context.Context, _ *relay.Event) error {
	<-ctx.Done()
	return ctx.Err()
}
