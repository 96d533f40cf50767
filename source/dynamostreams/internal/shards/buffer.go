package shards

import (
	"cmp"
	"container/heap"
	"fmt"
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
	// returned is set once this reader or an earlier one has returned the events.
	returned bool
	// blank marks a record that has no events, and ignored such a record that inserts an item.
	blank, ignored bool

	// The buffer sorts records by rank, and then by serial.
	rank   int64
	serial uint64
	bytes  int
}

// buffer keeps records until their turn. It sorts those from Kinesis by the time of the change, and leaves others in their order.
type buffer struct {
	records      recordHeap
	bytes, limit int
	serial       uint64
	// newest is the highest rank that the reader has returned.
	newest int64
	// recent and older have the identities that the reader has returned. When recent has remembered entries, it replaces older.
	recent, older map[relay.Mark]bool
	remembered    int
}

func (b *buffer) empty() bool    { return len(b.records) == 0 }
func (b *buffer) full() bool     { return b.bytes >= b.limit }
func (b *buffer) first() *record { return b.records[0] }

func (b *buffer) add(r *record) {
	if r.identity != (relay.Mark{}) {
		// A time in the future must not hold its shard's position back.
		r.rank = min(r.changed.UnixMicro(), r.arrived.Add(slack*time.Second).UnixMicro())
	}
	for _, event := range r.events {
		r.bytes += event.Footprint()
	}
	b.serial++
	r.serial = b.serial
	b.bytes += r.bytes
	heap.Push(&b.records, r)
}

func (b *buffer) removeFirst() {
	b.bytes -= b.first().bytes
	heap.Pop(&b.records)
}

// isRepeat reports whether remember has been given a copy of the change.
func (b *buffer) isRepeat(r *record) bool { return b.recent[r.identity] || b.older[r.identity] }

func (b *buffer) remember(r *record) {
	if r.identity == (relay.Mark{}) {
		return
	}
	if b.recent == nil || len(b.recent) >= b.remembered {
		b.older = b.recent
		b.recent = map[relay.Mark]bool{}
	}
	b.recent[r.identity] = true
}

// isLate reports whether a change missed the reorder window, or comes after a newer one.
func (b *buffer) isLate(r *record, window time.Duration) bool {
	return r.rank != 0 && (r.rank < b.newest || r.arrived.Sub(r.changed) > window)
}

// recordHeap implements heap.Interface.
type recordHeap []*record

func (h *recordHeap) Len() int      { return len(*h) }
func (h *recordHeap) Swap(i, j int) { (*h)[i], (*h)[j] = (*h)[j], (*h)[i] }
func (h *recordHeap) Push(r any)    { *h = append(*h, r.(*record)) }

func (h *recordHeap) Less(i, j int) bool {
	a, b := (*h)[i], (*h)[j]
	return cmp.Or(cmp.Compare(a.rank, b.rank), cmp.Compare(a.serial, b.serial)) < 0
}

// Pop returns nothing, since removeFirst has no use for the record.
func (h *recordHeap) Pop() any {
	last := len(*h) - 1
	(*h)[last] = nil
	*h = (*h)[:last]
	return nil
}

// positionBudget bounds the memory of the positions that the route holds: one for each batch after its checkpoint. With many
// shards and one stuck event they would outgrow the route's buffer. So batches get rarer as they add up, and at the limit reading waits.
type positionBudget struct {
	// sizes are those of the positions after the batch numbered committed.
	committed    uint64
	sizes        []int
	bytes, limit int
}

func (p *positionBudget) add(at relay.Position) {
	p.sizes = append(p.sizes, len(at))
	p.bytes += len(at)
}

// commit reads only the start of the position, which may be large. A position that a store has rewritten
// is the one at which the reader was opened, and frees nothing.
func (p *positionBudget) commit(at relay.Position) {
	var batch uint64
	_, _ = fmt.Sscanf(string(at), `{"batch":%d`, &batch)
	for ; p.committed < batch && len(p.sizes) > 0; p.committed++ {
		p.bytes -= p.sizes[0]
		p.sizes = p.sizes[1:]
	}
}

func (p *positionBudget) full() bool { return p.bytes >= p.limit }

// pause is how long events may gather before the next batch, unless they fill it.
func (p *positionBudget) pause(positionBytes int) time.Duration {
	const perByte, longest = 200 * time.Nanosecond, 2 * time.Second
	used := float64(p.bytes) / float64(p.limit)
	return min(longest, time.Duration(positionBytes)*perByte+time.Duration(used*used*used*float64(longest)))
}
