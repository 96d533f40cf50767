package publisher

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/natssubject"
	"github.com/relay/relay/internal/panics"
)

const (
	// maxSubjects bounds what events can make the route remember.
	maxSubjects = 10_000
	// sharedLane is the lane of all further subjects. Its name has a space, so it is no valid subject.
	sharedLane = "other subjects"
)

type writer struct {
	sink     *Sink
	encoder  format.Encoder
	options  relay.WriteOptions
	dialer   *dialer
	conn     *nats.Conn
	streams  jetstream.JetStream
	denials  denials
	interest interest
	acks     ackWatch
	// fixed is set unless events choose the subject.
	fixed bool

	// Only Lane uses these. The subjects have been checked, and each is its own key.
	subjects map[string]string
	name     []byte
}

func (w *writer) Features() relay.WriterFeatures {
	features := relay.WriterFeatures{Reread: w.reread}
	if w.fixed {
		features.Destination, _ = w.sink.Subject.Literal()
	}
	return features
}

// Limits are not Serial: the server stores a message after refusing the one before it.
func (w *writer) Limits() relay.CallLimits {
	return relay.CallLimits{Events: 128, Bytes: 1 << 20, GroupByID: true}
}

func (w *writer) Lane(_ context.Context, event *relay.Event) (relay.Lane, error) {
	var err error
	if w.name, err = w.sink.Subject.Append(w.name[:0], event); err != nil {
		return relay.Lane{}, err
	}
	subject, known := w.subjects[string(w.name)]
	if !known {
		subject = string(w.name)
		if err := natssubject.Check(subject); err != nil {
			err = fmt.Errorf("its subject would be %.300q, but %w%s", subject, err, w.sink.Subject.SlugAdvice(event))
			return relay.Lane{}, relay.Rejected.Wrap(err)
		}
		if len(w.subjects) == maxSubjects {
			return relay.Lane{Destination: sharedLane}, nil
		}
		w.subjects[subject] = subject
	}
	return relay.Lane{Destination: subject}, nil
}

func (w *writer) Close() {
	w.dialer.closeSocket()
	w.conn.Close()
}

func (w *writer) Publish(ctx context.Context, lane relay.Lane, events []*relay.Event) []relay.Result {
	if lane.Destination != sharedLane {
		return w.publish(ctx, lane.Destination, events)
	}
	results := make([]relay.Result, len(events))
	var open sync.WaitGroup
	for i, event := range events {
		subject, _ := w.sink.Subject.Append(nil, event) // Lane has checked it.
		open.Go(func() {
			crash := panics.Catch(func() error {
				results[i] = w.publish(ctx, string(subject), events[i:i+1])[0]
				return nil
			})
			if crash != nil {
				results[i] = relay.ResultOf(crash)
			}
		})
	}
	open.Wait()
	return results
}

func (w *writer) publish(ctx context.Context, subject string, events []*relay.Event) []relay.Result {
	if err := w.requireConsumer(ctx, subject); err != nil {
		return slices.Repeat([]relay.Result{relay.ResultOf(w.explain(subject, err))}, len(events))
	}
	errs := w.send(ctx, subject, events)
	// No answer from JetStream means either a subject that has no stream, or a stream that is electing its leader.
	unanswered := func(err error) bool { return errors.Is(err, jetstream.ErrNoStreamResponse) }
	streamless := slices.ContainsFunc(errs, unanswered) && w.lacksStream(ctx, subject)
	results := make([]relay.Result, len(events))
	for i, err := range errs {
		if streamless && unanswered(err) {
			err = jetstream.ErrStreamNotFound
		}
		results[i] = relay.ResultOf(w.explain(subject, err))
	}
	return results
}

// send has all its messages in flight at once, and keeps its deadline even if the client is stuck in a write.
func (w *writer) send(ctx context.Context, subject string, events []*relay.Event) []error {
	ctx, release := w.denials.watch(ctx, subject)
	defer release()
	acks := make([]chan error, len(events))
	for i, event := range events {
		acks[i] = make(chan error, 1)
		encoded, err := w.encoder.Encode(ctx, event)
		if err != nil {
			acks[i] <- encodeError{err}
			continue
		}
		message := w.message(subject, event, encoded)
		go func() {
			acks[i] <- panics.Catch(func() error {
				// A duplicate is acknowledged like any other.
				ack, err := w.streams.PublishMsg(ctx, message, jetstream.WithRetryAttempts(0))
				if err == nil {
					w.checkAck(ack)
				}
				return causeOf(ctx, err)
			})
		}()
	}
	errs := make([]error, len(events))
	for i, ack := range acks {
		select {
		case errs[i] = <-ack:
		case <-ctx.Done():
			errs[i] = context.Cause(ctx)
			if len(ack) > 0 {
				errs[i] = <-ack
			}
		}
	}
	return errs
}

func (w *writer) lacksStream(ctx context.Context, subject string) bool {
	err := withinDeadline(ctx, func() error {
		_, err := w.streamName(ctx, subject)
		return err
	})
	return errors.Is(err, jetstream.ErrStreamNotFound)
}
