// Package pager reads an outbox's rows as events, in pages of bounded size. Each page is a short transaction of its own.
//
// A Pager does the work that every way of selecting rows needs: it cuts a page at the byte limit, adjusts the page's length,
// and turns a row that cannot be sent into a stub. Spans selects rows by seq. Package tablequeue selects them by key.
package pager

import (
	"context"
	"math"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/stubref"
)

// Selector says which rows a Pager reads. T is what it makes of each row.
type Selector[T any] struct {
	Select Select
	// Key is the column that a stub's Ref is a value of.
	Key catalog.Column
	// Decode takes a row's values, which begin with those of Select.Lead. It calls Statement.Decode for the rest.
	Decode func(statement *Statement, values [][]byte) (T, *relay.Event)
}

// Pager reads the pages of one selector.
type Pager[T any] struct {
	querier   *pgquery.Querier
	table     catalog.Table
	selector  Selector[T]
	statement *Statement
	length    outboxrow.PageLength
}

// New returns a pager whose pages of several rows have a Footprint of at most maxBytes.
func New[T any](querier *pgquery.Querier, table catalog.Table, selector Selector[T], limits outboxrow.Limits, maxBytes int) *Pager[T] {
	return &Pager[T]{
		querier: querier, table: table, selector: selector,
		statement: newStatement(table, selector.Select, limits.EventSize, false),
		length:    outboxrow.NewPageLength(limits.Rows, maxBytes),
	}
}

// Page is the result of one query.
type Page[T any] struct {
	Rows []T
	// Asked is how many rows the query could return. Overflowed is set if some of its rows did not fit the byte limit.
	Asked      int
	Overflowed bool

	stubs []*relay.Event
	bytes int
}

// Unknown is the maxRows of a selection whose size is not known.
const Unknown = math.MaxInt

// Read returns the next page, of at most maxRows rows. bind gives the query its arguments for a page of so many rows.
func (p *Pager[T]) Read(ctx context.Context, maxRows int, bind func(query pgquery.Query, rows int) pgquery.Query) (Page[T], error) {
	page := Page[T]{Asked: min(maxRows, p.length.Rows)}
	if maxRows != Unknown {
		page.Rows = make([]T, 0, page.Asked)
	}
	err := p.querier.Run(ctx, bind(p.statement.query, page.Asked), func(values [][]byte) { p.add(&page, p.statement, values) })
	switch {
	case page.Asked > 1 && pgdb.IsSlow(err):
		// The server may have to unpack a huge value to measure it, and a few of those would time out at every attempt.
		p.length.Rows = 1
		return p.Read(ctx, maxRows, bind)
	case page.Asked > 1 && pgdb.IsBadEncoding(err):
		// The error does not say which row it means.
		p.length.Rows = max(1, page.Asked/8)
		return p.Read(ctx, maxRows, bind)
	case pgdb.IsBadEncoding(err):
		page, err = p.readRaw(ctx, bind)
	case err == nil && (page.Overflowed || len(page.Rows) == p.length.Rows):
		p.length.Fit(len(page.Rows), page.bytes)
	}
	if err != nil {
		return Page[T]{}, err
	}
	return page, stubref.SetOrigins(ctx, p.table, p.selector.Key, page.stubs)
}

// add decodes a row, and keeps it unless the page is full. A page always has room for one row.
func (p *Pager[T]) add(page *Page[T], statement *Statement, values [][]byte) {
	if page.Overflowed {
		return
	}
	row, event := p.selector.Decode(statement, values)
	bytes := page.bytes + event.Footprint()
	if len(page.Rows) > 0 && bytes > p.length.Bytes {
		page.Overflowed = true
		return
	}
	page.bytes = bytes
	page.Rows = append(page.Rows, row)
	if event.Fault != nil {
		page.stubs = append(page.stubs, event)
	}
}

// readRaw reads a page of one row, which Postgres cannot send as UTF-8. The page is empty if the row has gone.
func (p *Pager[T]) readRaw(ctx context.Context, bind func(pgquery.Query, int) pgquery.Query) (Page[T], error) {
	page := Page[T]{Asked: 1}
	statement := newStatement(p.table, p.selector.Select, p.statement.limit, true)
	var row [][]byte
	err := p.querier.Run(ctx, bind(statement.query, 1), func(values [][]byte) {
		for _, value := range values {
			row = append(row, slices.Clone(value))
		}
	})
	if err != nil || row == nil {
		return page, err
	}
	if err := statement.transcode(ctx, p.table, row[len(p.selector.Select.Lead):]); err != nil {
		return page, err
	}
	p.add(&page, statement, row)
	return page, nil
}
