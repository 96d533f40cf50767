package switching

import (
	"context"
	"errors"
	"slices"
	"strconv"

	"github.com/relay/relay"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/mvcc"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/poll"
	"github.com/relay/relay/source/postgres/internal/rowset"
	"github.com/relay/relay/source/postgres/internal/wal/position"
)

// search implements relay.SourceFeatures.Search.
func (s *Source) search(ctx context.Context, request relay.SearchRequest, visit func(relay.Found)) error {
	rows := s.types.Poll.Outbox
	return rows.WithTable(ctx, func(table catalog.Table) error {
		search := outbox.Search{Table: table, Key: table.Seq(), Order: table.Seq()}
		id := table.Column(outboxrow.ID)
		switch {
		case table.Pageable:
			search.Identity = table.TxID().SQL + " || '/' || " + table.Seq().SQL
			search.Facts = []string{table.TxID().SQL + "::text"}
			search.Visit = func(found relay.Found, key string, facts []string) {
				row := rowPlace{origin: table.Origin}
				row.seq, _ = strconv.ParseInt(key, 10, 64) // Postgres wrote both.
				row.txid, _ = strconv.ParseUint(facts[0], 10, 64)
				found.SideOf = row.sideOf
				visit(found)
			}
		case s.kind == position.Kind && id.NotNull && id.Unique:
			// Only the WAL can say where such a row lies.
			search.Key, search.Order, search.Identity = id, id, id.SQL+"::text"
			if written := table.Column(outboxrow.CreatedAt); written.IsTimestamp() {
				search.Order = written
			}
			search.Visit = func(found relay.Found, _ string, _ []string) {
				found.SideOf = func(relay.Position, []relay.Mark) relay.Side { return relay.SideUnknown }
				visit(found)
			}
		default:
			return errors.ErrUnsupported
		}
		return rows.Search(ctx, search, request)
	})
}

// rowPlace is where a row lies in its table.
type rowPlace struct {
	origin string
	seq    int64
	txid   uint64
}

func (r rowPlace) sideOf(at relay.Position, settled []relay.Mark) relay.Side {
	if kindOf(at) == position.Kind {
		return r.sideInWAL(at, settled)
	}
	boundary, err := poll.BoundaryOf(at)
	switch {
	case err != nil || boundary.Origin != r.origin:
		return relay.SideUnknown
	case r.seenBy(boundary.SnapshotAt(r.seq), boundary.Floor), r.isAmong(settled):
		return relay.Before
	}
	return relay.After
}

// sideInWAL cannot tell the side of a row whose transaction is newer than the position's snapshots.
func (r rowPlace) sideInWAL(stored relay.Position, settled []relay.Mark) relay.Side {
	at, err := position.Parse(stored)
	backfill := at.Backfill
	switch {
	case err != nil || at.Origin != r.origin || at.Merging():
	case backfill == nil && r.seenBy(at.Old, at.Floor):
		return relay.Before
	case backfill == nil || backfill.Snapshot == "":
	case r.seenBy(backfill.Snapshot, at.Floor) && (r.seq <= rowset.OrNoSeq(backfill.After) || r.isAmong(settled)):
		return relay.Before
	default:
		return relay.After
	}
	return relay.SideUnknown
}

// seenBy is false for the empty snapshot. A row up to the floor is older than every other.
func (r rowPlace) seenBy(snapshot string, floor *int64) bool {
	parsed, err := mvcc.ParseSnapshot(snapshot)
	return err == nil && (r.seq <= rowset.OrNoSeq(floor) || parsed.Sees(r.txid))
}

func (r rowPlace) isAmong(settled []relay.Mark) bool {
	_, found := slices.BinarySearchFunc(settled, relay.Mark{Minor: uint64(r.seq)}, relay.Mark.Compare)
	return found
}
