package ordering

import (
	"maps"
	"slices"
	"time"

	"github.com/relay/relay"
)

// Trouble describes what waits because a call has failed.
type Trouble struct {
	// Events counts those in the window that have failed, or wait for a lane that is down.
	Events int
	// SinkBlamed is set if no event or lane explains some failure. Lanes has those that are failing.
	SinkBlamed bool
	Lanes      []relay.Lane
	// SinkSince is when the last of the lanes that nothing explains began to fail.
	SinkSince time.Time
	// Last is a recent failure of the largest thing that is blamed. Since is the time of the first failure, or zero if there is none.
	Last  relay.Result
	Since time.Time
}

func (t *Trouble) began(at time.Time) {
	if t.Since.IsZero() || at.Before(t.Since) {
		t.Since = at
	}
}

// Trouble takes whether any events are deferred, and the lanes for which they wait.
func (w *Window) Trouble(deferred bool, awaited []relay.Lane) (t Trouble) {
	var latest *failure
	inUse := map[relay.Lane]bool{}
	for index, f := range w.failures {
		l := w.at(index).lane
		inUse[l.key] = true
		if !l.down {
			t.Events++
		}
		t.began(f.first)
		if latest == nil || f.due.After(latest.due) {
			latest = f
			t.Last = f.last
		}
	}
	for _, l := range w.lanes {
		if l.down {
			inUse[l.key] = true
			t.Events += l.unsettled
		}
	}
	for _, key := range awaited {
		inUse[key] = true
	}
	if deferred && w.history.Unexplained() {
		for key, l := range w.history.lanes {
			if l.failingFrom != 0 && !w.history.outlived(l) {
				inUse[key] = true
			}
		}
	}
	for _, key := range slices.SortedFunc(maps.Keys(inUse), compareLanes) {
		if l := w.history.lanes[key]; l != nil && l.failingFrom != 0 {
			t.addLane(key, l, w.history.laneIsBlamed(key, l))
		}
	}
	return t
}

func (t *Trouble) addLane(key relay.Lane, l *laneHistory, blamed bool) {
	t.began(l.failingSince)
	t.Lanes = append(t.Lanes, key)
	if !blamed || !t.SinkBlamed {
		t.Last = l.lastFailure
	}
	if !blamed && l.failingSince.After(t.SinkSince) {
		t.SinkSince = l.failingSince
	}
	t.SinkBlamed = t.SinkBlamed || !blamed
}
