package tablequeue

import (
	"context"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/pgquery"
)

const (
	// sweepEvery is for what no checkpoint announces: a lock that was released, or a stub's row that was changed.
	sweepEvery = time.Second
	// closeTimeout bounds the last sweep. The next reader removes whatever that leaves.
	closeTimeout = 5 * time.Second
)

var removedMetric = relay.Metric{Name: "relay_rows_removed_total",
	Help: "Rows that the route has deleted or marked, with progress delete or mark."}

// remover is a route's reader. It removes settled rows, on a goroutine and a connection of its own.
type remover struct {
	reader *reader
	// queue is the reader's, on the remover's connection.
	queue *queue
	// boot is the run of the database in which the rows were read.
	boot string
	// begun is set once Next has returned events.
	begun bool

	wake, stop, stopped chan struct{}
	abandon             context.CancelFunc
	closing             sync.Once
	// sweeping keeps Next and the goroutine from sweeping at the same time.
	sweeping    sync.Mutex
	lockWarning rate.Sometimes
}

// startRemover claims the table for the reader's route.
func startRemover(ctx context.Context, reader *reader) (*remover, error) {
	q := *reader.queue
	advice, err := q.explain(ctx)
	if err != nil {
		return nil, err
	}
	if err := q.claim(ctx, []string{reader.options.Route}, false); err != nil {
		return nil, err
	}
	if err := q.table.RecordHistory(ctx); err != nil {
		return nil, err
	}
	r := &remover{
		reader: reader, queue: &q, lockWarning: rate.Sometimes{Interval: time.Minute},
		wake: make(chan struct{}, 1), stop: make(chan struct{}), stopped: make(chan struct{}),
	}
	// The first query fixes the database that all later ones must find.
	err = reader.querier.Run(ctx, pgquery.Query{SQL: "SELECT " + pgdb.Boot}, func(values [][]byte) { r.boot = string(values[0]) })
	if err != nil {
		return nil, err
	}
	for _, line := range advice {
		reader.options.Log.Warn(line)
	}
	reader.options.Report(removedMetric, 0)
	q.table.Session = q.source.Outbox.NewSession()
	running, abandon := context.WithCancel(context.Background())
	r.abandon = abandon
	go r.run(running)
	return r, nil
}

// Next returns events only once they are on disk. Before the first events it removes what an
// earlier run could not, so that a route that halted for that reason sends no more until it is fixed.
func (r *remover) Next(ctx context.Context) (relay.Batch, error) {
	batch, err := r.reader.Next(ctx)
	if len(batch.Events) == 0 {
		return batch, err
	}
	if err := r.reader.querier.Flush(ctx); err != nil {
		return relay.Batch{}, err
	}
	if r.begun {
		return batch, nil
	}
	r.begun = true
	return batch, r.sweep(ctx)
}

// Features implements relay.Reader.
func (r *remover) Features() relay.ReaderFeatures {
	return relay.ReaderFeatures{AwaitingRemoval: r.awaitingRemoval}
}

func (r *remover) awaitingRemoval(before relay.Position) []relay.Mark {
	at, _ := parsePosition(before) // It is the one that the reader was opened at, or one of its own.
	return r.reader.ledger.pass(at.Page)
}

// Commit implements relay.Reader. It starts the removal of the settled rows.
func (r *remover) Commit(committed relay.Committed) {
	r.reader.ledger.commit(committed)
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
		r.queue.table.Session.DB.Close()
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
			r.reader.options.Log.Warn("some settled rows are still pending in the table; the next run removes them without sending them",
				"reason", err)
			return
		default:
			r.reader.options.Fail(err)
			return
		}
	}
}
