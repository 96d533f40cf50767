package outbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/pager"
	"github.com/relay/relay/source/postgres/internal/pgquery"
)

// Search finds rows by their id or their aggregate's. It reads only those rows if the column has an index.
type Search struct {
	Table catalog.Table
	// Key tells the rows apart, and Order sorts them.
	Key, Order catalog.Column
	// Identity is as in pager.Select, and Facts are expressions of type text that Visit gets for each row.
	Identity string
	Facts    []string
	Visit    func(found relay.Found, key string, facts []string)
}

type foundRow struct {
	event *relay.Event
	facts []string
}

// Search visits the rows in order. It returns errors.ErrUnsupported if no column has what the request asks for.
func (o *Outbox) Search(ctx context.Context, search Search, request relay.SearchRequest) error {
	table := search.Table
	if err := table.Refuse(table.MappingProblem()); err != nil {
		return err
	}
	column, value := table.Column(outboxrow.ID), request.ID
	if value == "" {
		column, value = table.Column(outboxrow.AggregateID), request.AggregateID
	}
	// An envelope in the payload may have the names that count.
	enveloped := o.Spec.Mapping.Preset.Envelope != outboxrow.NoEnvelope
	searchable := column.IsInteger() || slices.Contains([]string{"uuid", "text", "character varying"}, column.Type)
	if !searchable || enveloped && request.ID == "" {
		return errors.ErrUnsupported
	}
	keys, err := search.findKeys(ctx, column, value, request.Limit)
	if err != nil || len(keys) > 0 {
		return errors.Join(err, o.readKeys(ctx, search, keys))
	}
	// A row with a NULL in the column gets a value that relay derives.
	derived := enveloped
	if !column.NotNull && !derived {
		err = table.Session.Search(ctx, fmt.Sprintf("SELECT EXISTS (SELECT FROM %s WHERE %s IS NULL)", table.Name, column.SQL)).Scan(&derived)
	}
	if derived {
		return errors.ErrUnsupported
	}
	return err
}

// findKeys returns the keys of the last rows that have the value, in order.
func (s Search) findKeys(ctx context.Context, column catalog.Column, value string, limit int) (keys []string, err error) {
	// OFFSET 0 keeps the planner from walking the whole table in order.
	sql := fmt.Sprintf(`SELECT ARRAY(
		SELECT row_key::text FROM (SELECT %s AS row_key, %s AS row_order FROM %s WHERE %s = $1::text::%s OFFSET 0) matching
		ORDER BY row_order DESC, matching.row_key DESC LIMIT $2::bigint)`, s.Key.SQL, s.Order.SQL, s.Table.Name, column.SQL, column.Type)
	if strings.ContainsRune(value, 0) {
		return nil, nil
	}
	err = s.Table.Session.Search(ctx, sql, value, limit).Scan(&keys)
	const dataException = "22"
	if strings.HasPrefix(pgdb.Code(err), dataException) {
		return nil, nil // The column's type refuses the value, so no row has it.
	}
	slices.Reverse(keys)
	return keys, err
}

func (o *Outbox) readKeys(ctx context.Context, s Search, keys []string) error {
	const pageBytes = 2 << 20
	dated := "false"
	if written := s.Table.Column(outboxrow.CreatedAt).TimeSQL(); written != "" {
		dated = "isfinite(" + written + ")"
	}
	lead := append([]string{s.Key.SQL + "::text", dated + "::text"}, s.Facts...)
	selector := pager.Selector[foundRow]{
		Key: s.Key,
		Select: pager.Select{Lead: lead, Identity: s.Identity, Rest: fmt.Sprintf("WHERE %s = ANY (%s::%s[]) ORDER BY %s, %s OFFSET 0",
			s.Key.SQL, pgquery.ListSQL(s.Key.Type), s.Key.Type, s.Order.InOrder(), s.Key.InOrder())},
		Decode: func(statement *pager.Statement, values [][]byte) (foundRow, *relay.Event) {
			var row foundRow
			for _, value := range values[:len(lead)] {
				row.facts = append(row.facts, string(value))
			}
			var buffer [relay.SequenceSize]byte
			decoded := statement.Decode(values[len(lead):], relay.AppendSequence(buffer[:0], 1, relay.PhaseStream, 0, 0), relay.Mark{})
			if row.event = decoded.Event; decoded.Err != nil {
				row.event = pager.Stub(decoded, row.facts[0], "a row of "+s.Table.Name)
			}
			return row, row.event
		},
	}
	rows := pager.New(&pgquery.Querier{Session: s.Table.Session, Table: s.Table.Name}, s.Table, selector, o.Limits, pageBytes)
	for len(keys) > 0 {
		page, err := rows.Read(ctx, len(keys), func(query pgquery.Query, rows int) pgquery.Query {
			query.List = pgquery.Array(keys[:rows])
			return query
		})
		if err != nil {
			return err
		}
		for _, row := range page.Rows {
			s.Visit(relay.Found{Event: row.event, Undated: row.facts[1] != "true"}, row.facts[0], row.facts[2:])
		}
		done := page.Asked
		if page.Overflowed {
			done = max(1, slices.Index(keys, page.Rows[len(page.Rows)-1].facts[0])+1)
		}
		keys = keys[done:]
	}
	return nil
}
