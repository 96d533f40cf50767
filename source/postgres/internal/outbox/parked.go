package outbox

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/mvcc"
	"github.com/relay/relay/source/postgres/internal/pager"
	"github.com/relay/relay/source/postgres/internal/rowset"
	"github.com/relay/relay/source/postgres/internal/stubref"
)

// Fetch reads a stub's row again by its seq; see relay.SourceFeatures.Fetch.
// If the row cannot be read, the result is the stub with the reason, and the only error is the context's.
func (o *Outbox) Fetch(ctx context.Context, stub *relay.Event) (*relay.Event, error) {
	var event *relay.Event
	err := o.WithTable(ctx, func(table catalog.Table) (err error) {
		event, err = o.fetch(ctx, table, stub)
		return err
	})
	if err != nil {
		return stubref.WithError(stub, stubref.Unreadable(err)), ctx.Err()
	}
	return event, nil
}

func (o *Outbox) fetch(ctx context.Context, table catalog.Table, stub *relay.Event) (*relay.Event, error) {
	if err := table.Refuse(table.MappingProblem()); err != nil {
		return nil, err
	}
	seq, known := stubref.Parse(stub.Ref()).Seq()
	if !known || !table.Pageable {
		return stubref.WithError(stub, stubref.ErrForeignRef), nil
	}
	limits := o.Limits
	limits.Rows = 1
	return stubref.Lookup{
		Table: table, Key: table.Seq(), Missing: stubref.RowDeleted,
		RowName: func(key string) string { return "row " + key + " of " + table.Name },
		Read: func(string) (*relay.Event, error) {
			spans := pager.NewSpans(nil, table, limits, relay.ReadOptions{BatchBytes: 1}, relay.PhaseStream)
			events, _, err := spans.Page(ctx, rowset.Selection{New: mvcc.Everything, Floor: rowset.NoSeq}, rowset.Span{First: seq, Last: seq})
			if len(events) == 0 {
				return nil, err
			}
			return events[0], nil
		},
	}.Fetch(ctx, stub)
}

// Redact applies the present mapping to parked events. It connects only for an event that was parked under another mapping.
func (o *Outbox) Redact(ctx context.Context, events []*relay.Event) ([]*relay.Event, error) {
	session := o.NewSession()
	defer session.DB.Close()
	describe := sync.OnceValues(func() (catalog.Table, error) { return o.Describe(ctx, session) })
	redacted := slices.Clone(events)
	today := o.Spec.Mapping.ID()
	for i, event := range events {
		if event.Origin != nil && event.Origin.Mapping == today {
			continue
		}
		// If the table is gone, the names in the config are all there is to go by.
		table, err := describe()
		if err != nil && relay.ResultOf(err).Outcome != relay.Misconfigured {
			return nil, err
		}
		lookUp := func(id string) ([]relay.Header, bool, error) { return rowHeaders(ctx, table, id) }
		if redacted[i], err = o.Spec.Mapping.Redact(event, table.Layout, lookUp); err != nil {
			return nil, err
		}
	}
	return redacted, nil
}

// rowHeaders is an outboxrow.HeaderLookup.
func rowHeaders(ctx context.Context, t catalog.Table, id string) (headers []relay.Header, known bool, err error) {
	// maxRowsScanned keeps the search by an id that has no index within the timeout.
	const maxRowsScanned = 100_000
	column, key := t.Column(outboxrow.Headers), t.Column(outboxrow.ID)
	if column.Name == "" || key.Name == "" {
		return nil, column.Name == "", nil
	}
	from := t.Name
	if !key.Indexed {
		from = fmt.Sprintf("(SELECT %s, %s FROM %s LIMIT %d) page", key.SQL, column.SQL, t.Name, maxRowsScanned)
	}
	texts, err := t.Session.Texts(ctx, fmt.Sprintf("SELECT coalesce(%s::text, '') FROM %s WHERE %s = $1 LIMIT 2", column.SQL, from, key.SQL), id)
	// These classes are an id that the column's type refuses, and a missing privilege. Neither may stop the route.
	if code := pgdb.Code(err); err != nil && !strings.HasPrefix(code, "22") && !strings.HasPrefix(code, "42") {
		return nil, false, err
	}
	if len(texts) != 1 {
		return nil, false, nil
	}
	headers, unreadable := outboxrow.ParseHeaders([]byte(texts[0]))
	return headers, unreadable == nil, nil
}
