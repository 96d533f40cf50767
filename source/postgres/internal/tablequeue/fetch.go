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
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/pager"
	"github.com/relay/relay/source/postgres/internal/pgquery"
)

// A mark's Minor is its row's key, as a number. Its Major is the row's xmin, so
// that a row that was rewritten, or that reuses a key, is not taken for one that
// is settled. A stub's row is meant to be repaired, so it has anyVersion instead.
const anyVersion = 0

// number stands for a key in marks and in memory.
func (q *queue) number(key []byte) uint64 {
	if q.key.IsInteger() {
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

// fetcher reads the rows that have some keys.
type fetcher struct {
	queue      *queue
	pager      *pager.Pager[fetched]
	generation uint32
}

func (q *queue) newFetcher(querier *pgquery.Querier, options relay.ReadOptions) *fetcher {
	place := q.order.SQL + "::text"
	if q.order.IsInteger() {
		place = q.order.SQL + "::bigint"
	} else if q.order.IsTimestamp() {
		place = q.order.AsUTCSQL()
	}
	// The CASE keeps the planner from walking an index of all the pending rows.
	query := pager.Select{
		Lead:     []string{q.key.SQL + "::text", "xmin", place},
		Identity: q.key.SQL + "::text",
		Rest: fmt.Sprintf("WHERE %s AND CASE WHEN %s THEN true END ORDER BY %s OFFSET 0",
			q.among(pgquery.ListSQL(q.key.Type)), q.pending, q.sorting(catalog.Column.InOrder)),
	}
	f := &fetcher{queue: q, generation: options.Generation}
	selector := pager.Selector[fetched]{Select: query, Key: q.key, Decode: f.decode}
	f.pager = pager.New(querier, q.table, selector, q.source.Outbox.Limits, options.BatchBytes)
	return f
}

// readOne returns the zero value unless a pending row has the key.
func (q *queue) readOne(ctx context.Context, key string) (fetched, error) {
	rows, _, err := q.newFetcher(q.newQuerier(), relay.ReadOptions{}).fetch(ctx, []string{key})
	if len(rows) == 0 {
		return fetched{}, err
	}
	return rows[0], nil
}

// fetch reads the first of the keys' rows that are still pending. It returns the keys that it has not got to, in the memory of keys.
func (f *fetcher) fetch(ctx context.Context, keys []string) (rows []fetched, left []string, err error) {
	page, err := f.pager.Read(ctx, len(keys), func(query pgquery.Query, rows int) pgquery.Query {
		query.List = pgquery.Array(keys[:rows])
		return query
	})
	if err != nil {
		return nil, nil, err
	}
	if !page.Overflowed {
		return page.Rows, keys[page.Asked:], nil
	}
	taken := make(map[string]bool, len(page.Rows))
	for _, row := range page.Rows {
		taken[row.key] = true
	}
	unread := slices.DeleteFunc(slices.Clone(keys[:page.Asked]), func(key string) bool { return taken[key] })
	left = keys[page.Asked-len(unread):]
	copy(left, unread)
	return page.Rows, left, nil
}

// decode gives the event a sequence from the row's order column, and then from its key to tell equal places apart.
func (f *fetcher) decode(statement *pager.Statement, values [][]byte) (fetched, *relay.Event) {
	q := f.queue
	row := fetched{key: string(values[0]), xmin: binary.BigEndian.Uint32(values[1])}
	mark := relay.Mark{Major: uint64(row.xmin), Minor: q.number(values[0])}
	var place uint64
	var index uint32
	switch order := values[2]; {
	case order == nil:
	case q.order.IsInteger():
		row.place = pgquery.Int64(order)
		place = uint64(max(0, row.place))
	case q.order.IsTimestamp():
		place = uint64(pgquery.Int64(order)) ^ 1<<63
	default:
		place, index = rank(string(order))
	}
	switch {
	case q.order.Name == q.key.Name:
	case q.key.IsInteger():
		index = uint32(mark.Minor)
	default:
		leading, _ := rank(row.key)
		index = uint32(leading >> 32)
	}
	var buffer [relay.SequenceSize]byte
	decoded := statement.Decode(values[3:], relay.AppendSequence(buffer[:0], f.generation, relay.PhaseStream, place, index), mark)
	row.event = decoded.Event
	if decoded.Err != nil {
		row.event = pager.Stub(decoded, row.key, q.rowName(row.key))
	}
	return row, row.event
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
