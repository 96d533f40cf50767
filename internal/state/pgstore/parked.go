package pgstore

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
)

const (
	// bodyTimeout is for the server's own work on bodies, which may have 128 MiB each.
	bodyTimeout = 30 * time.Second
	// readPiece is the size of the rows in which a body is read. Each must arrive within the timeout.
	readPiece = 256 << 10

	// divisionByZero is the error with which writeParking makes its own transaction roll back.
	divisionByZero = "22012"
)

// givenSQL is a FROM item with the events that a layout describes. Its arguments follow those of inTerm.
const givenSQL = pgdb.Uploaded + `, LATERAL (
	SELECT ordinal, nullif(ref, '') AS ref, substr(data, start, summary_size) AS summary, substr(data, start + summary_size, body_size) AS body
	FROM unnest($6::bigint[], $7::text[], $8::int[], $9::int[], $10::int[]) layout (ordinal, ref, start, summary_size, body_size) OFFSET 0
) given WHERE EXISTS (SELECT FROM relay.routes` + inTerm + `)`

// layout says where in an upload some events are. Each has its summary and then its body.
type layout struct {
	ordinals                        []uint64
	refs                            []string
	starts, summarySizes, bodySizes []int
}

func (l *layout) add(parked relay.ParkedEvent, start int) {
	l.ordinals = append(l.ordinals, parked.Ordinal)
	l.refs = append(l.refs, parked.Ref)
	l.starts = append(l.starts, start)
	l.summarySizes = append(l.summarySizes, len(parked.Summary))
	l.bodySizes = append(l.bodySizes, len(parked.Body))
}

func (l *layout) queue(batch *pgx.Batch, sql string, term []any) {
	if len(l.ordinals) > 0 {
		batch.Queue(sql, slices.Concat(term, []any{l.ordinals, l.refs, l.starts, l.summarySizes, l.bodySizes})...)
	}
}

// writeParking stores a write's Park and Unpark, without a lock on the lease's row.
//
// The transaction checks the term last, when it has locked every row that it changes. If the term
// is over by then, it rolls back. If not, any later write to those rows waits for it and replaces it.
func (s *store) writeParking(ctx context.Context, write relay.StoreWrite, term []any) error {
	if len(write.Park) == 0 && len(write.Unpark) == 0 {
		return nil
	}
	var data [][]byte
	var added, amended layout
	start := 1
	for _, parked := range write.Parking() {
		if parked.Amends {
			amended.add(parked, start)
		} else {
			added.add(parked, start)
		}
		data = append(data, parked.Summary, parked.Body)
		start += len(parked.Summary) + len(parked.Body)
	}
	queue := func(batch *pgx.Batch) {
		amended.queue(batch, `
			UPDATE relay.parked p SET ref = given.ref, summary = given.summary, body = given.body
			FROM `+givenSQL+` AND p.route = $1 AND p.ordinal = given.ordinal`, term)
		added.queue(batch, `
			INSERT INTO relay.parked (route, ordinal, ref, summary, body) SELECT $1, ordinal, ref, summary, body FROM `+givenSQL+`
			ON CONFLICT (route, ordinal) DO UPDATE SET ref = excluded.ref, summary = excluded.summary, body = excluded.body`, term)
		if len(write.Unpark) > 0 {
			batch.Queue(`DELETE FROM relay.parked WHERE route = $1 AND ordinal = ANY ($2::bigint[])`, s.route, write.Unpark)
		}
		batch.Queue(`SELECT 1 / count(*) AS lease_is_still_held FROM relay.routes`+inTerm, term...)
	}
	err := s.use(ctx, func() error {
		if len(data) == 0 {
			return s.db.Transact(ctx, bodyTimeout, queue)
		}
		return s.db.Upload(ctx, timeout, data, queue)
	})
	if pgdb.Code(err) == divisionByZero {
		return relay.ErrLeaseLost
	}
	return err
}

func (s *store) ListParked(ctx context.Context, after uint64) (found []relay.ParkedEvent, err error) {
	read := pgdb.Read{
		// Until the table is analyzed, the planner expects few rows, and would read and sort all that are left for each page.
		Prologue: func(batch *pgx.Batch) { batch.Queue("SET LOCAL enable_sort = off") },
		Query: `
			SELECT ordinal, coalesce(ref, ''), summary FROM relay.parked
			WHERE route = $1 AND ordinal > $2 AND ordinal <= (SELECT last_parked FROM relay.routes WHERE route = $1)
			ORDER BY ordinal LIMIT 2000`,
		Arguments: []any{s.route, after}, Bulky: true,
		Visit: func(row pgx.Rows) error {
			var parked relay.ParkedEvent
			err := row.Scan(&parked.Ordinal, &parked.Ref, &parked.Summary)
			found = append(found, parked)
			return err
		},
	}
	err = s.use(ctx, func() error { return s.db.Read(ctx, timeout, read) })
	return found, err
}

func (s *store) ReadParked(ctx context.Context, ordinals []uint64) (found []relay.ParkedEvent, err error) {
	read := pgdb.Read{
		// The concatenation decompresses a body once. Otherwise each substr would, from the body's start.
		Query: `
			SELECT ordinal, coalesce(ref, ''), octet_length(body), CASE start WHEN 1 THEN summary END, start, substr(body, start, $3::int)
			FROM (
				SELECT ordinal, ref, summary, body || ''::bytea AS body
				FROM relay.parked WHERE route = $1 AND ordinal = ANY ($2::bigint[]) ORDER BY ordinal OFFSET 0
			) whole, LATERAL generate_series(1, greatest(1, octet_length(body)), $3::int) start`,
		Arguments: []any{s.route, ordinals, readPiece}, Bulky: true,
		Visit: func(row pgx.Rows) error {
			var parked relay.ParkedEvent
			var size, start int
			var piece pgtype.DriverBytes
			if err := row.Scan(&parked.Ordinal, &parked.Ref, &size, &parked.Summary, &start, &piece); err != nil {
				return err
			}
			if start == 1 {
				parked.Body = make([]byte, 0, size)
				found = append(found, parked)
			}
			last := &found[len(found)-1]
			last.Body = append(last.Body, piece...)
			return nil
		},
	}
	err = s.use(ctx, func() error { return s.db.Read(ctx, bodyTimeout, read) })
	return found, err
}

func (s *store) SkipParked(ctx context.Context, ordinal uint64) error {
	return s.exec(ctx, `DELETE FROM relay.parked WHERE route = $1 AND ordinal = $2`, s.route, ordinal)
}

// SkipManyParked implements relay.BulkSkipper, in one transaction.
func (s *store) SkipManyParked(ctx context.Context, ordinals []uint64) (removed []uint64, err error) {
	err = s.use(ctx, func() error {
		return s.db.Transact(ctx, bodyTimeout, func(batch *pgx.Batch) {
			batch.Queue(`DELETE FROM relay.parked WHERE route = $1 AND ordinal = ANY ($2::bigint[]) RETURNING ordinal`, s.route, ordinals).
				Query(func(rows pgx.Rows) (err error) {
					removed, err = pgx.CollectRows(rows, pgx.RowTo[uint64])
					return err
				})
		})
	})
	if err != nil {
		return nil, err
	}
	return removed, nil
}
