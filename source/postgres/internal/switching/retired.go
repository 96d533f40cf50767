package switching

import (
	"context"
	"sync"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/source/postgres/internal/wal"
)

// slotDropper is a polling reader whose route still has a slot or a publication from the WAL. It drops them once they are not needed.
type slotDropper struct {
	relay.Reader
	wal     *wal.Source
	options relay.ReadOptions

	stop    context.CancelFunc
	running sync.WaitGroup
	done    bool
	warned  time.Time
}

// dropRetiredSlot returns the reader itself if nothing is left to drop. A failure never stops the route.
func dropRetiredSlot(ctx context.Context, source *wal.Source, reader relay.Reader, options relay.ReadOptions) relay.Reader {
	if options.Route == "" {
		return reader
	}
	d := &slotDropper{Reader: reader, wal: source, options: options}
	if d.try(ctx); d.done {
		return reader
	}
	ctx, d.stop = context.WithCancel(context.WithoutCancel(ctx))
	d.running.Go(func() {
		for pause := time.Second; !d.done && backoff.Sleep(ctx, pause); pause = min(2*pause, 10*time.Second) {
			panics.Log(options.Log, "dropping a replication slot", func() { d.try(ctx) })
		}
	})
	return d
}

func (d *slotDropper) try(ctx context.Context) {
	var err error
	if d.done, err = d.wal.DropRetired(ctx, d.options.Route, d.options.Log); err != nil && ctx.Err() == nil && time.Since(d.warned) > 10*time.Minute {
		d.warned = time.Now()
		d.options.Log.Warn("cannot drop what the route used on the WAL; relay will try again", "reason", err)
	}
}

// Close tries once more, because a drain may just have sent the parked event that needed the slot.
func (d *slotDropper) Close() {
	d.stop()
	d.running.Wait()
	if d.Reader.Close(); !d.done {
		ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
		defer cancel()
		d.try(ctx)
	}
}
