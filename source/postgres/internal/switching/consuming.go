package switching

import (
	"context"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/poll"
	"github.com/relay/relay/source/postgres/internal/slot"
	"github.com/relay/relay/source/postgres/internal/tablequeue"
	"github.com/relay/relay/source/postgres/internal/wal"
)

// Consuming is the source "postgres-poll" with progress delete or mark. It cannot carry on
// from a cursor or the WAL, because those leave the rows that they have sent in the table.
type Consuming struct {
	*tablequeue.Source
	// WAL finds and drops the slots that the route had on the WAL.
	WAL *wal.Source
}

// Open implements relay.Source.
func (c *Consuming) Open(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	switch kindOf(options.From) {
	case poll.Kind:
		return nil, c.refuse("`progress: cursor`")
	case wal.Kind:
		// The slot is to be dropped after the reset.
		if options.Route != "" {
			if err := c.WAL.Retire(ctx, options.Route); err != nil {
				return nil, err
			}
		}
		return nil, c.refuse("postgres-wal")
	}
	options.From = c.WithSettings(options.From)
	reader, err := c.Source.Open(ctx, options)
	if err != nil {
		return nil, err
	}
	return dropRetiredSlot(ctx, c.WAL, reader, options), nil
}

// Leftovers describes the slots that polling routes do not read.
func (c *Consuming) Leftovers(ctx context.Context, polling []string) ([]string, error) {
	return slot.Leftovers(ctx, c.Registry, polling)
}

func (c *Consuming) refuse(oldType string) error {
	return relay.Gapf("the checkpoint was made with %s, which leaves sent rows in the table, and `%s` would send them again; "+
		"nothing is lost, and the old config still carries on; to change with no repeats, stop the writers, run `relay run --drain` with the old config, "+
		"%s every row, and then reset with this config", oldType, c.ConsumedBy(), c.Progress)
}
