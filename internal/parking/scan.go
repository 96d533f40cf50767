package parking

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
)

const (
	// Beyond listedAtRest each, the active queues list listedInAll events at most. One of them lists mostListed at most.
	listedInAll = 100_000
	mostListed  = 20_000
	// Past half of either limit, the scan waits this long for the retries to make room. Events that it cannot list need another scan.
	roomPatience = time.Second
)

// scan is one pass over the store's list of events, which finds the next events of all aggregates at once.
type scan struct {
	number uint32
	// The scan has seen every event above from, up to at.
	from, at uint64
	// covered and uncovered have the active queues that list no event. The scan will find the next events of the
	// covered ones, and is over once there are none. The others have to wait for the next scan.
	covered   map[*queue]struct{}
	uncovered []*queue
	// loadsSincePage counts the loads of events since the scan last had a turn.
	loadsSincePage int
	// listed counts the events against listedInAll, and longest is about the queue with the most.
	listed  int
	longest *queue
	// now is the time of the last Wake, and pageAt that of the last page.
	now, pageAt time.Time
}

// Listed is an event of the store's list.
type Listed struct {
	aggregate string
	entry
}

// NewListed takes an event that has no Body.
func NewListed(parked relay.ParkedEvent, summary state.Summary) Listed {
	return Listed{summary.Aggregate, entryOf(parked, summary.Size)}
}

// covers reports that the scan has passed none of the events that a queue does not list.
func (s *scan) covers(q *queue) bool { return q.listedTo >= s.from && q.missedScan != s.number }

// awaitScan takes an active queue that lists no event.
func (x *Index) awaitScan(q *queue) {
	if s := &x.scan; len(s.covered) > 0 && s.covers(q) {
		s.covered[q] = struct{}{}
	} else {
		s.uncovered = append(s.uncovered, q)
	}
}

// restartScan follows a change of what the queues list. The queues that waited for the scan are ready again.
func (x *Index) restartScan() {
	s := &x.scan
	x.ready = slices.Concat(x.ready, slices.SortedFunc(maps.Keys(s.covered), byAge), s.uncovered)
	s.covered = nil
	s.uncovered = nil
}

// nextPage returns the load of the scan's next page, or nil if no queue needs one.
func (x *Index) nextPage() *Load {
	s := &x.scan
	if len(s.covered) == 0 {
		waiting := slices.DeleteFunc(s.uncovered, func(q *queue) bool { return q.events == 0 })
		if s.uncovered = nil; len(waiting) == 0 {
			return nil
		}
		from := slices.MinFunc(waiting, func(a, b *queue) int { return cmp.Compare(a.listedTo, b.listedTo) }).listedTo
		s.number++
		s.from = from
		s.at = from
		s.covered = map[*queue]struct{}{}
		for _, q := range waiting {
			s.covered[q] = struct{}{}
		}
	}
	if s.at >= x.lastStored() {
		x.finishScan()
		return nil
	}
	crowded := s.listed > listedInAll/2 || s.longest != nil && len(s.longest.listed) > mostListed/2
	if crowded && s.now.Sub(s.pageAt) < roomPatience {
		return nil
	}
	s.pageAt = s.now
	return &Load{Page: &Page{After: s.at}}
}

// Page asks for one page of the store's list, for FinishPage.
type Page struct{ After uint64 }

// FinishPage takes the events of a Page, in order.
func (x *Index) FinishPage(page []Listed) {
	x.load = nil
	for _, event := range page {
		// The later events are in memory. If this term is over, the store may have another leader's in their place.
		if event.ordinal > x.lastStored() {
			x.finishScan()
			return
		}
		x.see(x.queues[event.aggregate], event.entry)
	}
	if len(page) == 0 || x.scan.at == x.lastStored() {
		x.finishScan()
	}
}

// see takes the scan's next event. Its queue is nil if it has left the index, and will soon leave the store.
func (x *Index) see(q *queue, next entry) {
	s := &x.scan
	if next.ordinal <= s.at {
		return
	}
	s.at = next.ordinal
	switch {
	case q == nil || next.ordinal <= q.listedTo || !s.covers(q):
	case !x.list(q, next):
		q.listedTo = next.ordinal - 1
		q.missedScan = s.number
	case len(q.listed) == 1:
		if _, waits := s.covered[q]; waits {
			delete(s.covered, q)
			x.ready = append(x.ready, q)
		}
	}
}

// finishScan goes through the events that are still in memory. An operator has skipped those that it has not found by then.
func (x *Index) finishScan() {
	for _, event := range x.unstored {
		if event.queue.events > 0 {
			x.see(event.queue, entryOf(event.parked, len(event.parked.Body)))
		}
	}
	for _, q := range slices.SortedFunc(maps.Keys(x.scan.covered), byAge) {
		x.shrink(q, q.events, q.bytes)
	}
}
