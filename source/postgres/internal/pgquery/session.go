// Package pgquery runs the queries of the Postgres readers. It knows nothing of events.
//
// A Session runs single statements under a timeout. A Querier runs a reader's repeated
// queries, and notices when the server has restarted or the table was rewritten between two of them.
package pgquery

import (
	"context"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/pgdb"
)

// The settings that pin a query's plan, whatever the table's statistics say, and the way in which its values print.
// Each is a part of a select list, and lasts until the transaction ends.
const (
	indexScans    = `set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true)`
	noBitmapScans = `set_config('enable_bitmapscan', 'off', true)`
	noRowSecurity = `set_config('row_security', 'off', true)`
	isoTimes      = `set_config('DateStyle', 'ISO', true), set_config('TimeZone', 'UTC', true)`
)

// The statements that begin a transaction with those settings.
const (
	// UseIndexes keeps a query on the table's indexes.
	UseIndexes = "SELECT " + indexScans
	// ForPruning keeps a query on the index of the table's key, in that key's order.
	ForPruning = UseIndexes + ", " + noBitmapScans
	// ForRemoving has a short lock_timeout, since a statement that waits keeps its other rows locked.
	ForRemoving = forSearching + ", " + isoTimes + ", set_config('lock_timeout', '100ms', true)"
	// ForCatalogs is for a large query of small tables, which would take longer to compile than to run.
	ForCatalogs = "SELECT set_config('jit', 'off', true), set_config('standard_conforming_strings', 'on', true), " +
		"set_config('DateStyle', 'ISO', true)"

	forSearching = UseIndexes + ", " + noRowSecurity
	// forReading is a Querier's, and the calls of a pgdb.Limits follow it. EXECUTE and FETCH collect
	// their result before they send it, and work_mem keeps a page of events out of temporary files.
	forReading = forSearching + ", " + noBitmapScans + ", " + isoTimes + `, set_config('max_parallel_workers_per_gather', '0', true),
		set_config('bytea_output', 'hex', true), set_config('work_mem', '16MB', true), set_config('cursor_tuple_fraction', '1', true),
		set_config('enable_sort', $1, true), set_config('plan_cache_mode', $2, true), set_config('relay.list', $3, true) IS NULL, ` +
		pgdb.FlushCommit + ", "
)

// Session is a connection, with the time that one query on it may take.
type Session struct {
	DB      *pgdb.DB
	Timeout time.Duration
}

// Do runs work on the connection.
func (s Session) Do(ctx context.Context, work func(context.Context, *pgx.Conn) error) error {
	return s.DB.Do(ctx, s.Timeout, work)
}

// Transact runs the statements that queue adds as one transaction.
func (s Session) Transact(ctx context.Context, queue func(*pgx.Batch)) error {
	return s.DB.Transact(ctx, s.Timeout, queue)
}

// lazyRow is a pgx.Row whose query runs when Scan is called.
type lazyRow func(into []any) error

func (r lazyRow) Scan(into ...any) error { return r(into) }

// QueryRow runs a query for one row.
func (s Session) QueryRow(ctx context.Context, sql string, arguments ...any) pgx.Row {
	return lazyRow(func(into []any) error {
		return s.Do(ctx, func(ctx context.Context, conn *pgx.Conn) error {
			return conn.QueryRow(ctx, sql, arguments...).Scan(into...)
		})
	})
}

// QueryRowWith is QueryRow in a transaction that begins with a statement such as ForPruning.
func (s Session) QueryRowWith(ctx context.Context, settings, sql string, arguments ...any) pgx.Row {
	return lazyRow(func(into []any) error {
		return s.Transact(ctx, func(batch *pgx.Batch) {
			batch.Queue(settings)
			batch.Queue(sql, arguments...).QueryRow(Into(into...))
		})
	})
}

// Search is QueryRow for a query that may have to look at every row, and so gets much more time.
func (s Session) Search(ctx context.Context, sql string, arguments ...any) pgx.Row {
	s.Timeout *= 40
	return s.QueryRowWith(ctx, forSearching, sql, arguments...)
}

// Texts returns the values of a query that has one column.
func (s Session) Texts(ctx context.Context, sql string, arguments ...any) (texts []string, err error) {
	err = s.QueryRow(ctx, "SELECT ARRAY("+sql+")::text[]", arguments...).Scan(&texts)
	return texts, err
}

// Structs returns a query's rows, with each column in the field at the same position.
func Structs[Row any](ctx context.Context, s Session, sql string, arguments ...any) (found []Row, err error) {
	err = s.Do(ctx, func(ctx context.Context, conn *pgx.Conn) error {
		rows, _ := conn.Query(ctx, sql, arguments...) // CollectRows returns the error.
		found, err = pgx.CollectRows(rows, pgx.RowToStructByPos[Row])
		return err
	})
	return found, err
}

// Into returns a callback that scans the row of a queued query.
func Into(values ...any) func(pgx.Row) error {
	return func(row pgx.Row) error { return row.Scan(values...) }
}

// Literal quotes any text without a NUL for use in a statement.
func Literal(text string) string {
	quoted := "'" + strings.ReplaceAll(text, "'", "''") + "'"
	if strings.Contains(text, `\`) {
		return "E" + strings.ReplaceAll(quoted, `\`, `\\`)
	}
	return quoted
}

// Array writes values as the text of a Postgres array.
func Array(values []string) string {
	text := []byte{'{'}
	for i, value := range values {
		if i > 0 {
			text = append(text, ',')
		}
		text = append(text, '"')
		for _, char := range []byte(value) {
			if char == '"' || char == '\\' {
				text = append(text, '\\')
			}
			text = append(text, char)
		}
		text = append(text, '"')
	}
	return string(append(text, '}'))
}
