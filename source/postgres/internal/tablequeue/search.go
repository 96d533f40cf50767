package tablequeue

import (
	"cmp"
	"context"
	"strconv"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// search implements relay.SourceFeatures.Search. A row that is neither pending nor marked as sent lies on no known side.
func (s *Source) search(ctx context.Context, request relay.SearchRequest, visit func(relay.Found)) error {
	return s.withQueue(ctx, func(q *queue) error {
		markedAt := "NULL::text"
		if column := q.table.Column(outboxrow.ProcessedAt); q.marked != "" && column.IsTimestamp() {
			markedAt = "trunc(extract(epoch FROM " + column.AsUTCSQL() + ") * 1000000)::text"
		}
		return s.Outbox.Search(ctx, outbox.Search{
			Table: q.table, Key: q.key, Order: q.order, Identity: q.key.SQL + "::text",
			Facts: []string{"xmin::text", "(" + q.pending + ")::text", "(" + cmp.Or(q.marked, "false") + ")::text", markedAt},
			Visit: func(found relay.Found, key string, facts []string) {
				xmin, _ := strconv.ParseUint(facts[0], 10, 32) // Postgres wrote it.
				mark := relay.Mark{Major: xmin, Minor: q.number([]byte(key))}
				found.SideOf = q.sideOf(mark, facts[1] == "true", facts[2] == "true")
				if micros, err := strconv.ParseInt(facts[3], 10, 64); err == nil {
					found.Consumed = time.UnixMicro(micros)
				}
				visit(found)
			},
		}, request)
	})
}

// sideOf answers as of now, since a position does not say which rows were left when it was made.
func (q *queue) sideOf(mark relay.Mark, pending, marked bool) func(relay.Position, []relay.Mark) relay.Side {
	return func(_ relay.Position, settled []relay.Mark) relay.Side {
		switch {
		case marked, contains(settled, mark), contains(settled, relay.Mark{Major: anyVersion, Minor: mark.Minor}):
			return relay.Before
		case pending:
			return relay.After
		}
		return relay.SideUnknown
	}
}
