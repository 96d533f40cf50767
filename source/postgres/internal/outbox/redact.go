package outbox

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/pgdb"
)

// Redact applies the present mapping to parked events. It connects only for an event that was parked under another mapping.
func (s Spec) Redact(ctx context.Context, connection *pgdb.Config, timeout time.Duration, events []*relay.Event) ([]*relay.Event, error) {
	db := pgdb.New(connection)
	defer db.Close()
	describe := sync.OnceValues(func() (Table, error) { return Describe(ctx, db, s, timeout) })
	redacted, today := slices.Clone(events), s.ID()
	for i, event := range events {
		if event.Origin != nil && event.Origin.Mapping == today {
			continue
		}
		// If the table is gone, the names in the config are all there is to go by.
		table, err := describe()
		if err != nil && relay.ResultOf(err).Outcome != relay.Misconfigured {
			return nil, err
		}
		var used usedColumns
		if event.Origin != nil && json.Unmarshal([]byte(event.Origin.Columns), &used) == nil {
			event = s.withoutUnmapped(event, used, table)
		} else if event, err = table.withoutUnmappedHeaders(ctx, db, timeout, event); err != nil {
			return nil, err
		}
		redacted[i] = s.redactRow(event)
	}
	return redacted, nil
}

// redactRow takes the columns that are not mapped out of a stub's payload, which is its row as JSON.
func (m Mapping) redactRow(event *relay.Event) *relay.Event {
	var row map[string]string
	if event.Fault == nil || json.Unmarshal(event.Payload, &row) != nil {
		return event
	}
	layout, before := m.Fit("", slices.Collect(maps.Keys(row))), len(row)
	if maps.DeleteFunc(row, func(column, _ string) bool { return !layout.Sends(column) }); len(row) == before {
		return event
	}
	redacted := *event
	redacted.Payload = format.JSON(row)
	return &redacted
}

// withoutUnmappedHeaders is for an event that was parked with no Origin. A header stays if today's mapping would give
// the event's row one of that name. If the row is gone, only a header with an unmapped column's name is known to be from one.
func (t Table) withoutUnmappedHeaders(ctx context.Context, db *pgdb.DB, timeout time.Duration, event *relay.Event) (*relay.Event, error) {
	l := t.Layout
	if l == nil {
		return event, nil
	}
	var unmapped []string
	for _, column := range t.Columns {
		if !slices.Contains(l.Columns[:], column.Name) && !l.Sends(column.Name) {
			unmapped = append(unmapped, column.Name)
		}
	}
	mapped := func(header relay.Header) bool {
		return slices.ContainsFunc(l.Extra, func(extra Extra) bool { return extra.gives(header.Name) })
	}
	if len(unmapped) == 0 || !slices.ContainsFunc(event.Headers, func(header relay.Header) bool { return !mapped(header) }) {
		return event, nil
	}
	own, known, err := t.ownHeaders(ctx, db, timeout, event.ID)
	if err != nil {
		return nil, err
	}
	redacted := *event
	redacted.Headers = nil
	for _, header := range event.Headers {
		at := slices.IndexFunc(own, func(other relay.Header) bool { return other.Name == header.Name })
		switch {
		case mapped(header), !known && findColumn(unmapped, header.Name) == "":
			redacted.Headers = append(redacted.Headers, header)
		case at >= 0:
			redacted.Headers = append(redacted.Headers, own[at])
		}
	}
	if slices.Equal(redacted.Headers, event.Headers) {
		return event, nil
	}
	return &redacted, nil
}

// mostRowsScanned keeps the search for a row by an id that has no index within the timeout.
const mostRowsScanned = 100_000

// ownHeaders returns what the row with this id has in its column of headers, if that can be known.
func (t Table) ownHeaders(ctx context.Context, db *pgdb.DB, timeout time.Duration, id string) (headers []relay.Header, known bool, err error) {
	switch {
	case t.Layout.envelope == Watermill, t.Has(Headers) && !t.Has(ID):
		return nil, false, nil
	case !t.Has(Headers):
		return nil, true, nil
	}
	column, key, from := t.Column(Headers).SQL, t.Column(ID), t.Name
	if !key.Indexed {
		from = fmt.Sprintf("(SELECT %s, %s FROM %s LIMIT %d) page", key.SQL, column, t.Name, mostRowsScanned)
	}
	var texts []string
	err = db.Do(ctx, timeout, func(ctx context.Context, conn *pgx.Conn) error {
		rows, err := conn.Query(ctx, fmt.Sprintf("SELECT coalesce(%s::text, '') FROM %s WHERE %s = $1 LIMIT 2", column, from, key.SQL), id)
		if err == nil {
			texts, err = pgx.CollectRows(rows, pgx.RowTo[string])
		}
		return err
	})
	// These classes are an id that the column's type refuses, and a missing privilege. Neither may stop the route.
	if code := pgdb.Code(err); err != nil && !strings.HasPrefix(code, "22") && !strings.HasPrefix(code, "42") {
		return nil, false, err
	}
	if len(texts) != 1 {
		return nil, false, nil
	}
	headers, unreadable := ParseHeaders([]byte(texts[0]))
	return headers, unreadable == nil, nil
}
