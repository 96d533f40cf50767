package tablequeue

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// CheckReset is part of the adapter's features.
func (s *Source) CheckReset(ctx context.Context, reset relay.Reset) error {
	return s.withShape(ctx, func(db *pgdb.DB, table *shape) (err error) {
		if table.order.Sequence == nil || !table.order.IsInteger() {
			return nil
		}
		rows := outbox.ResetRows{Table: table.Table, Order: table.order, Where: table.pending}
		if at, damaged := parsePosition(reset.From); damaged == nil && at.Origin == table.Origin && at.Order == table.order.Name {
			// Without that gap, a row with a number that was read is only pending again.
			if rows.High = at.High; at.Drawn != nil && outbox.IsSequenceFell(reset.Gap) {
				if rows.Newer, err = s.rowsSinceRestart(ctx, db, table, &at.Drawn.Numbers, reset.Settled); err != nil {
					return err
				}
			}
		}
		return rows.Check(ctx, db, s.Timeout)
	})
}

// rowsSinceRestart returns a condition on the table's rows, or "" if no pending row reuses a number.
// The first transaction that reused one marks the restart. In a table without txid, xmin stands in for it.
func (s *Source) rowsSinceRestart(ctx context.Context, db *pgdb.DB, table *shape, numbers *outbox.Numbers, settled []relay.Mark) (condition string, err error) {
	writer, oldestFirst := "xmin", "age(xmin) DESC"
	since := func(first string) string { return "age(xmin) <= age(" + first + "::xid)" }
	if txid := table.Column(outbox.TxID); txid.Type == "xid8" && txid.NotNull {
		writer, oldestFirst = txid.SQL, txid.InOrder()
		since = func(first string) string { return txid.SQL + " >= " + first }
	}
	err = db.Read(ctx, s.Timeout, pgdb.Read{
		Query: fmt.Sprintf("SELECT %s::text, xmin::text::bigint, %s::text FROM %s AS source WHERE %s AND %s ORDER BY %s LIMIT %d",
			table.key.SQL, writer, table.Name, table.pending, numbers.ReusedSQL(table.order), oldestFirst, len(settled)+1),
		Visit: func(row pgx.Rows) error {
			var key, first string
			var xmin uint64
			if err := row.Scan(&key, &xmin, &first); err != nil || condition != "" {
				return err
			}
			// A settled row that is still in the table has a number that was read, and is not new.
			mark := relay.Mark{Major: xmin, Minor: table.number([]byte(key))}
			if !contains(settled, mark) && !contains(settled, relay.Mark{Major: anyVersion, Minor: mark.Minor}) {
				condition = since(outbox.Literal(first))
			}
			return nil
		},
	})
	return condition, err
}
