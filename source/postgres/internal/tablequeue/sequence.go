package tablequeue

import (
	"context"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// drawn is what a position knows of the order column's sequence, to tell a new row that reuses a number from an
// old row that is pending again. The old row is only a repeat, but the new one would be sent with a sequence that falls.
type drawn struct {
	outbox.Numbers
	// File is the sequence's relfilenode when the highest number was read. A restart changes it, and setval does not.
	File uint32 `json:"file"`
	// Newest is the latest time at which a row that was read had been written.
	Newest time.Time `json:"newest,omitzero"`
	// Rewrites is set once a row has changed between its reading and its removal.
	Rewrites bool `json:"rewrites,omitempty"`
}

// clockSlack is how far ahead of relay's clock a row's time may be and still count as the time of its writing.
const clockSlack = time.Minute

// watchSequence makes the reader's queries look at the sequence, and completes a position that knows nothing of it.
func (r *reader) watchSequence() {
	order := r.table.order
	r.watch = r.WatchSequence(order)
	switch {
	case !order.Countable() || !order.IsInteger():
		r.at.Drawn = nil
	case r.at.Drawn == nil:
		r.at.Drawn = &drawn{Numbers: outbox.Numbers{Top: r.at.High, Unsure: r.at.High}, File: order.Sequence.File}
		if r.at.High > 0 {
			r.at.Drawn.Newest = time.Now()
		}
	}
}

// checkHead lets a command see a reused number before the route has, since only a reset that accepts a gap raises the generation.
func (r *reader) checkHead(ctx context.Context) error {
	if r.at.Drawn == nil || r.at.Drawn.Top == 0 {
		return nil
	}
	var keys []string
	err := r.Query(ctx, r.limits.Timeout, r.table.headSQL("1"), nil, func(values [][]byte) { keys = append(keys, string(values[0])) })
	if err != nil || keys == nil {
		return err
	}
	rows, _, err := r.fetch(ctx, keys)
	if len(rows) > 0 && r.reusesNumber(rows[0]) {
		return r.table.SequenceFell(r.table.order, r.at.Drawn.Top, rows[0].place)
	}
	return err
}

// checkSequence makes sure that the sequence has not gone back, and notes the numbers of the rows.
func (r *reader) checkSequence(rows []fetched) error {
	if last := r.watch.Last; last != nil && *last < r.at.High {
		return r.table.SequenceFell(r.table.order, r.at.High, *last)
	}
	d := r.at.Drawn
	if d == nil {
		return nil
	}
	d.Rewrites = d.Rewrites || r.rewritten.Load()
	if at := slices.IndexFunc(rows, r.reusesNumber); at >= 0 {
		return r.table.SequenceFell(r.table.order, d.Top, rows[at].place)
	}
	limit := time.Now().Add(clockSlack)
	for _, row := range rows {
		if row.place > d.Top {
			d.File = r.watch.SequenceFile
		}
		if written := row.event.Time; written.After(d.Newest) && written.Before(limit) {
			d.Newest = written
		}
		d.Add(row.place, r.table.order)
	}
	return nil
}

// reusesNumber reports a row that is new, though its number was read or given up before.
func (r *reader) reusesNumber(row fetched) bool {
	d, mark, written := r.at.Drawn, row.event.Mark, row.event.Time
	if row.place <= 0 || d.Expects(row.place) || contains(r.options.Settled, mark) {
		return false
	}
	hasTime := r.table.Column(outbox.CreatedAt).TimeSQL() != ""
	if d.File != r.watch.SequenceFile || hasTime && !d.Newest.IsZero() && written.After(d.Newest) && time.Until(written) < clockSlack {
		return true
	}
	// A row that the route has deleted cannot be pending again.
	wasSettled := func(settled relay.Mark) bool { return settled.Minor == mark.Minor }
	return r.table.progress == string(Delete) && r.options.Route != "" && !d.Rewrites && !slices.ContainsFunc(r.options.Settled, wasSettled)
}

// lookAtHoles comes before a listing.
func (r *reader) lookAtHoles(ctx context.Context) error {
	if r.at.Drawn == nil {
		return nil
	}
	return r.closer.Look(ctx, r.DB, r.limits.Timeout, r.table.Table, r.table.order, &r.at.Drawn.Numbers, r.watch.LastOrZero())
}

// closeHoles comes once every row of a complete listing has been read.
func (r *reader) closeHoles() {
	if r.at.Drawn != nil {
		r.closer.Close(&r.at.Drawn.Numbers, r.table.order)
	}
}
