package tablequeue

import (
	"context"
	"sync"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

const (
	// sweepEvery is for what no checkpoint announces: a lock that was released, or a stub that was skipped.
	sweepEvery = time.Second
	// closeTimeout bounds the last sweep. The next reader removes whatever that leaves.
	closeTimeout = 5 * time.Second
)

var removedMetric = relay.Metric{Name: "relay_rows_removed_total", Help: "Settled rows that the route has deleted or marked, with progress delete or mark."}

// remover is a route's reader. It removes settled rows on a connection of its own.
type remover struct {
	*reader
	source *Source
	db     *pgdb.DB
	// boot is the run of the database in which the rows were read.
	boot string

	wake, stop, stopped chan struct{}
	abandon             context.CancelFunc
	closing             sync.Once
	// begun is set once Next has returned events.
	begun   bool
	flusher outbox.Flusher

	sweeping       sync.Mutex
	lockedWarnedAt time.Time
}

func startRemover(source *Source, reader *reader, boot string) *remover {
	ctx, abandon := context.WithCancel(context.Background())
	r := &remover{
		reader: reader, source: source, db: pgdb.New(source.Connection), boot: boot,
		wake: make(chan struct{}, 1), stop: make(chan struct{}), stopped: make(chan struct{}), abandon: abandon,
	}
	r.options.Report(removedMetric, 0)
	go r.run(ctx)
	return r
}

// Next first removes what an earlier run could not, so that a route that halted for that sends no more until it is cured.
func (r *remover) Next(ctx context.Context) (relay.Batch, error) {
	batch, err := r.reader.Next(ctx)
	if len(batch.Events) > 0 {
		if err := r.flusher.Flush(ctx, &r.Querier, r.limits.Timeout); err != nil {
			return relay.Batch{}, err
		}
	}
	if !r.begun && len(batch.Events) > 0 {
		r.begun, err = true, r.sweep(ctx)
	}
	return batch, err
}

// Features implements relay.Reader.
func (r *remover) Features() relay.ReaderFeatures {
	return relay.ReaderFeatures{AwaitingRemoval: r.awaitingRemoval}
}

func (r *remover) awaitingRemoval(before relay.Position) []relay.Mark {
	at, _ := parsePosition(before) // It is the one that the reader was opened at, or one of its own.
	return r.ledger.pass(at.Page)
}

// Commit implements relay.Reader. It starts the removal of the settled rows.
func (r *remover) Commit(committed relay.Committed) {
	r.ledger.store(committed.Settled)
	select {
	case r.wake <- struct{}{}:
	default:
	}
}

// Close first removes what is due, so that a clean stop leaves only unsettled rows.
func (r *remover) Close() {
	r.closing.Do(func() {
		close(r.stop)
		defer time.AfterFunc(closeTimeout, r.abandon).Stop()
		<-r.stopped
		r.abandon()
		r.db.Close()
		r.reader.Close()
	})
}

func (r *remover) run(ctx context.Context) {
	defer close(r.stopped)
	ticker := time.NewTicker(sweepEvery)
	defer ticker.Stop()
	for last := false; !last; {
		select {
		case <-r.wake:
		case <-ticker.C:
		case <-r.stop:
			last = true
		}
		switch err := panics.Catch(func() error { return r.sweep(ctx) }); {
		case err == nil:
		case last || ctx.Err() != nil:
			r.options.Log.Warn("some settled rows are still pending in the table; the next run removes them without sending them", "reason", err)
			return
		default:
			r.options.Fail(err)
			return
		}
	}
}
