package tablequeue

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/serial"
)

// drawn is what a position knows of the order column's sequence, to tell a new row that reuses a number from an
// old row that is pending again. The old row is only a repeat, but the new one would be sent with a sequence that falls.
type drawn struct {
	serial.Numbers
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
	order := r.queue.order
	r.querier.Guard = &pgquery.Guard{
		SQL: pgquery.GuardSQL + ", " + serial.WatchSQL(order), Arguments: []string{r.querier.Table}, Visit: r.sequence.Read,
	}
	switch {
	case !order.Countable() || !order.IsInteger():
		r.at.Drawn = nil
	case r.at.Drawn == nil:
		r.at.Drawn = &drawn{Numbers: serial.Numbers{Top: r.at.High, Unsure: r.at.High}, File: order.Sequence.File}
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
	err := r.querier.Run(ctx, pgquery.Query{SQL: r.queue.headSQL("1")}, func(values [][]byte) { keys = append(keys, string(values[0])) })
	if err != nil || keys == nil {
		return err
	}
	rows, _, err := r.fetcher.fetch(ctx, keys)
	if len(rows) > 0 && r.reusesNumber(rows[0]) {
		return serial.Restarted(r.queue.table, r.queue.order, r.at.Drawn.Top, rows[0].place)
	}
	return err
}

// checkSequence makes sure that the sequence has not gone back, and notes the numbers of the rows.
func (r *reader) checkSequence(rows []fetched) error {
	if err := r.sequence.Check(r.queue.table, r.queue.order, r.at.High); err != nil {
		return err
	}
	d := r.at.Drawn
	if d == nil {
		return nil
	}
	d.Rewrites = d.Rewrites || r.rewritten.Load()
	if at := slices.IndexFunc(rows, r.reusesNumber); at >= 0 {
		return serial.Restarted(r.queue.table, r.queue.order, d.Top, rows[at].place)
	}
	limit := time.Now().Add(clockSlack)
	for _, row := range rows {
		if row.place > d.Top {
			d.File = r.sequence.File
		}
		if written := row.event.Time; written.After(d.Newest) && written.Before(limit) {
			d.Newest = written
		}
		d.Add(row.place, r.queue.order)
	}
	return nil
}

// reusesNumber reports a row that is new, though its number was read or given up before.
func (r *reader) reusesNumber(row fetched) bool {
	d := r.at.Drawn
	mark := row.event.Mark
	written := row.event.Time
	if row.place <= 0 || d.Expects(row.place) || contains(r.options.Settled, mark) {
		return false
	}
	hasTime := r.queue.table.Column(outboxrow.CreatedAt).TimeSQL() != ""
	if d.File != r.sequence.File || hasTime && !d.Newest.IsZero() && written.After(d.Newest) && time.Until(written) < clockSlack {
		return true
	}
	// A row that the route has deleted cannot be pending again.
	wasSettled := func(settled relay.Mark) bool { return settled.Minor == mark.Minor }
	return r.queue.progress == string(Delete) && r.options.Route != "" && !d.Rewrites && !slices.ContainsFunc(r.options.Settled, wasSettled)
}

// lookAtHoles must come before a listing.
func (r *reader) lookAtHoles(ctx context.Context) error {
	if r.at.Drawn == nil {
		return nil
	}
	return r.closer.Look(ctx, r.queue.table, r.queue.order, &r.at.Drawn.Numbers, r.sequence.Last)
}

// closeHoles comes once every row of a complete listing has been read.
func (r *reader) closeHoles() {
	if r.at.Drawn != nil {
		r.closer.Close(&r.at.Drawn.Numbers, r.queue.order)
	}
}

// checkReset refuses a reset that would skip rows or send them out of order, or after which the route would halt again.
func (s *Source) checkReset(ctx context.Context, reset relay.Reset) error {
	if reset.To == relay.Latest {
		return s.checkPoint(reset.To)
	}
	return s.withQueue(ctx, func(q *queue) (err error) {
		if q.order.Sequence == nil || !q.order.IsInteger() {
			return nil
		}
		rows := serial.ResetRows{Table: q.table, Order: q.order, Where: q.pending}
		at, damaged := parsePosition(reset.From)
		if damaged != nil || at.Origin != q.table.Origin || at.Order != q.order.Name {
			return rows.Check(ctx)
		}
		rows.High = at.High
		// Without that gap, a row with a number that was read is only pending again.
		if at.Drawn != nil && serial.IsRestart(reset.Gap) {
			if rows.Newer, err = q.rowsSinceRestart(ctx, &at.Drawn.Numbers, reset.Settled); err != nil {
				return err
			}
		}
		return rows.Check(ctx)
	})
}

// rowsSinceRestart returns a condition on the table's rows, or "" if no pending row reuses a number.
// The first transaction that reused one marks the restart. In a table without txid, xmin stands in for it.
func (q *queue) rowsSinceRestart(ctx context.Context, numbers *serial.Numbers, settled []relay.Mark) (condition string, err error) {
	writer := "xmin"
	oldestFirst := "age(xmin) DESC"
	since := func(first string) string { return "age(xmin) <= age(" + first + "::xid)" }
	if txid := q.table.TxID(); txid.Type == "xid8" && txid.NotNull {
		writer = txid.SQL
		oldestFirst = txid.InOrder()
		since = func(first string) string { return txid.SQL + " >= " + first }
	}
	err = q.table.Session.DB.Read(ctx, q.table.Session.Timeout, pgdb.Read{
		Query: fmt.Sprintf("SELECT %s::text, xmin::text::bigint, %s::text FROM %s AS source WHERE %s AND %s ORDER BY %s LIMIT %d",
			q.key.SQL, writer, q.table.Name, q.pending, numbers.ReusedSQL(q.order), oldestFirst, len(settled)+1),
		Visit: func(row pgx.Rows) error {
			var key, first string
			var xmin uint64
			if err := row.Scan(&key, &xmin, &first); err != nil || condition != "" {
				return err
			}
			// A settled row that is still in the table has a number that was read, and is not new.
			mark := relay.Mark{Major: xmin, Minor: q.number([]byte(key))}
			if !contains(settled, mark) && !contains(settled, relay.Mark{Major: anyVersion, Minor: mark.Minor}) {
				condition = since(pgquery.Literal(first))
			}
			return nil
		},
	})
	return condition, err
}
