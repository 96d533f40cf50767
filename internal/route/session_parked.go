package route

import (
	"context"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/parking"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/state"
)

// parkedListed is how many of a route's parked aggregates its stats list.
const parkedListed = 10

// loadParked builds the index of the events that the stored checkpoint counts. It also returns the ordinals of those that have a Ref.
func (s *session) loadParked(ctx context.Context) (index *parking.Index, stubs []uint64, err error) {
	index = parking.New(s.stored.LastParked)
	err = s.eachParked(ctx, s.stored.LastParked, func(parked relay.ParkedEvent, summary state.Summary) {
		index.Restore(parked, summary)
		if parked.Ref != "" {
			stubs = append(stubs, parked.Ordinal)
		}
	})
	return index, stubs, err
}

// eachParked is EachParked for the leader, which knows the last ordinal. Any goroutine may call it.
func (s *session) eachParked(ctx context.Context, last uint64, visit func(relay.ParkedEvent, state.Summary)) error {
	return EachParked(func(after uint64) ([]relay.ParkedEvent, error) {
		if after >= last {
			return nil, nil
		}
		// If this term is over, the store may count events of the next leader.
		page, err := s.lease.ListParked(ctx, after)
		return slices.DeleteFunc(page, func(parked relay.ParkedEvent) bool { return parked.Ordinal > last }), err
	}, visit)
}

// showLoaded puts an index that has just been loaded into the stats.
// It first applies the present config to the events that those list, since their first retry may be far off.
func (s *session) showLoaded(ctx context.Context, index *parking.Index) error {
	mayScreen := s.config.MayScreen()
	for _, aggregate := range index.Oldest(parkedListed) {
		if !mayScreen(aggregate.First) {
			continue
		}
		parked, err := s.lease.ReadParked(ctx, []uint64{aggregate.Ordinal})
		if err != nil {
			return err
		}
		shown, err := s.config.Show(ctx, parked)
		if err != nil {
			return err
		}
		if len(shown) > 0 {
			index.ReplaceFirst(shown[0].Summary)
		}
	}
	showStored(s.route.stats, index)
	return nil
}

// countStored is the part of showStored that takes no time.
func countStored(s *routestats.Stats, index *parking.Index) {
	parked, deferred := index.Parked(), index.Deferred()
	s.Parked.Events = parked.Events
	s.ParkedBytes = parked.Bytes
	if deferred.Events == 0 {
		s.Deferred = routestats.Deferred{}
		return
	}
	s.Deferred.Events = deferred.Events
	s.Deferred.Bytes = deferred.Bytes
	s.Deferred.Aggregates = deferred.Aggregates
	s.Deferred.Reason = index.DeferralReason()
	if s.Deferred.Since.IsZero() {
		s.Deferred.Since = index.DeferredSince()
	}
}

// showStored renews what the stats say of the parked and deferred events.
func showStored(stats *routestats.Recorder, index *parking.Index) {
	since := index.DeferredSince()
	stats.Update(func(s *routestats.Stats) {
		s.Deferred.Since = since
		countStored(s, index)
	})
	if !index.TakeListChanged() {
		return
	}
	oldest := index.Oldest(parkedListed)
	listed := make([]routestats.ParkedAggregate, len(oldest))
	for i, aggregate := range oldest {
		first := aggregate.First
		listed[i] = routestats.ParkedAggregate{
			AggregateType: first.AggregateType, AggregateID: first.AggregateID, Events: aggregate.Events,
			ID: first.ID, EventType: first.EventType, ParkedAt: first.ParkedAt, Reason: first.Reason,
		}
	}
	stats.Update(func(s *routestats.Stats) {
		s.Parked.Aggregates = index.Parked().Aggregates
		s.Parked.Oldest = listed
	})
}

// hasDeferred reports whether a store has any deferred aggregate.
func hasDeferred(ctx context.Context, store relay.Store) (found bool, err error) {
	seen := map[string]bool{}
	list := func(after uint64) ([]relay.ParkedEvent, error) {
		if found {
			return nil, nil
		}
		return store.ListParked(ctx, after)
	}
	err = EachParked(list, func(_ relay.ParkedEvent, summary state.Summary) {
		found = found || !seen[summary.Aggregate] && summary.Deferred != nil
		seen[summary.Aggregate] = true
	})
	return found, err
}
