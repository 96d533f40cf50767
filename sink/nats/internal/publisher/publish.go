package publisher

import (
	"context"
	"errors"
	"fmt"
	"net"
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
	// sharedLane takes any further subjects. With its space, it is not one itself.
	sharedLane = "other subjects"
)

type writer struct {
	*Sink
	encoder  format.Encoder
	options  relay.WriteOptions
	dialer   *dialer
	conn     *nats.Conn
	streams  jetstream.JetStream
	denials  denials
	interest interest
	// fixed is set unless events choose the subject.
	fixed bool
	// earlier has the sequence numbers that streams acknowledged before this writer connected, and seen
	// the streams that have answered it. The mutex of Sink.acknowledged guards both.
	earlier map[string]uint64
	seen    map[string]bool

	// Only Lane uses these. The subjects have been checked, and each is its own key.
	subjects map[string]string
	name     []byte
}

// Limits are not Serial: the server stores a message after refusing the one before it.
func (w *writer) Limits() relay.CallLimits {
	return relay.CallLimits{Events: 128, Bytes: 1 << 20, GroupByID: true}
}

func (w *writer) Lane(_ context.Context, event *relay.Event) (relay.Lane, error) {
	var err error
	if w.name, err = w.Subject.Append(w.name[:0], event); err != nil {
		return relay.Lane{}, relay.Rejected.Wrap(err)
	}
	subject, known := w.subjects[string(w.name)]
	if !known {
		subject = string(w.name)
		if err := natssubject.Check(subject); err != nil {
			return relay.Lane{}, relay.Rejected.Wrap(fmt.Errorf("its subject would be %.300q, but %w%s", subject, err, w.Subject.SlugAdvice(event)))
		}
		if len(w.subjects) == maxSubjects {
			return relay.Lane{Destination: sharedLane}, nil
		}
		w.subjects[subject] = subject
	}
	return relay.Lane{Destination: subject}, nil
}

func (w *writer) Close() {
	w.dialer.hangUp()
	w.conn.Close()
}

func (w *writer) Publish(ctx context.Context, lane relay.Lane, events []*relay.Event) []relay.Result {
	if lane.Destination != sharedLane {
		return w.publish(ctx, lane.Destination, events)
	}
	results := make([]relay.Result, len(events))
	var open sync.WaitGroup
	for i, event := range events {
		subject, _ := w.Subject.Append(nil, event) // Lane has checked it.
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
		if !errors.Is(err, panics.ErrPanic) {
			err = w.explain(subject, err)
		}
		return slices.Repeat([]relay.Result{relay.ResultOf(err)}, len(events))
	}
	errs := w.send(ctx, subject, events)
	// Silence from JetStream is either a subject that has no stream, or a stream that is electing its leader.
	silence := jetstream.ErrNoStreamResponse
	unanswered := func(err error) bool { return errors.Is(err, silence) }
	streamless := slices.ContainsFunc(errs, unanswered) && w.lacksStream(ctx, subject)
	results := make([]relay.Result, len(events))
	for i, err := range errs {
		if streamless && unanswered(err) {
			err = jetstream.ErrStreamNotFound
		}
		if failed, ok := errors.AsType[encodeError](err); ok {
			err = failed.error
		} else if err != nil && !errors.Is(err, panics.ErrPanic) {
			err = w.explain(subject, err)
		}
		results[i] = relay.ResultOf(err)
	}
	return results
}

// encodeError is an encoder's error, which has its outcome already.
type encodeError struct{ error }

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
			if errs[i] = context.Cause(ctx); len(ack) > 0 {
				errs[i] = <-ack
			}
		}
	}
	return errs
}

func (w *writer) lacksStream(ctx context.Context, subject string) bool {
	ctx, release := w.denials.watch(ctx, apiPrefix)
	defer release()
	answer := make(chan error, 1)
	go func() {
		answer <- panics.Catch(func() error {
			_, err := w.streams.StreamNameBySubject(ctx, subject)
			return err
		})
	}()
	select {
	case err := <-answer:
		return errors.Is(err, jetstream.ErrStreamNotFound)
	case <-ctx.Done():
		return false
	}
}

// explain blames the event for a subject that the event chose, so that the other subjects go on.
func (w *writer) explain(subject string, err error) error {
	outcome, cure, ofSubject := relay.Retry, "", relay.Rejected
	if w.fixed {
		ofSubject = relay.Misconfigured
	}
	refusal, refused := errors.AsType[*jetstream.APIError](err)
	unanswered := errors.Is(err, jetstream.ErrJetStreamNotEnabled) || errors.Is(err, nats.ErrNoResponders)
	switch {
	case errors.Is(err, jetstream.ErrStreamNotFound):
		outcome, err = ofSubject, errors.New("no stream listens on it; create one, add the subject to one, or set domain if the stream is in another JetStream domain")
	case errors.Is(err, errMayNotPublish), errors.Is(err, errNoConsumer):
		outcome = ofSubject
	case errors.Is(err, errMayNotSubscribe), errors.Is(err, errMayNotAsk):
		outcome = relay.Misconfigured
	case errors.Is(err, nats.ErrMaxPayload):
		outcome, cure = relay.Rejected, fmt.Sprintf("; the server's max_payload is %d bytes, headers included", w.conn.MaxPayload())
	case unanswered && w.Domain != "":
		err = fmt.Errorf("JetStream domain %s does not answer; check the leaf node's connection to it, and the key domain", w.Domain)
	case unanswered:
		outcome, err = relay.Misconfigured, errors.New("JetStream does not answer; turn it on for the server and the account, or set domain if the stream is in another JetStream domain")
	case errors.Is(err, jetstream.ErrInvalidJSAck):
		cure = "; something other than a stream answers on this subject"
	case errors.Is(err, nats.ErrConnectionClosed), errors.Is(err, nats.ErrDisconnected), errors.Is(err, net.ErrClosed):
		outcome = relay.Broken
	case refused:
		outcome = refusalOutcome(refusal.ErrorCode)
	}
	return outcome.Wrap(fmt.Errorf("NATS subject %.300s: %w%s", subject, err, cure))
}

func refusalOutcome(code jetstream.ErrorCode) relay.Outcome {
	const (
		messageTooLarge, headersTooLarge                     = 10054, 10097
		tooManyRequests, storeFailed, accountFull, outOfRoom = 10167, 10077, 10002, 10023
		offForAccount, off, sealed                           = 10039, 10076, 10109
	)
	switch code {
	case messageTooLarge, headersTooLarge:
		return relay.Rejected
	case tooManyRequests, storeFailed, accountFull, outOfRoom:
		return relay.Throttled
	case offForAccount, off, sealed:
		return relay.Misconfigured
	default:
		return relay.Retry
	}
}

// Features implements relay.Writer.
func (w *writer) Features() relay.WriterFeatures {
	return relay.WriterFeatures{Reread: w.Reread, Destination: w.Destination()}
}
