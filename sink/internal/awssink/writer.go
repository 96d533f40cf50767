// Package awssink is what the sinks for SQS, SNS, Kinesis and EventBridge share.
package awssink

import (
	"context"
	"fmt"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/awsx"
)

// API is a service's call that takes several entries in one request, and answers for each.
type API[Entry any] interface {
	// Limits are the writer's. Bytes also bounds the sum of a request's entries, and a larger entry is sent alone.
	Limits() relay.CallLimits
	// NewEntry returns an event's entry and its size as the service counts it. An error rejects the event.
	NewEntry(*relay.Event, format.Message) (Entry, int, error)
	// Send makes one request. Unless that fails as a whole, Send returns each entry's error in order, wrapped in its outcome.
	Send(context.Context, []Entry) ([]error, error)
	// BlamesEntry reports whether a whole request failed because of what one of its entries holds.
	BlamesEntry(error) bool
}

// Writer implements relay.Writer on an API.
type Writer[Entry any] struct {
	API         API[Entry]
	Destination Destination
	Encoder     format.Encoder
	// Settings is nil if the destination's settings may not be read.
	Settings *Recheck
	// MayBlameEntry, unless nil, reports an error that can come from one entry's content or from a missing privilege.
	// Such an entry is rejected only if another entry of the same call was stored.
	MayBlameEntry func(error) bool
	// Optional is what Features returns. Its Destination names the writer's only lane.
	Optional relay.WriterFeatures
}

// Limits implements relay.Writer.
func (w *Writer[Entry]) Limits() relay.CallLimits { return w.API.Limits() }

// Features implements relay.Writer.
func (w *Writer[Entry]) Features() relay.WriterFeatures { return w.Optional }

// Lane is the same for all events.
func (w *Writer[Entry]) Lane(context.Context, *relay.Event) (relay.Lane, error) {
	return relay.Lane{Destination: w.Optional.Destination}, nil
}

// Close does nothing, since the SDK's idle connections time out.
func (w *Writer[Entry]) Close() {}

// Publish makes more than one request only if encoding has made the events too
// large for one, or to find the entry for which a whole request was refused.
func (w *Writer[Entry]) Publish(ctx context.Context, _ relay.Lane, events []*relay.Event) []relay.Result {
	if err := w.Settings.check(ctx); err != nil {
		return slices.Repeat([]relay.Result{relay.ResultOf(err)}, len(events))
	}
	results := make([]relay.Result, len(events))
	// sent[i] is the result of entries[i]. The next request begins at the index first.
	entries, sent := make([]Entry, 0, len(events)), make([]*relay.Result, 0, len(events))
	first, requestSize := 0, 0
	maxRequestSize := w.Limits().Bytes
	for i, event := range events {
		entry, size, err := w.newEntry(ctx, event)
		if err != nil {
			results[i] = relay.ResultOf(err)
			continue
		}
		if first < len(entries) && requestSize+size > maxRequestSize {
			w.send(ctx, entries[first:], sent[first:])
			first = len(entries)
			requestSize = 0
		}
		entries = append(entries, entry)
		sent = append(sent, &results[i])
		requestSize += size
	}
	if first < len(entries) {
		w.send(ctx, entries[first:], sent[first:])
	}
	w.explain(sent)
	return results
}

func (w *Writer[Entry]) newEntry(ctx context.Context, event *relay.Event) (entry Entry, size int, err error) {
	message, err := w.Encoder.Encode(ctx, event)
	if err != nil {
		return entry, 0, err
	}
	if entry, size, err = w.API.NewEntry(event, message); err != nil {
		return entry, 0, relay.Rejected.Wrap(err)
	}
	return entry, size, nil
}

// send sets the result of each entry.
func (w *Writer[Entry]) send(ctx context.Context, entries []Entry, results []*relay.Result) {
	errs, err := w.API.Send(ctx, entries)
	switch {
	case err == nil && len(errs) == len(entries):
		for i, result := range results {
			*result = relay.ResultOf(errs[i])
		}
		return
	case err == nil:
		err = fmt.Errorf("the reply has %d results for %d entries", len(errs), len(entries))
	case len(entries) > 1 && (w.API.BlamesEntry(err) || w.mayBlameEntry(err)):
		// The refusal does not say which entry it means, so each half is sent by itself.
		half := len(entries) / 2
		w.send(ctx, entries[:half], results[:half])
		w.send(ctx, entries[half:], results[half:])
		return
	case w.API.BlamesEntry(err):
		err = relay.Rejected.Wrap(err)
	default:
		err = awsx.Outcome(err).Wrap(err)
	}
	for _, result := range results {
		*result = relay.ResultOf(err)
	}
}

// explain adds the destination, and any fix, to the errors of the entries that were sent.
func (w *Writer[Entry]) explain(sent []*relay.Result) {
	anyStored := slices.ContainsFunc(sent, func(result *relay.Result) bool { return result.Outcome == relay.Accepted })
	for _, result := range sent {
		if result.Err == nil {
			continue
		}
		if anyStored && w.mayBlameEntry(result.Err) {
			result.Outcome = relay.Rejected
		}
		result.Err = w.Destination.Explain(result.Outcome, result.Err)
	}
}

func (w *Writer[Entry]) mayBlameEntry(err error) bool {
	return w.MayBlameEntry != nil && w.MayBlameEntry(err)
}
