package shards

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/panics"
)

// parallelOpens bounds the iterators that are asked for at once.
const parallelOpens = 32

// survey is one look at the stream.
type survey struct {
	shards []Shard
	gone   []string
	// ended is the gap that follows the stream's last record, once it has been turned off or replaced.
	ended error
	err   error
}

// look lists the stream, and asks after each missing parent that is still not listed.
func (r *Reader) look(ctx context.Context, missing []string) (s survey) {
	current, err := r.describe(ctx)
	switch {
	case errors.Is(err, ErrGone):
		// Any other gap here lasts by itself, or was a slip in the config and heals with it.
		reason := fmt.Errorf("the table no longer feeds %s, so later changes are in no stream (%v)", r.start.Stream, err) //nolint:errorlint // It is a gap now.
		s.ended = &relay.GapError{Reason: reason, Sticky: errors.Is(err, ErrUnfed)}
	case current.ID != "" && current.ID != r.start.Stream:
		s.ended = relay.Gapf("%s has been replaced by %s, and changes between the two are in neither", r.start.Stream, current.ID)
		if r.viaKinesis() { // It is read by its name, which may now be the new one's.
			return survey{err: s.ended}
		}
	case err != nil:
		return survey{err: err}
	default:
		r.retention.Store(r.retention.Load().changed(current.Retention, r.service.Now()))
	}
	if s.shards, err = r.list(ctx, r.start.Stream); err != nil {
		return survey{err: blame(err, s.ended)}
	}
	if s.gone, err = r.probe(ctx, missing, s.shards); err != nil {
		return survey{err: blame(err, s.ended)}
	}
	return s
}

// blame puts missing records down to the stream's having ended, if it has. Any other failure may pass.
func blame(failure, ended error) error {
	switch {
	case ended == nil:
		return failure
	case errors.Is(failure, ErrGone), errors.Is(failure, ErrTrimmed), errors.Is(failure, relay.ErrGap):
		return ended
	}
	return fmt.Errorf("%w; after the last record comes a %v", failure, ended) //nolint:errorlint // It is no gap yet.
}

func (r *Reader) probe(ctx context.Context, missing []string, listed []Shard) ([]string, error) {
	unlisted := map[string]bool{}
	for _, id := range missing {
		unlisted[id] = true
	}
	for _, entry := range listed {
		delete(unlisted, entry.ID)
	}
	gone := make([]string, len(missing))
	probes, ctx := errgroup.WithContext(ctx)
	probes.SetLimit(parallelOpens)
	for i, id := range missing {
		if !unlisted[id] {
			continue
		}
		delete(unlisted, id)
		probe := func() error {
			return r.retry(ctx, func() error {
				_, err := r.service.Iterator(ctx, r.start.Stream, id, "", time.Time{})
				if errors.Is(err, ErrGone) || errors.Is(err, ErrTrimmed) {
					gone[i], err = id, nil
				}
				return err
			})
		}
		probes.Go(func() error { return panics.Catch(probe) })
	}
	err := probes.Wait()
	return slices.DeleteFunc(gone, func(id string) bool { return id == "" }), err
}

// discover looks at the stream now and then, and sooner while the reader waits for a shard.
func (r *Reader) discover(ctx context.Context) {
	period := max(10*r.Interval, time.Second)
	hurried := backoff.Policy{Base: 100 * time.Millisecond, Max: period / 2}
	for streak := 0; ; {
		var missing []string
		select {
		case missing = <-r.hurry:
			streak++
			backoff.Sleep(ctx, hurried.Delay(streak))
		case <-time.After(period):
			streak = 0
		case <-ctx.Done():
			return
		}
		var next survey
		if err := panics.Catch(func() error { next = r.look(ctx, missing); return nil }); err != nil {
			next.err = err
		}
		if !send(ctx, r.surveys, next) || next.err != nil {
			return
		}
		if r.found.Swap(false) {
			streak = 0
		}
	}
}
