// Package tablehistory reads again the rows that an outbox has kept, for replays, saved checkpoints and resets.
package tablehistory

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/archive"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/mvcc"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/retention"
	"github.com/relay/relay/source/postgres/internal/rowset"
)

// History is the rows that an outbox has kept, as of one moment.
type History struct {
	Table catalog.Table
	catalog.Extent
	// Oldest is the time of the first row, or zero if there is none. Gone is that of the newest row that was pruned.
	Oldest, Gone time.Time

	// horizon is the highest transaction id that was pruned.
	horizon uint64
}

// ErrUnpageable means that a table has no order in which its rows could be read again.
var ErrUnpageable = errors.New("has no seq and txid to read its rows again by")

// Open first registers the holder, if there is one. Close closes the table's session.
func Open(ctx context.Context, table catalog.Table, holder string) (*History, error) {
	if !table.Pageable {
		return nil, fmt.Errorf("table %s %w", table.Name, ErrUnpageable)
	}
	if err := table.Refuse(table.MappingProblem()); err != nil {
		return nil, err
	}
	h := &History{Table: table}
	var oldest, gone pgtype.Timestamptz
	err := table.Session.Transact(ctx, func(batch *pgx.Batch) {
		if holder != "" {
			retention.Registration{}.Queue(batch, table, []string{holder})
		}
		batch.Queue(`
			SELECT (SELECT CASE WHEN isfinite(created_at) THEN created_at ELSE now() END FROM `+table.NormalizedSQL()+` ORDER BY seq LIMIT 1),
				written, coalesce(txid::text::bigint, 0)
			FROM (SELECT) always LEFT JOIN relay.horizons ON origin = $1`, table.Origin).QueryRow(pgquery.Into(&oldest, &gone, &h.horizon))
	})
	if err != nil {
		return nil, err
	}
	h.Oldest = oldest.Time
	h.Gone = gone.Time
	h.Extent, err = table.Measure(ctx)
	return h, err
}

// Close drops the connection.
func (h *History) Close() { h.Table.Session.DB.Close() }

// Earliest names the first point from which no row has been pruned.
func (h *History) Earliest() string {
	if h.Gone.IsZero() {
		return "`earliest`"
	}
	return archive.Moment(h.Gone.Add(time.Microsecond)) + ", or `earliest` for every row that is left"
}

// Check makes sure that the table has all the rows after a boundary.
func (h *History) Check(from rowset.Boundary) error {
	old, oldErr := mvcc.ParseSnapshot(from.Old)
	begun, begunErr := mvcc.ParseSnapshot(from.New)
	now, err := mvcc.ParseSnapshot(h.Snapshot)
	var why string
	switch {
	case err != nil:
		return err
	case from.Origin != "" && from.Origin != h.Table.Origin, oldErr == nil && old.Xmax > now.Xmax:
		why = "it belongs to another table or database, or this one was restored"
	case oldErr == nil && h.horizon >= old.Xmin, !from.Since.IsZero() && !from.Since.After(h.Gone),
		oldErr != nil && begunErr == nil && h.horizon >= begun.Xmax:
		why = fmt.Sprintf("rows of %s that follow it were pruned", h.Table.Name)
	default:
		return nil
	}
	return archive.Unreachable(why, h.Earliest())
}

// Start returns the boundary at a time, or at the earliest or latest point, that leaves out no row that follows it.
func (h *History) Start(ctx context.Context, point relay.Bound) (rowset.Boundary, error) {
	if point.Time.IsZero() {
		return h.named(point.Named), nil
	}
	boundary := rowset.Boundary{New: mvcc.Everything, After: new(int64), High: h.High, Since: point.Time}
	if err := h.Check(boundary); err != nil {
		return boundary, err
	}
	return boundary, h.searchByTime(ctx, "coalesce(min(seq) - 1, $2::bigint)", ">=", point.Time, h.High, boundary.After)
}

// End returns a boundary that leaves out no row that precedes the point.
func (h *History) End(ctx context.Context, point relay.Bound) (rowset.Boundary, error) {
	if point.Time.IsZero() {
		return h.named(point.Named), nil
	}
	boundary := rowset.Boundary{New: h.Snapshot, After: new(int64), High: h.High}
	return boundary, h.searchByTime(ctx, "coalesce(max(seq), $2::bigint)", "<=", point.Time, rowset.NoSeq, boundary.After)
}

func (h *History) named(point relay.Point) rowset.Boundary {
	if point == relay.Latest {
		return rowset.Boundary{Old: h.Snapshot, High: h.High}
	}
	return rowset.Boundary{High: h.High}
}

func (h *History) searchByTime(ctx context.Context, result, comparison string, t time.Time, otherwise int64, into *int64) error {
	if h.Table.Column(outboxrow.CreatedAt).TimeSQL() == "" {
		return fmt.Errorf("table %s does not say when a row was written; give another kind of point", h.Table.Name)
	}
	sql := fmt.Sprintf("SELECT %s FROM %s WHERE created_at %s $1::timestamptz", result, h.Table.NormalizedSQL(), comparison)
	return h.Table.Session.Search(ctx, sql, t, otherwise).Scan(into)
}
