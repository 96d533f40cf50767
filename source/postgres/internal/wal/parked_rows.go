package wal

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/changes"
)

// unsentRows are the rows that a snapshot could not load, so that consumers may lack their large values.
//
// When such a row changes its key, Postgres leaves those values out of the change, and the reference to the
// old key no longer finds the row. So the insert under the new key becomes a reference to the row as well.
type unsentRows map[string]bool

var errMovedUnsent = errors.New("the row got this key while it was too large for the snapshot, so its large values have not been sent; it is read again at the next retry")

func rowName(table uint32, key []string) string { return fmt.Sprintf("%d %q", table, key) }

// note takes any event's Ref.
func (u unsentRows) note(ref string) {
	if ref == "" {
		return
	}
	if row, isRow := parseRef[rowRef](ref, rowPrefix); isRow {
		u[rowName(row.Table, row.Key)] = true
	}
}

// loadUnsentRows must run before the route retries its parked events, since a retry may find another row under an old key.
func (r *reader) loadUnsentRows(ctx context.Context) (unsentRows, error) {
	unsent := unsentRows{}
	if r.at.Stretch != nil {
		return unsent, nil
	}
	return unsent, r.db.Read(ctx, r.source.Timeout, pgdb.Read{
		Query: "SELECT ref FROM relay.parked WHERE route = $1 AND starts_with(ref, $2)", Arguments: []any{r.options.Route, rowPrefix},
		Visit: func(row pgx.Rows) error {
			unsent.note(string(row.RawValues()[0]))
			return nil
		},
	})
}

// followUnsentRow makes a stub of the insert that a change of key gives, if the row's large values were never sent.
func (s *snapshotter) followUnsentRow(event *relay.Event, table uint32, layout *rowchange.Layout, change rowchange.Change) {
	if len(s.unsent) == 0 || change.Type != relay.ChangeInsert || len(change.Moved) == 0 || layout.Whole(change.After) ||
		!s.unsent[rowName(table, layout.Values(change.Moved, layout.KeyOrder))] {
		return
	}
	event.Payload = nil
	event.SetFault(errMovedUnsent)
	s.referToRow(event, changes.Table{OID: table, Key: layout.KeyOrder}, layout, change.After)
	s.unsent.note(event.Ref())
}
