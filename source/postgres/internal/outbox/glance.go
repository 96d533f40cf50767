package outbox

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
)

// glanceRows bounds what a glance reads, all of which is wasted if there is that much.
func (p *Pager) glanceRows() int { return min(64, p.length.Rows) }

// SuitsGlance reports whether a glance could read twice as much as these events.
func (p *Pager) SuitsGlance(events []*relay.Event) bool {
	if len(events) >= p.glanceRows()/2 {
		return false
	}
	bytes := 0
	for _, event := range events {
		bytes += event.Footprint()
	}
	return bytes <= p.length.Bytes/2
}

// NewRowsSQL finds, through the txid index, the seq of each row that is visible in one
// snapshot and not in an older one. Both branches are bounded by the newer, or each
// poll would rescan the rows of transactions that are still open.
func (t Table) NewRowsSQL(older, newer string) string {
	return fmt.Sprintf(`
		SELECT seq FROM %[1]s
		WHERE txid >= pg_snapshot_xmax(%[2]s) AND txid < pg_snapshot_xmax(%[3]s) AND pg_visible_in_snapshot(txid, %[3]s)
		UNION ALL
		SELECT seq FROM %[1]s
		WHERE txid = ANY (ARRAY(SELECT x FROM pg_snapshot_xip(%[2]s) x WHERE pg_visible_in_snapshot(x, %[3]s)))`, t.Log(), older, newer)
}

// glanceStatement has at least one row, and each begins with the snapshot.
func (p *Pager) glanceStatement() Statement {
	// As a subquery it is taken once. A bare call would copy and sort it for each row and open transaction.
	const now = "(SELECT pg_current_snapshot())"
	query := p.query
	// OFFSET 0 keeps the planner from walking the index on seq.
	query.Rest = fmt.Sprintf(`
		WHERE %[1]s = ANY (ARRAY(SELECT seq FROM (%[3]s OFFSET 0) selected WHERE seq > $2::bigint LIMIT $3::bigint))
			AND NOT pg_visible_in_snapshot(%[2]s, $1::pg_snapshot) AND pg_visible_in_snapshot(%[2]s, %[4]s)
		LIMIT $3::bigint`, p.table.Column(Seq).SQL, p.table.Column(TxID).SQL, p.table.NewRowsSQL("$1::pg_snapshot", now), now)
	statement := p.table.Statement(query, p.limits.EventSize)
	statement.sql = fmt.Sprintf("SELECT (SELECT pg_current_snapshot()::text), found.* FROM (SELECT) one LEFT JOIN (%s) found ON true", statement.sql)
	// For a few rows, a kept plan saves more than the binary form does. But Postgres cannot print a bytea of 512 MiB.
	statement.binary = statement.binary && p.limits.EventSize > 256<<20
	return statement
}

// Glance takes a snapshot and reads all that is new in it since selection.Old, in seq order and in one query.
// The snapshot is empty if the rows take more than that, and the caller must then list them and use Page.
func (p *Pager) Glance(ctx context.Context, selection Selection) (events []*relay.Event, snapshot string, err error) {
	most, bytes := p.glanceRows(), 0
	arguments := []string{selection.Old, strconv.FormatInt(selection.Floor, 10), strconv.Itoa(most)}
	err = p.Select(ctx, p.limits.Timeout, p.glance, arguments, func(values [][]byte) {
		if snapshot == "" {
			snapshot = string(values[0])
		}
		if values[1] != nil && bytes <= p.length.Bytes {
			event := p.decode(&p.glance, values[1:])
			events, bytes = append(events, event), bytes+event.Footprint()
		}
	})
	switch {
	case pgdb.IsSlow(err) || pgdb.IsBadEncoding(err):
		return nil, "", nil
	case err != nil || len(events) == most || bytes > p.length.Bytes:
		return nil, "", err
	}
	slices.SortFunc(events, func(a, b *relay.Event) int { return cmp.Compare(int64(a.Mark.Minor), int64(b.Mark.Minor)) })
	return events, snapshot, p.table.Refer(ctx, p.DB, p.limits.Timeout, p.table.Column(Seq), events)
}
