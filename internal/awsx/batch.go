package awsx

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/aws/smithy-go"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
)

// Batcher publishes through an API that takes several entries in a request, and answers for each.
type Batcher[Entry any] struct {
	// RequestBytes bounds the sum of a request's entries. A larger entry is sent alone.
	RequestBytes int
	Encoder      format.Encoder
	// NewEntry returns an event's entry and its size as the service counts it. An error rejects the event.
	NewEntry func(*relay.Event, format.Message) (Entry, int, error)
	// Send makes one request. Unless that fails as a whole, it returns each entry's
	// error in order, wrapped in its outcome.
	Send func(context.Context, []Entry) ([]error, error)
	// BlamesAnEntry reports whether a request failed through what one of its entries holds.
	BlamesAnEntry func(error) bool
	// MayBlameAnEntry, unless nil, reports an error that can come from one entry's content or from a missing privilege.
	// Such an entry is rejected only if another entry of the same call was stored.
	MayBlameAnEntry func(error) bool
	// Explain adds the destination, and any cure, to an error.
	Explain func(relay.Outcome, error) error
}

// ErrUnmentioned is for an entry that a reply lists neither as stored nor as failed.
var ErrUnmentioned = errors.New("the reply did not mention this message")

// Publish makes more than one request only if encoding has made the events too
// large for one, or to find the entry for which a whole request was refused.
func (b Batcher[Entry]) Publish(ctx context.Context, events []*relay.Event) []relay.Result {
	results := make([]relay.Result, len(events))
	request, owed, requestSize := make([]Entry, 0, len(events)), make([]*relay.Result, 0, len(events)), 0
	for i, event := range events {
		message, err := b.Encoder.Encode(ctx, event)
		if err != nil {
			results[i] = relay.ResultOf(err)
			continue
		}
		entry, size, err := b.NewEntry(event, message)
		if err != nil {
			results[i] = relay.ResultOf(relay.Rejected.Wrap(err))
			continue
		}
		if len(request) > 0 && requestSize+size > b.RequestBytes {
			b.send(ctx, request, owed[len(owed)-len(request):])
			request, requestSize = nil, 0
		}
		request, owed, requestSize = append(request, entry), append(owed, &results[i]), requestSize+size
	}
	if len(request) > 0 {
		b.send(ctx, request, owed[len(owed)-len(request):])
	}
	b.explain(owed)
	return results
}

// explain completes the errors of the entries that were sent.
func (b Batcher[Entry]) explain(sent []*relay.Result) {
	anyStored := slices.ContainsFunc(sent, func(result *relay.Result) bool { return result.Outcome == relay.Accepted })
	for _, result := range sent {
		if outcome, err := result.Outcome, result.Err; err != nil {
			if anyStored && b.mayBlameAnEntry(err) {
				outcome = relay.Rejected
			}
			*result = relay.ResultOf(b.Explain(outcome, err))
		}
	}
}

func (b Batcher[Entry]) mayBlameAnEntry(err error) bool {
	return b.MayBlameAnEntry != nil && b.MayBlameAnEntry(err)
}

func (b Batcher[Entry]) send(ctx context.Context, request []Entry, owed []*relay.Result) {
	each, err := b.Send(ctx, request)
	switch {
	case err == nil && len(each) != len(request):
		err = fmt.Errorf("the reply has %d results for %d entries", len(each), len(request))
	case err == nil:
	case !b.BlamesAnEntry(err) && (len(request) == 1 || !b.mayBlameAnEntry(err)):
		err = Outcome(err).Wrap(err)
	case len(request) == 1:
		err = relay.Rejected.Wrap(err)
	default:
		// The refusal does not say which entry it means.
		half := len(request) / 2
		b.send(ctx, request[:half], owed[:half])
		b.send(ctx, request[half:], owed[half:])
		return
	}
	for i, result := range owed {
		failure := err
		if err == nil {
			failure = each[i]
		}
		*result = relay.ResultOf(failure)
	}
}

// EntryError is the failure of one entry. The outcome is for a code that is not common to all services.
func EntryError(code, message string, otherwise relay.Outcome) error {
	outcome, known := CodeOutcome(code)
	if !known {
		outcome = otherwise
	}
	return outcome.Wrap(&cutError{fmt.Sprintf("%.100s: %.500s", code, message), &smithy.GenericAPIError{Code: code}})
}

// FailAll gives every event of a call the same error.
func FailAll(events []*relay.Event, err error) []relay.Result {
	results := make([]relay.Result, len(events))
	for i := range results {
		results[i] = relay.ResultOf(err)
	}
	return results
}
