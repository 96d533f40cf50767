package shards

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/panics"
)

// listing is the result of one look at the stream's shards.
type listing struct {
	shards []Shard
	// gone are the missing parents that the service says do not exist.
	gone []string
	// ended is the gap that follows the stream's last record, once the stream has been turned off or replaced.
	ended error
	err   error
}

// lister lists the stream's shards for the reader, on a goroutine of its own.
type lister struct {
	config   *Config
	client   *client
	shared   *shared
	listings chan listing
	// The reader sends a request, with the parents that it is missing, while it waits for a shard.
	requests chan []string
	// The reader sets foundShard when it starts a shard, which ends the backoff between requests.
	foundShard atomic.Bool
}

// run lists the stream now and then, and sooner on request.
func (l *lister) run(ctx context.Context) {
	period := max(10*l.config.Interval, time.Second)
	onRequest := backoff.Policy{Base: 100 * time.Millisecond, Max: period / 2}
	for requests := 0; ; {
		var missing []string
		select {
		case missing = <-l.requests:
			requests++
			backoff.Sleep(ctx, onRequest.Delay(requests))
		case <-time.After(period):
			requests = 0
		case <-ctx.Done():
			return
		}
		var next listing
		err := panics.Catch(func() (err error) {
			next, err = l.list(ctx, missing)
			return err
		})
		next.err = err
		if !send(ctx, l.listings, next) || err != nil {
			return
		}
		if l.foundShard.Swap(false) {
			requests = 0
		}
	}
}

// list lists the stream, and asks the service about each missing parent that is still not listed.
func (l *lister) list(ctx context.Context, missing []string) (found listing, err error) {
	stream := l.shared.start.Stream
	current, err := l.client.describe(ctx)
	switch {
	case errors.Is(err, ErrGone):
		// Only ErrUnfed is sticky. Any other gap here lasts by itself, or comes from a mistake in the config and ends with it.
		reason := fmt.Errorf("the table no longer feeds %s, so later changes are in no stream (%s)", stream, err.Error())
		found.ended = &relay.GapError{Reason: reason, Sticky: errors.Is(err, ErrUnfed)}
	case current.ID != "" && current.ID != stream:
		found.ended = relay.Gapf("%s has been replaced by %s, and changes between the two are in neither", stream, current.ID)
		if l.config.viaKinesis() { // A Kinesis stream is read by its name, which may now be the new stream's.
			return found, found.ended
		}
	case err != nil:
		return found, err
	default:
		l.shared.retention.Store(l.shared.retention.Load().withPeriod(current.Retention, l.client.service.Now()))
	}
	found.shards, err = l.client.list(ctx, stream)
	if err == nil {
		found.gone, err = l.findGone(ctx, missing, found.shards)
	}
	return found, explainByEnd(err, found.ended)
}

// explainByEnd attributes missing records to the stream's end, if it has ended. Any other failure may be temporary.
func explainByEnd(failure, ended error) error {
	switch {
	case failure == nil || ended == nil:
		return failure
	case errors.Is(failure, ErrGone), errors.Is(failure, ErrTrimmed), errors.Is(failure, relay.ErrGap):
		return ended
	}
	return fmt.Errorf("%w; after the last record comes a %v", failure, ended) //nolint:errorlint // It is no gap yet.
}

// findGone returns the missing shards that are not listed, and for which the service gives no iterator.
func (l *lister) findGone(ctx context.Context, missing []string, listed []Shard) ([]string, error) {
	missing = slices.Compact(slices.Sorted(slices.Values(missing)))
	gone := make([]string, len(missing))
	probes, ctx := errgroup.WithContext(ctx)
	probes.SetLimit(parallelOpens)
	for i, id := range missing {
		if isListed(listed, id) {
			continue
		}
		probe := func() (string, error) {
			_, err := l.client.service.Iterator(ctx, l.shared.start.Stream, id, "", time.Time{})
			if errors.Is(err, ErrGone) || errors.Is(err, ErrTrimmed) {
				return id, nil
			}
			return "", err
		}
		probes.Go(func() error {
			return panics.Catch(func() (err error) {
				gone[i], err = retry(ctx, l.client, probe)
				return err
			})
		})
	}
	err := probes.Wait()
	return slices.DeleteFunc(gone, func(id string) bool { return id == "" }), err
}
