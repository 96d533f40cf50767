package tablequeue

import (
	"maps"
	"slices"
	"sync"

	"github.com/relay/relay"
)

// entry is a row that a reader has returned.
type entry struct {
	key     string
	mark    relay.Mark
	page    uint64
	removed bool
	// stub is nil unless the row was read as a stub.
	stub *stubRow
}

// isStub reports a row that has to stay for as long as it is parked.
func (e entry) isStub() bool { return e.stub != nil }

// xmin is that of the version of the row that may be removed.
func (e entry) xmin() uint64 {
	if e.isStub() {
		return uint64(e.stub.xmin.Load())
	}
	return e.mark.Major
}

// ledger lists the rows that were read and not yet removed. The reader, the route and the remover share it.
type ledger struct {
	mutex sync.Mutex
	// entries are in the order of reading. The reader only appends, so their indexes hold for a whole sweep.
	entries []entry
	// held has the Minor of each entry that is not removed.
	held map[uint64]struct{}
	// passed is the last page that the route has settled all of, and overdue how many rows up to there only wait to be removed.
	passed  uint64
	overdue int
	// committed is the last checkpoint that is durable.
	committed relay.Committed
}

func (l *ledger) holds(number uint64) bool {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	_, held := l.held[number]
	return held
}

func (l *ledger) count() (held, overdue int) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	return len(l.held), l.overdue
}

func (l *ledger) add(page uint64, rows []fetched) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	for _, row := range rows {
		l.entries = append(l.entries, entry{key: row.key, mark: row.event.Mark, page: page, stub: row.stub})
		l.held[row.event.Mark.Minor] = struct{}{}
	}
}

// pass notes that the pages up to one are settled, and returns the marks that are left in them.
func (l *ledger) pass(page uint64) (marks []relay.Mark) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.passed = page
	l.overdue = 0
	for _, e := range l.entries {
		if e.page > page {
			break
		}
		if e.removed {
			continue
		}
		marks = append(marks, e.mark)
		if !e.isStub() {
			l.overdue++
		} else if exact := stubVersionMark(e.stub.xmin.Load(), e.mark.Minor); exact != e.mark {
			marks = append(marks, exact)
		}
	}
	return marks
}

func (l *ledger) commit(committed relay.Committed) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.committed = committed
}

// beginSweep returns the entries, the indexes of those that the last checkpoint has as settled, and that checkpoint's parked stubs.
func (l *ledger) beginSweep() (entries []entry, settled []int, parked []relay.ParkedStub) {
	l.mutex.Lock()
	l.entries = slices.DeleteFunc(l.entries, func(e entry) bool { return e.removed })
	entries = l.entries
	committed := l.committed
	l.mutex.Unlock()
	for at, e := range entries {
		if contains(committed.Settled, e.mark) {
			settled = append(settled, at)
		}
	}
	return entries, settled, committed.Parked
}

// forget takes the indexes of rows that have been removed.
func (l *ledger) forget(indexes []int) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	for _, at := range indexes {
		e := &l.entries[at]
		delete(l.held, e.mark.Minor)
		e.removed = true
		if e.page <= l.passed && !e.isStub() {
			l.overdue--
		}
	}
}

// keepOnly is for a reader that removes nothing. It forgets the rows that someone else has removed.
func (l *ledger) keepOnly(listed map[uint64]bool) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.entries = nil
	maps.DeleteFunc(l.held, func(number uint64, _ struct{}) bool { return !listed[number] })
}
