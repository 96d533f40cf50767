package poll

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// CheckReset is part of the adapter's features.
func (s *Source) CheckReset(ctx context.Context, reset relay.Reset) error {
	return s.withTable(ctx, func(db *pgdb.DB, table outbox.Table) (err error) {
		rows := outbox.ResetRows{Table: table, Order: table.Column(outbox.Seq), Where: "true"}
		if rows.Order.Sequence == nil {
			return nil
		}
		if at, damaged := parseCursor(reset.From); damaged == nil && at.Origin == table.Origin {
			if rows.High = at.High; reset.Gap != nil && reset.To != relay.Latest {
				c := checker{db: db, timeout: s.Limits.Timeout, table: table}
				if rows.Newer, err = c.rowsSinceRestart(ctx, at); err != nil {
					return err
				}
			}
		}
		return rows.Check(ctx, db, s.Limits.Timeout)
	})
}

// rowsSinceRestart returns a condition on the table's rows, or "" if no unread row reuses a number.
// The first transaction that reused one marks the restart.
func (c checker) rowsSinceRestart(ctx context.Context, at cursor) (string, error) {
	// The transaction ids of another history say nothing about the order of the rows.
	if err := c.checkHistory(ctx, at); errors.Is(err, relay.ErrGap) || at.Numbers == nil {
		return "", nil
	} else if err != nil {
		return "", err
	}
	seq, txid := c.seq().SQL, c.table.Column(outbox.TxID).SQL
	var first *string
	err := c.search(ctx, fmt.Sprintf(`
		SELECT min(%[2]s::text::numeric)::text FROM %[3]s
		WHERE %[4]s AND %[1]s > $1::bigint AND NOT pg_visible_in_snapshot(%[2]s, CASE WHEN %[1]s <= $2::bigint THEN $3::pg_snapshot ELSE $4::pg_snapshot END)`,
		seq, txid, c.table.Name, at.Numbers.ReusedSQL(c.seq())), []any{seqOrNone(at.Floor), seqOrNone(at.After), cmp.Or(at.New, at.Old), at.since()}, &first)
	if err != nil || first == nil {
		return "", err
	}
	condition := txid + " >= " + outbox.Literal(*first)
	if at.Floor != nil {
		condition += fmt.Sprintf(" AND %s > %d", seq, *at.Floor)
	}
	return condition, nil
}
