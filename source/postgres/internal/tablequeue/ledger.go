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

// ledger is what the reader, the route and the remover share.
type ledger struct {
	mutex sync.Mutex
	// entries are in the order of reading. The reader only appends, so their places hold for a whole sweep.
	entries []entry
	// held has the Minor of each entry that is not removed.
	held map[uint64]struct{}
	// passed is the last page that the route has settled all of, and overdue how many rows up to there only wait to be removed.
	passed  uint64
	overdue int
	// stored is the settled marks of the last checkpoint that is durable.
	stored []relay.Mark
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
	l.passed, l.overdue = page, 0
	for _, e := range l.entries {
		if e.page > page {
			break
		}
		if e.removed {
			continue
		}
		if marks = append(marks, e.mark); !e.isStub() {
			l.overdue++
		} else if exact := stubVersionMark(e.stub.xmin.Load(), e.mark.Minor); exact != e.mark {
			marks = append(marks, exact)
		}
	}
	return marks
}

func (l *ledger) store(settled []relay.Mark) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.stored = settled
}

// beginSweep returns the entries, and the places of those that are stored as settled.
func (l *ledger) beginSweep() (entries []entry, due []int) {
	l.mutex.Lock()
	l.entries = slices.DeleteFunc(l.entries, func(e entry) bool { return e.removed })
	entries, settled := l.entries, l.stored
	l.mutex.Unlock()
	for at, e := range entries {
		if contains(settled, e.mark) {
			due = append(due, at)
		}
	}
	return entries, due
}

// strike forgets rows that have been removed.
func (l *ledger) strike(places []int) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	for _, at := range places {
		e := &l.entries[at]
		delete(l.held, e.mark.Minor)
		if e.removed = true; e.page <= l.passed && !e.isStub() {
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
