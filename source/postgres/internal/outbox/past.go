package outbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/archive"
	"github.com/relay/relay/internal/pgdb"
)

// Cut divides an outbox's rows. Before it lie those that Old sees, and those up
// to After that New sees. Its zero value is before them all.
type Cut struct {
	Old, New string
	After    *int64
	// High is a seq that no row before the cut is above.
	High int64
	// Origin is empty for a cut that was made just now, and Floor is as in Selection.
	Origin string
	Floor  *int64
	// Since is the time that the cut stands for, if it does.
	Since time.Time
}

func (c Cut) after() int64 {
	if c.After == nil {
		return NoSeq
	}
	return *c.After
}

func (c Cut) snapshotAt(seq int64) string {
	if seq <= c.after() {
		return c.New
	}
	return c.Old
}

// Past is the rows that an outbox has kept, as of one moment.
type Past struct {
	Table Table
	Extent
	// Oldest is the time of the first row, or zero if there is none, and Gone that of the newest that was pruned.
	Oldest, Gone time.Time

	db      *pgdb.DB
	timeout time.Duration
	horizon uint64
}

// ErrUnpageable means that a table has no order in which its rows could be read again.
var ErrUnpageable = errors.New("has no seq and txid to read its rows again by")

// OpenPast first registers the holder, if there is one. The result has a connection of its own.
func (s *Retention) OpenPast(ctx context.Context, holder string) (*Past, error) {
	p := &Past{db: pgdb.New(s.Connection), timeout: s.Timeout}
	if err := p.open(ctx, s, holder); err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

func (p *Past) open(ctx context.Context, s *Retention, holder string) (err error) {
	if p.Table, err = Describe(ctx, p.db, s.Table, p.timeout); err != nil {
		return err
	}
	if !p.Table.Pageable {
		return fmt.Errorf("table %s %w", p.Table.Name, ErrUnpageable)
	}
	if err := p.Table.Refuse(p.Table.MappingFlaw()); err != nil {
		return err
	}
	var oldest, gone *time.Time
	err = p.db.Transact(ctx, p.timeout, func(batch *pgx.Batch) {
		if holder != "" {
			QueueHolds(batch, p.Table, []string{holder})
		}
		batch.Queue(fmt.Sprintf(`
			SELECT (SELECT CASE WHEN isfinite(created_at) THEN created_at ELSE now() END FROM %s ORDER BY seq LIMIT 1), written, coalesce(txid::text::bigint, 0)
			FROM (SELECT) always LEFT JOIN relay.horizons ON origin = $1`, p.Table.Log()), p.Table.Origin).
			QueryRow(func(row pgx.Row) error { return row.Scan(&oldest, &gone, &p.horizon) })
	})
	if err != nil {
		return err
	}
	p.Oldest, p.Gone = *cmp.Or(oldest, &time.Time{}), *cmp.Or(gone, &time.Time{})
	p.Extent, err = p.Table.Measure(ctx, p.db, p.timeout)
	return err
}

// Close drops the connection.
func (p *Past) Close() { p.db.Close() }

// Earliest names the first point from which no row has been pruned.
func (p *Past) Earliest() string {
	if p.Gone.IsZero() {
		return "`earliest`"
	}
	return archive.Moment(p.Gone.Add(time.Microsecond)) + ", or `earliest` for every row that is left"
}

// Check makes sure that the table has all the rows after a cut.
func (p *Past) Check(from Cut) error {
	old, noOld := ParseSnapshot(from.Old)
	begun, notBegun := ParseSnapshot(from.New)
	now, err := ParseSnapshot(p.Snapshot)
	var why string
	switch {
	case err != nil:
		return err
	case from.Origin != "" && from.Origin != p.Table.Origin, noOld == nil && old.Xmax > now.Xmax:
		why = "it belongs to another table or database, or this one was restored"
	case noOld == nil && p.horizon >= old.Xmin, !from.Since.IsZero() && !from.Since.After(p.Gone),
		noOld != nil && notBegun == nil && p.horizon >= begun.Xmax:
		why = fmt.Sprintf("rows of %s that follow it were pruned", p.Table.Name)
	default:
		return nil
	}
	return archive.Unreachable(why, p.Earliest())
}

// Start cuts at a time, or at the earliest or latest point, so as to leave out no row that follows it.
func (p *Past) Start(ctx context.Context, point relay.Bound) (Cut, error) {
	if point.Time.IsZero() {
		return p.named(point.Named), nil
	}
	cut := Cut{New: everything, After: new(int64), High: p.High, Since: point.Time}
	if err := p.Check(cut); err != nil {
		return cut, err
	}
	return cut, p.searchByTime(ctx, "coalesce(min(seq) - 1, $2::bigint)", ">=", point.Time, p.High, cut.After)
}

// End cuts so as to leave out no row that precedes the point.
func (p *Past) End(ctx context.Context, point relay.Bound) (Cut, error) {
	if point.Time.IsZero() {
		return p.named(point.Named), nil
	}
	cut := Cut{New: p.Snapshot, After: new(int64), High: p.High}
	return cut, p.searchByTime(ctx, "coalesce(max(seq), $2::bigint)", "<=", point.Time, NoSeq, cut.After)
}

func (p *Past) named(point relay.Point) Cut {
	if point == relay.Latest {
		return Cut{Old: p.Snapshot, High: p.High}
	}
	return Cut{High: p.High}
}

func (p *Past) searchByTime(ctx context.Context, result, comparison string, t time.Time, otherwise int64, into *int64) error {
	if p.Table.Column(CreatedAt).TimeSQL() == "" {
		return fmt.Errorf("table %s does not say when a row was written; give another kind of point", p.Table.Name)
	}
	return p.search(ctx, fmt.Sprintf("SELECT %s FROM %s WHERE created_at %s $1::timestamptz", result, p.Table.Log(), comparison), []any{t, otherwise}, into)
}
