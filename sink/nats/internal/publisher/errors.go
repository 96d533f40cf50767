package publisher

import (
	"errors"
	"fmt"
	"net"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/panics"
)

// encodeError is an encoder's error, which has its outcome already.
type encodeError struct{ error }

const domainHint = "or set domain if the stream is in another JetStream domain"

// explain gives an error its outcome, and names the subject. It returns nil for nil.
func (w *writer) explain(subject string, err error) error {
	if failed, ok := errors.AsType[encodeError](err); ok {
		return failed.error
	}
	if err == nil || errors.Is(err, panics.ErrPanic) {
		return err
	}
	outcome, err := w.classify(err)
	return outcome.Wrap(fmt.Errorf("NATS subject %.300s: %w", subject, err))
}

// classify returns an error's outcome, and the error with any fix.
func (w *writer) classify(err error) (relay.Outcome, error) {
	// An event is blamed for a subject that it chose, so that the other subjects go on.
	badSubject := relay.Rejected
	if w.fixed {
		badSubject = relay.Misconfigured
	}
	refusal, refused := errors.AsType[*jetstream.APIError](err)
	unanswered := errors.Is(err, jetstream.ErrJetStreamNotEnabled) || errors.Is(err, nats.ErrNoResponders)
	switch {
	case errors.Is(err, jetstream.ErrStreamNotFound):
		return badSubject, errors.New("no stream listens on it; create one, add the subject to one, " + domainHint)
	case errors.Is(err, errMayNotPublish), errors.Is(err, errNoConsumer):
		return badSubject, err
	case errors.Is(err, errMayNotSubscribe), errors.Is(err, errMayNotUseAPI):
		return relay.Misconfigured, err
	case errors.Is(err, nats.ErrMaxPayload):
		return relay.Rejected, fmt.Errorf("%w; the server's max_payload is %d bytes, headers included", err, w.conn.MaxPayload())
	case unanswered && w.sink.Domain != "":
		return relay.Retry, fmt.Errorf("JetStream domain %s does not answer; "+
			"check the leaf node's connection to it, and the key domain", w.sink.Domain)
	case unanswered:
		return relay.Misconfigured, errors.New("JetStream does not answer; turn it on for the server and the account, " + domainHint)
	case errors.Is(err, jetstream.ErrInvalidJSAck):
		return relay.Retry, fmt.Errorf("%w; something other than a stream answers on this subject", err)
	case errors.Is(err, nats.ErrConnectionClosed), errors.Is(err, nats.ErrDisconnected), errors.Is(err, net.ErrClosed):
		return relay.Broken, err
	case refused:
		return refusalOutcome(refusal.ErrorCode), err
	}
	return relay.Retry, err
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
