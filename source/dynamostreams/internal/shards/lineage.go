package shards

import (
	"maps"
	"slices"
	"sync/atomic"
	"time"
)

// A listing may lag, so a shard is remembered for this long after it was last
// listed, and a finished one stays in the position for this long.
const listingLag = 10 * time.Minute

// shard is the reader's view of one shard. Its fetcher uses only closed and resume.
type shard struct {
	progress
	// queue has the records fetched after progress.After, in the shard's order.
	queue []*record
	// read is a time before which the shard has no unfetched record, and ended says that it has none at all.
	read  time.Time
	ended bool
	// encoded caches the shard's part of the position. Each change to that part must clear it.
	encoded []byte

	closed atomic.Bool
	resume chan struct{}
}

// withAhead returns the progress, with the records that the reader has returned out of turn.
func (s *shard) withAhead() progress {
	at := s.progress
	at.Ahead = slices.DeleteFunc(slices.Clone(s.Ahead), func(number uint64) bool { return number <= s.Count })
	for _, r := range s.queue {
		if r.returned {
			at.Ahead = append(at.Ahead, r.number)
		}
	}
	slices.Sort(at.Ahead)
	at.Ahead = slices.Compact(at.Ahead)
	return at
}

// enqueue keeps only the last of a run of records without events.
func (s *shard) enqueue(r *record) {
	if last := len(s.queue) - 1; r.blank && last >= 0 && s.queue[last].blank {
		s.queue = s.queue[:last]
	}
	s.queue = append(s.queue, r)
}

// advance moves the progress past the records at the queue's head that are returned or blank.
func (s *shard) advance(now stamp) {
	for len(s.queue) > 0 && (s.queue[0].returned || s.queue[0].blank) {
		r := s.queue[0]
		s.queue[0] = nil
		s.queue = s.queue[1:]
		s.After = r.sequence
		s.Count = r.number
		s.At = stampOf(r.arrived)
		s.Seen = s.At
		s.encoded = nil
	}
	switch read := stampOf(s.read); {
	case len(s.queue) > 0:
	case s.ended && s.Done == 0:
		s.progress = progress{ID: s.ID, Seen: max(s.Seen, read), Done: now, Followed: s.Followed}
		s.encoded = nil
	case read > s.Seen+slack: // An idle shard's part of the position need not change with every poll.
		s.Seen = read
		s.encoded = nil
	}
}

// lineage decides which shards to read. It does no I/O.
//
// A shard enters the position only when its parents are over. So the ancestors
// of the position's shards need not stay in it once they are finished. If a
// listing leaves doubt about a shard, that shard waits.
type lineage struct {
	header *header
	// sorted says that records are put in order by their time.
	sorted bool
	shards []*shard
	byID   map[string]*shard
	// known merges the listings, since one absence proves nothing.
	known    map[string]*knownShard
	children map[string][]string
	// gone are the parents that the service has said do not exist.
	gone map[string]bool
	// missing are the unlisted parents for which a shard is waiting.
	missing []string
}

type knownShard struct {
	Shard
	listed time.Time
}

func newLineage(head *header, stored []progress) *lineage {
	l := &lineage{header: head, byID: map[string]*shard{}, known: map[string]*knownShard{}, gone: map[string]bool{}}
	for _, at := range stored {
		if l.byID[at.ID] == nil {
			l.add(at)
		}
	}
	return l
}

func (l *lineage) add(at progress) *shard {
	s := &shard{progress: at, ended: at.Done != 0, resume: make(chan struct{}, 1)}
	l.shards = append(l.shards, s)
	l.byID[at.ID] = s
	return s
}

// childrenMayStart reports whether a shard is finished. All its records must lie before the position, or a restart would read
// parent and child side by side. Sorting makes that safe, and needs the child's records before it can release the parent's last ones.
func (l *lineage) childrenMayStart(s *shard) bool { return s.Done != 0 || l.sorted && s.ended }

// merge adds a listing to what is known.
func (l *lineage) merge(listed []Shard, gone []string, now time.Time) {
	for _, entry := range listed {
		if earlier := l.known[entry.ID]; earlier != nil && earlier.Closed {
			entry.Closed = true
		}
		l.known[entry.ID] = &knownShard{entry, now}
		if s := l.byID[entry.ID]; s != nil {
			s.closed.Store(entry.Closed)
		}
	}
	maps.DeleteFunc(l.known, func(_ string, entry *knownShard) bool { return now.Sub(entry.listed) > listingLag })
	l.children = map[string][]string{}
	for id, entry := range l.known {
		for _, parent := range entry.Parents {
			l.children[parent] = append(l.children[parent], id)
		}
	}
	for _, id := range gone {
		l.gone[id] = true
	}
	maps.DeleteFunc(l.gone, func(id string, _ bool) bool { return l.children[id] == nil })
}

