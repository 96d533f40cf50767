package admin

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/health"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/internal/testkit"
)

func (f *fixture) status() Status {
	return testkit.Must(f.client.Status(f.Context(), 10*time.Second))(f)[0]
}

// leadAndReport takes the lease for an hour, and leaves a report with these fields in its health.
func (f *fixture) leadAndReport(fields string) {
	store := f.source.Store("p/s")
	_, _, err := store.Acquire(f.Context(), "a leader", time.Hour)
	testkit.Check(f, err)
	testkit.Check(f, store.Note(f.Context(), state.Report, `{"holder":"a leader","state":"running","breaker":"closed","health":{`+fields+`}}`))
}

func TestStatusCountsDeferredEventsApartAndInTheLag(t *testing.T) {
	simulate(t, oneSink, func(f *fixture) {
		f.checkpoint("p/s")
		store := f.source.Store("p/s")
		lease, record, err := store.Acquire(f.Context(), "a leader", time.Second)
		testkit.Check(f, err)
		record.LastParked = 5
		// An aggregate's first event decides for all of its events.
		testkit.Must(store.Renew(f.Context(), lease, relay.StoreWrite{Checkpoint: &record.Checkpoint, Park: []relay.ParkedEvent{
			state.NewParked(1, new(newEvent("a1")), "too large", time.Now().Add(-time.Hour)),
			state.NewDeferred(2, new(newEvent("b1")), state.Wait{Reason: "504"}, time.Now()),
			state.NewDeferred(3, new(newEvent("a2")), state.Wait{}, time.Now()),
			state.NewParked(4, new(newEvent("b2")), "", time.Now()),
			state.NewDeferred(5, new(newEvent("b3")), state.Wait{}, time.Now()),
		}}))(f)
		time.Sleep(time.Minute)
		status := f.status()
		expectEqual(f, fmt.Sprint(status.Parked, status.Deferred, *status.LagSeconds), "2 3 60")
		expectEqual(f, health.Line("p/s", status.Problems[2]), "3 events deferred: 504; see `relay parked list --deferred p/s`, and fix what they wait for")
	})
}

// unlistable is a store whose parked events must not be listed.
type unlistable struct{ relay.Store }

func (unlistable) ListParked(context.Context, uint64) ([]relay.ParkedEvent, error) {
	panic("the events were listed")
}

func TestManyStoredEventsAreCountedByTheLeader(t *testing.T) {
	simulate(t, oneSink, func(f *fixture) {
		f.leadAndReport(`"problems":[{"kind":"parked","severity":"warning","count":1000000},{"kind":"deferred","severity":"warning","count":7}]`)
		settings := testkit.Must(f.client.findRoutes(f.Context(), nil))(f)[0].config
		stored := testkit.Must(countStored(f.Context(), settings, unlistable{}, f.record()))(f)
		expectEqual(f, fmt.Sprint(stored.parked.Events, stored.deferred.Events), "1000000 7")
	})
}

func TestStatusListsAFrozenLeaderThatReportsNoProblem(t *testing.T) {
	simulate(t, oneSink, func(f *fixture) {
		f.checkpoint("p/s")
		f.leadAndReport("")
		expectEqual(f, len(f.status().Problems), 0)
		f.commit("a1")
		time.Sleep(20 * time.Second)
		if status := f.status(); !health.Has(status.Problems, health.Stalled) || *status.LagSeconds < 20 {
			f.Errorf("%+v", status)
		}
	})
}
