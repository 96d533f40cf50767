package admin

import (
	"cmp"
	"context"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/health"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/state"
)

// mostListed is how many stored events are counted one by one while a leader reports the counts. A leader's are a few seconds old.
const mostListed = 10_000

// storedEvents sums up a route's parked and deferred events.
type storedEvents struct {
	parked   routestats.ParkedReport
	deferred routestats.Deferred
	// parkedBytes is zero if the counts are the leader's.
	parkedBytes int
	// damage is the error of the first event that cannot be decoded. Such an event counts as parked.
	damage error
}

func countStored(ctx context.Context, settings route.Config, store relay.Store, record relay.RouteRecord) (storedEvents, error) {
	var reported, stored storedEvents
	if currentHealth(record) != nil {
		reported = storedIn(route.ReportIn(record.Notes).Problems())
	}
	if reported.parked.Events+reported.deferred.Events > mostListed {
		return reported, nil
	}
	mayScreen := settings.MayScreen()
	isDeferred := map[string]bool{} // by aggregate
	for after := uint64(0); ; {
		page, err := store.ListParked(ctx, after)
		if err != nil || len(page) == 0 {
			return stored, err
		}
		after = page[len(page)-1].Ordinal
		for _, event := range page {
			summary, err := state.Describe(event)
			stored.damage = cmp.Or(stored.damage, err)
			if _, seen := isDeferred[summary.Aggregate]; !seen {
				isDeferred[summary.Aggregate] = summary.Deferred != nil
			}
			switch {
			case isDeferred[summary.Aggregate]:
				stored.addDeferred(summary, mayScreen(summary))
				continue
			case stored.parked.Events > 0:
			case mayScreen(summary):
				stored.parked.Oldest = reported.parked.Oldest // The leader has applied the config, which may hide the event.
			default:
				stored.parked.Oldest = []routestats.ParkedAggregate{{ID: summary.ID, Reason: summary.Reason, ParkedAt: summary.ParkedAt}}
			}
			stored.parked.Events++
			stored.parkedBytes += summary.Size
		}
	}
}

// addDeferred leaves out a reason that may quote a column which the config now excludes.
func (s *storedEvents) addDeferred(summary state.Summary, mayScreen bool) {
	if s.deferred.Events == 0 {
		s.deferred.Since = summary.ParkedAt
	}
	s.deferred.Events++
	if wait := summary.Deferred; wait != nil && wait.Reason != "" && !mayScreen {
		s.deferred.Reason = wait.Reason
	}
}

func storedIn(reported []health.Problem) (stored storedEvents) {
	for _, p := range reported {
		switch p.Kind {
		case health.Parked:
			stored.parked.Events = p.Count
			stored.parked.Oldest = []routestats.ParkedAggregate{{ID: p.Subject, Reason: p.Reason, ParkedAt: p.Since}}
		case health.Deferred:
			stored.deferred = routestats.Deferred{Events: p.Count, Reason: p.Reason, Since: p.Since}
		}
	}
	return stored
}