// ancestors returns the known ancestors of the shards.
func (l *lineage) ancestors(ids []string) map[string]bool {
	found := map[string]bool{}
	for ; len(ids) > 0; ids = ids[1:] {
		if entry := l.known[ids[0]]; entry != nil {
			for _, parent := range entry.Parents {
				if !found[parent] {
					found[parent] = true
					ids = append(ids, parent)
				}
			}
		}
	}
	return found
}

// addReady adds to the position the shards whose turn has come, and returns them.
func (l *lineage) addReady() (added []*shard) {
	finished := l.ancestors(slices.Collect(maps.Keys(l.byID)))
	var open, candidates []string
	for id, entry := range l.known {
		if !entry.Closed {
			open = append(open, id)
		}
		if l.byID[id] == nil && !finished[id] {
			candidates = append(candidates, id)
		}
	}
	slices.Sort(candidates)
	hasOpenDescendant := l.ancestors(open)
	oldest := l.oldestUnread()
	l.missing = nil
	for _, id := range candidates {
		entry := l.known[id]
		parents, ready := l.parentsOf(entry, finished)
		// A closed shard with no open descendant may be an ancestor whose child the listing lacks.
		if !ready || len(parents) == 0 && l.header.Pruned && entry.Closed && !hasOpenDescendant[id] {
			continue
		}
		s := l.add(progress{ID: id, Seen: oldest})
		s.closed.Store(entry.Closed)
		for i, parent := range parents {
			// A child's records are newer than all of each parent's.
			if i == 0 || parent.Seen > s.Seen {
				s.Seen = parent.Seen
			}
			if parent.read.After(s.read) {
				s.read = parent.read
			}
			parent.Followed = true
			parent.encoded = nil
		}
		added = append(added, s)
	}
	return added
}

// parentsOf returns the parents that are in the position, and whether all parents are finished.
func (l *lineage) parentsOf(child *knownShard, finished map[string]bool) (parents []*shard, ready bool) {
	ready = true
	for _, id := range child.Parents {
		switch parent := l.byID[id]; {
		case parent != nil:
			parents = append(parents, parent)
			ready = ready && l.childrenMayStart(parent)
		case finished[id], l.gone[id]:
		case l.known[id] == nil:
			l.missing = append(l.missing, id)
			ready = false
		default:
			ready = false
		}
	}
	return parents, ready
}

func (l *lineage) oldestUnread() stamp {
	at := position{header: *l.header}
	for _, s := range l.shards {
		at.Shards = append(at.Shards, s.progress)
	}
	return at.oldestUnread()
}

// unended counts the shards that still have records to fetch.
func (l *lineage) unended() (count int) {
	for _, s := range l.shards {
		if !s.ended {
			count++
		}
	}
	return count
}

// childless reports whether a shard has ended and no listing has shown what follows it.
func (l *lineage) childless(s *shard) bool {
	return s.ended && !s.Followed && len(l.children[s.ID]) == 0
}

// watermark is a time before which every record has been fetched, and waiting
// says whether a listing could move it on. In a stream that has been turned off,
// a shard has no child to wait for.
func (l *lineage) watermark(now time.Time, turnedOff bool) (mark time.Time, waiting bool) {
	if len(l.missing) > 0 || len(l.shards) == 0 && !turnedOff {
		return time.Time{}, true
	}
	mark = now
	for _, s := range l.shards {
		childless := l.childless(s) && !turnedOff
		if (childless || !l.childrenMayStart(s)) && s.read.Before(mark) {
			mark = s.read
		}
		waiting = waiting || childless
	}
	return mark, waiting
}

// prune drops finished lineage from the position.
func (l *lineage) prune(now time.Time) {
	l.shards = slices.DeleteFunc(l.shards, func(s *shard) bool {
		// A shard from before the route began may age out with its children, which no route needs.
		agedOut := s.Seen <= l.header.Began && l.childless(s) && l.known[s.ID] == nil
		if s.hasMore() && !agedOut || s.Done == 0 || now.Sub(s.Done.time()) < listingLag {
			return false
		}
		delete(l.byID, s.ID)
		l.header.Pruned = true
		return true
	})
}
