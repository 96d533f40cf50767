package switching

import (
	"context"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/poll"
	"github.com/relay/relay/source/postgres/internal/tablequeue"
	"github.com/relay/relay/source/postgres/internal/wal"
	"github.com/relay/relay/source/postgres/internal/wal/position"
)

// Queue is "postgres-poll" with progress delete or mark. It cannot carry on from
// a cursor or the WAL, because those leave the rows that they have sent in the table.
type Queue struct {
	Table *tablequeue.Source
	// WAL drops the slots that routes had on the WAL.
	WAL *wal.Source
}

var _ relay.Source = Queue{}

// Start implements relay.Source.
func (q Queue) Start(ctx context.Context, route string, at relay.Point) (relay.Position, error) {
	return q.Table.Start(ctx, route, at)
}

// End implements relay.Source.
func (q Queue) End(ctx context.Context) (relay.Position, error) { return q.Table.End(ctx) }

// Reached implements relay.Source.
func (q Queue) Reached(at, end relay.Position) bool { return q.Table.Reached(at, end) }

// Store implements relay.Source.
func (q Queue) Store(route string) relay.Store { return q.Table.Store(route) }

// Features implements relay.Source.
func (q Queue) Features() relay.SourceFeatures { return q.Table.Features() }

// Open implements relay.Source.
func (q Queue) Open(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	switch kindOf(options.From) {
	case poll.Kind:
		return nil, q.refuse("`progress: cursor`")
	case position.Kind:
		// The slot is to be dropped after the reset.
		if options.Route != "" {
			if err := retireSlot(ctx, q.WAL.Config, options.Route); err != nil {
				return nil, err
			}
		}
		return nil, q.refuse("postgres-wal")
	}
	options.From = q.Table.WithSettings(options.From)
	return openDroppingSlot(ctx, q.Table, q.WAL, options)
}

func (q Queue) refuse(oldType string) error {
	return relay.Gapf("the checkpoint was made with %s, which leaves sent rows in the table, and `%s` would send them again; "+
		"nothing is lost, and the old config still carries on; to change with no repeats, stop the writers, "+
		"run `relay run --drain` with the old config, %s every row, and then reset with this config",
		oldType, q.Features().ConsumedBy, q.Table.Progress)
}

// queueToCursor reads with progress delete or mark for a route that is about to use a cursor.
type queueToCursor struct {
	*tableReader
	poll *poll.Source
}

// CanSwitch implements relay.Switcher.
func (r *queueToCursor) CanSwitch() bool { return r.sent.Old != "" }

// Switch implements relay.Switcher.
func (r *queueToCursor) Switch(ctx context.Context) (relay.Position, error) {
	return r.poll.PositionAt(ctx, r.sent)
}

// Features implements relay.Reader.
func (r *queueToCursor) Features() relay.ReaderFeatures { return r.featuresWith(r) }
