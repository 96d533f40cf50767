package tablequeue

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// A mark's Minor is its row's key, as a number. Its Major is the row's xmin, so
// that a row that was rewritten, or that reuses a key, is not taken for one that
// is settled. A stub's row is meant to be repaired, so it has anyVersion instead.
const anyVersion = 0

// number stands for a key in marks and in memory.
func (t *shape) number(key []byte) uint64 {
	if t.key.IsInteger() {
		value, _ := strconv.ParseInt(string(key), 10, 64) // Postgres wrote it.
		return uint64(value)
	}
	sum := sha256.Sum256(key)
	return binary.BigEndian.Uint64(sum[:])
}

// fetched is a row that has been read.
type fetched struct {
	key   string
	xmin  uint32
	event *relay.Event
	// stub is set by markStubs.
	stub *stubRow
	// place is the value of the order column, if that is a number or a time.
	place int64
}

// fetcher turns listed keys into events.
type fetcher struct {
	outbox.Querier
	table   *shape
	limits  outbox.Limits
	options relay.ReadOptions

	query     outbox.Select
	statement outbox.Statement
	length    outbox.PageLength
}

func newFetcher(db *pgdb.DB, t *shape, limits outbox.Limits, options relay.ReadOptions) *fetcher {
	place := t.order.SQL + "::text"
	if t.order.IsInteger() {
		place = t.order.SQL + "::bigint"
	} else if t.order.IsTimestamp() {
		place = t.order.AsUTCSQL()
	}
	// The CASE keeps the planner from walking an index of all the pending rows.
	query := outbox.Select{
		Lead:     []string{t.key.SQL + "::text", "xmin", place},
		Identity: t.Identity(t.key.SQL + "::text"),
		Rest:     fmt.Sprintf("WHERE %s AND CASE WHEN %s THEN true END ORDER BY %s OFFSET 0", t.among(outbox.ListSQL(t.key.Type)), t.pending, t.sorting(outbox.Column.InOrder)),
	}
	return &fetcher{
		Querier: outbox.Querier{DB: db, Table: t.Name}, table: t, limits: limits, options: options,
		query: query, statement: t.Statement(query, limits.EventSize), length: outbox.NewPageLength(limits.Rows, options.BatchBytes),
	}
}

// fetch reads the first of the keys' rows that are still pending, and returns the keys that it has not got to.
func (f *fetcher) fetch(ctx context.Context, keys []string) (rows []fetched, left []string, err error) {
	if rows, left, err = f.read(ctx, keys); err != nil {
		return nil, nil, err
	}
	var stubs []*relay.Event
	for _, row := range rows {
		if row.event.Fault != nil {
			stubs = append(stubs, row.event)
		}
	}
	return rows, left, f.table.Refer(ctx, f.DB, f.limits.Timeout, f.table.key, stubs)
}

func (f *fetcher) read(ctx context.Context, keys []string) (rows []fetched, left []string, err error) {
	asked := keys[:min(len(keys), f.length.Rows)]
	rows = make([]fetched, 0, len(asked))
	bytes, overflowed := 0, false
	err = f.SelectListed(ctx, f.limits.Timeout, f.statement, outbox.Array(asked), func(values [][]byte) {
		if overflowed {
			return
		}
		row := f.decode(&f.statement, values)
		if overflowed = len(rows) > 0 && bytes+row.event.Footprint() > f.length.Bytes; !overflowed {
			rows, bytes = append(rows, row), bytes+row.event.Footprint()
		}
	})
	switch {
	case f.length.Shrink(len(asked), err):
		return f.read(ctx, keys)
	case pgdb.IsBadEncoding(err):
		rows, err = f.readRaw(ctx, asked[0])
		return rows, keys[1:], err
	case err != nil:
		return nil, nil, err
	}
	if overflowed || len(rows) == f.length.Rows {
		f.length.Fit(len(rows), bytes)
	}
	if !overflowed {
		return rows, keys[len(asked):], nil
	}
	taken := make(map[string]bool, len(rows))
	for _, row := range rows {
		taken[row.key] = true
	}
	unread := slices.DeleteFunc(slices.Clone(asked), func(key string) bool { return taken[key] })
	left = keys[len(asked)-len(unread):]
	copy(left, unread)
	return rows, left, nil
}

// readRaw reads a row that Postgres cannot send as UTF-8, unless it has gone.
func (f *fetcher) readRaw(ctx context.Context, key string) ([]fetched, error) {
	query := f.query
	query.Raw = true
	statement := f.table.Statement(query, f.limits.EventSize)
	var row [][]byte
	err := f.SelectListed(ctx, f.limits.Timeout, statement, outbox.Array([]string{key}), func(values [][]byte) { row = outbox.CopyValues(values) })
	if err != nil || row == nil {
		return nil, err
	}
	if err := statement.Transcode(ctx, f.table.Transcoder(f.DB, f.limits.Timeout), row[len(query.Lead):]); err != nil {
		return nil, err
	}
	return []fetched{f.decode(&statement, row)}, nil
}

func (f *fetcher) decode(statement *outbox.Statement, values [][]byte) fetched {
	t := f.table
	row := fetched{key: string(values[0]), xmin: binary.BigEndian.Uint32(values[1])}
	mark := relay.Mark{Major: uint64(row.xmin), Minor: t.number(values[0])}
	var place uint64
	var index uint32
	switch order := values[2]; {
	case order == nil:
	case t.order.IsInteger():
		row.place = outbox.Int64(order)
		place = uint64(max(0, row.place))
	case t.order.IsTimestamp():
		place = uint64(outbox.Int64(order)) ^ 1<<63
	default:
		place, index = rank(string(order))
	}
	if t.order.Name != t.key.Name {
		if index = uint32(mark.Minor); !t.key.IsInteger() {
			leading, _ := rank(row.key)
			index = uint32(leading >> 32)
		}
	}
	var buffer [relay.SequenceSize]byte
	event, defect := statement.Decode(values[3:], relay.AppendSequence(buffer[:0], f.options.Generation, relay.PhaseStream, place, index), mark)
	if defect != nil {
		event = outbox.Stub(event, fmt.Errorf("%s: %w", t.rowName(row.key), defect))
		event.Fault.Ref = row.key
	}
	row.event = event
	return row
}

func contains(ascending []relay.Mark, mark relay.Mark) bool {
	_, found := slices.BinarySearchFunc(ascending, mark, relay.Mark.Compare)
	return found
}

// rank fits a text into a sequence's twelve bytes, keeping as much of its order as it can.
func rank(text string) (uint64, uint32) {
	bytes, err := hex.DecodeString(strings.ReplaceAll(text, "-", ""))
	if err != nil || len(bytes) != 16 {
		bytes = append([]byte(text), make([]byte, 12)...)
	} else if strings.Count(text, "-") == 1 {
		// Eventuate's ids have a time, a machine, and last a counter.
		copy(bytes[8:], bytes[12:])
	}
	return binary.BigEndian.Uint64(bytes), binary.BigEndian.Uint32(bytes[8:])
}
