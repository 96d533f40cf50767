package ordering

import (
	"maps"
	"slices"

	"github.com/relay/relay"
)

// Checkpoint is all that a later run needs in order to lose and repeat nothing.
type Checkpoint struct {
	// Position has only settled events before it.
	Position relay.Position
	// Settled lists the settled events after Position, in ascending order.
	Settled []relay.Mark
}

// boundary is the position that follows the entries before end.
type boundary struct {
	end      uint64
	position relay.Position
}

// EndBatch records the position that follows every event added so far.
func (w *Window) EndBatch(position relay.Position, caughtUp bool) {
	if caughtUp {
		// An inherited event that has not been read again by now was deleted from the source.
		w.inherited = nil
	}
	// An idle source behind a stuck event must not grow the list.
	if last := len(w.boundaries) - 1; last >= 0 && w.boundaries[last].end == w.entries.end {
		w.boundaries = w.boundaries[:last]
	}
	w.boundaries = append(w.boundaries, boundary{w.entries.end, position})
	w.advance()
}

// advance moves the position over every batch that is wholly settled.
func (w *Window) advance() {
	for w.oldest < w.entries.end && w.entries.at(w.oldest).event == nil {
		w.oldest++
	}
	for len(w.boundaries) > 0 && w.boundaries[0].end <= w.oldest {
		passed := w.boundaries[0]
		w.boundaries = w.boundaries[1:]
		w.settled -= int(passed.end - w.entries.start)
		w.entries.start = passed.end
		w.position = passed.position
	}
}

// Checkpoint returns what may be stored now. The caller owns the result.
func (w *Window) Checkpoint() Checkpoint {
	marks := make([]relay.Mark, 0, w.settled+len(w.inherited))
	for index, left := w.entries.start, w.settled; left > 0; index++ {
		e := w.entries.at(index)
		if e.event != nil {
			continue
		}
		left--
		marks = append(marks, e.mark)
	}
	marks = slices.AppendSeq(marks, maps.Keys(w.inherited))
	slices.SortFunc(marks, relay.Mark.Compare)
	return Checkpoint{Position: w.position, Settled: marks}
}
