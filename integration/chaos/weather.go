package main

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
)

const (
	// A fault lasts from well within a lease to past every timeout.
	shortestFault, longestFault = 200 * time.Millisecond, 4 * time.Second
	// longestStorm ends a run in which some kind of fault never becomes possible.
	longestStorm = 10 * time.Minute
)

// lane is one thing that can fail. Its faults come one at a time, and overlap those of other lanes.
type lane struct {
	target string
	// calm is the mean time between two faults.
	calm   time.Duration
	faults []fault
}

type fault struct {
	kind string
	// ready, unless it is nil, puts the fault off for as long as it returns an error.
	ready func() error
	// strike returns once it has undone the fault, even if ctx has ended.
	strike func(ctx context.Context, b blow) error
}

// blow is all that chance decides about one fault.
type blow struct {
	fault
	after, lasting time.Duration
	// choice picks among a fault's variants.
	choice int
}

// dealer draws a lane's blows. It goes through all its faults before any comes again.
type dealer struct {
	lane
	random *rand.Rand
	deck   []blow
	dealt  bool
}

// next returns the same blow until it is taken off the deck, so that the timing of a run cannot change a seed's faults.
func (d *dealer) next() blow {
	if len(d.deck) > 0 {
		return d.deck[0]
	}
	between := func(least, most time.Duration) time.Duration {
		return (least + time.Duration(d.random.Int64N(int64(most-least)))).Round(time.Millisecond)
	}
	calm := d.calm
	if !d.dealt {
		calm, d.dealt = min(calm, 4*time.Second), true // A short run must get to every kind.
	}
	for _, n := range d.random.Perm(len(d.faults)) {
		d.deck = append(d.deck, blow{d.faults[n], between(calm/2, calm*3/2), between(shortestFault, longestFault), d.random.IntN(1000)})
	}
	return d.deck[0]
}

// weather runs the lanes, and counts their faults.
type weather struct {
	dealers []*dealer
	journal journal

	mutex  sync.Mutex
	struck map[string]int
}

func newWeather(lanes []lane, seed uint64, notes journal) *weather {
	w := &weather{journal: notes, struck: map[string]int{}}
	for n, l := range lanes {
		w.dealers = append(w.dealers, &dealer{lane: l, random: rand.New(rand.NewPCG(seed, uint64(n)))})
		for _, f := range l.faults {
			w.struck[f.kind] = 0
		}
	}
	return w
}

// storm returns with every fault undone, once it has had so many and the run has had each kind.
func (w *weather) storm(ctx context.Context, faults int) error {
	ctx, cancel := context.WithTimeoutCause(ctx, longestStorm, fmt.Errorf("a storm has lasted %s; the journal shows which faults never came", longestStorm))
	defer cancel()
	lanes, ctx := errgroup.WithContext(ctx)
	raging, abate := context.WithCancel(ctx)
	defer abate()
	enough := w.total() + faults
	for _, d := range w.dealers {
		lanes.Go(func() error {
			for b := d.next(); b.due(raging); b = d.next() {
				if d.deck = d.deck[1:]; w.count(b.kind, enough) {
					abate()
				}
				w.journal.note("%s: %s (drawn: %s, choice %d)", d.target, b.kind, b.lasting, b.choice)
				if err := b.strike(ctx, b); err != nil {
					return fmt.Errorf("%w\n(during %s: %s)", err, d.target, b.kind)
				}
				w.journal.note("%s: %s is over", d.target, b.kind)
			}
			return context.Cause(ctx)
		})
	}
	return lanes.Wait()
}

// due waits for the blow's moment, and reports whether the storm has lasted until then.
func (b blow) due(ctx context.Context) bool {
	for pause := b.after; sleep(ctx, pause) == nil; pause = lookEvery {
		if b.ready == nil || b.ready() == nil {
			return true
		}
	}
	return false
}

// count reports whether the storm may end.
func (w *weather) count(kind string, enough int) bool {
	w.mutex.Lock()
	w.struck[kind]++
	fewest := slices.Min(slices.Collect(maps.Values(w.struck)))
	w.mutex.Unlock()
	return fewest > 0 && w.total() >= enough
}

func (w *weather) total() (total int) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	for _, count := range w.struck {
		total += count
	}
	return total
}

func (w *weather) String() string {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	var counts []string
	for _, kind := range slices.Sorted(maps.Keys(w.struck)) {
		counts = append(counts, fmt.Sprintf("%s %d", kind, w.struck[kind]))
	}
	return strings.Join(counts, ", ")
}
