package shards

import (
	"cmp"
	"container/heap"
	"slices"
	"time"

	"github.com/relay/relay"
)

// record is a fetched record that the position has not passed yet.
type record struct {
	shard    *shard
	number   uint64
	sequence string
	events   []*relay.Event
	// identity is equal for the copies of one change. It is zero where there are no copies.
	identity         relay.Mark
	changed, arrived time.Time
	// passed is set once the events have been handed over, by this reader or an earlier one.
	passed bool
	// blank marks a record that has no events, and ignored such a record that inserts an item.
	blank, ignored bool

	// rank and then serial order the held records.
	rank   int64
	serial uint64
	bytes  int
}

// shard is the reader's view of one shard. Only closed and resume are for other goroutines.
type shard struct {
	progress
	// queue has the records fetched after progress.After, in the shard's order.
	queue []*record
	// read has no unfetched record before it, and ended says that none is left at all.
	read  time.Time
	ended bool
	// encoded caches the shard's part of the position.
	encoded []byte

	signals
}

// exact is the progress, with the records that were handed over out of turn.
func (s *shard) exact() progress {
	exact := s.progress
	exact.Ahead = slices.DeleteFunc(slices.Clone(s.Ahead), func(number uint64) bool { return number <= s.Count })
	for _, r := range s.queue {
		if r.passed {
			exact.Ahead = append(exact.Ahead, r.number)
		}
	}
	slices.Sort(exact.Ahead)
	exact.Ahead = slices.Compact(exact.Ahead)
	return exact
}

// advance moves the progress over what has been handed over.
func (s *shard) advance(now stamp) {
	for len(s.queue) > 0 && (s.queue[0].passed || s.queue[0].blank) {
		r := s.queue[0]
		s.After, s.Count, s.At, s.Seen = r.sequence, r.number, stampOf(r.arrived), stampOf(r.arrived)
		s.queue[0], s.queue, s.encoded = nil, s.queue[1:], nil
	}
	switch read := stampOf(s.read); {
	case len(s.queue) > 0:
	case s.ended && s.Done == 0:
		s.progress, s.encoded = progress{ID: s.ID, Seen: max(s.Seen, read), Done: now, Followed: s.Followed}, nil
	case read > s.Seen+slack: // An idle shard's text need not change with every poll.
		s.Seen, s.encoded = read, nil
	}
}

// hold keeps records until their turn: from Kinesis by the time of the change,
// and otherwise as they came.
type hold struct {
	records []*record
	bytes   int
	serial  uint64
	// newest is the highest rank handed over.
	newest int64
	// recent and older are the identities handed over. Older is dropped when recent is full.
	recent, older map[relay.Mark]bool
	remembered    int
}

func (h *hold) Len() int      { return len(h.records) }
func (h *hold) Swap(i, j int) { h.records[i], h.records[j] = h.records[j], h.records[i] }
func (h *hold) Push(r any)    { h.records = append(h.records, r.(*record)) }

func (h *hold) Less(i, j int) bool {
	a, b := h.records[i], h.records[j]
	return cmp.Or(cmp.Compare(a.rank, b.rank), cmp.Compare(a.serial, b.serial)) < 0
}

func (h *hold) Pop() any {
	last := len(h.records) - 1
	r := h.records[last]
	h.records[last], h.records = nil, h.records[:last]
	return r
}

func (h *hold) add(r *record) {
	if r.identity != (relay.Mark{}) {
		// A time in the future must not hold its shard's position back.
		r.rank = min(r.changed.UnixMicro(), r.arrived.Add(slack*time.Second).UnixMicro())
	}
	for _, event := range r.events {
		r.bytes += event.Footprint()
	}
	h.serial++
	r.serial, h.bytes = h.serial, h.bytes+r.bytes
	heap.Push(h, r)
}

func (h *hold) first() *record { return h.records[0] }

func (h *hold) removeFirst() {
	h.bytes -= h.first().bytes
	heap.Pop(h)
}

// repeats reports whether a copy of the change has been noted.
func (h *hold) repeats(r *record) bool { return h.recent[r.identity] || h.older[r.identity] }

func (h *hold) note(r *record) {
	if r.identity == (relay.Mark{}) {
		return
	}
	if h.recent == nil || len(h.recent) >= h.remembered {
		h.older, h.recent = h.recent, map[relay.Mark]bool{}
	}
	h.recent[r.identity] = true
}

// late reports whether a change missed its window, or comes after a newer one.
func (h *hold) late(r *record, window time.Duration) bool {
	overtaken := r.rank < h.newest
	h.newest = max(h.newest, r.rank)
	return r.rank != 0 && (overtaken || r.arrived.Sub(r.changed) > window)
}
