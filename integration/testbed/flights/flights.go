// Package flights is an application that books flights and writes an event for
// each booking, in all the ways that trip up a naive relay.
package flights

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/internal/testkit/history"
)

const (
	writers = 12
	flights = 40
)

// App is twelve concurrent writers. They ride out a crash of the database.
type App struct {
	// Commits and Rollbacks count transactions, and Undone counts savepoints rolled back.
	Commits, Rollbacks, Undone atomic.Int64
	// Skewed makes some flights far more popular than others.
	Skewed atomic.Bool
	// LargestGroup, unless it is 0, makes some transactions also book up to so many seats at once.
	LargestGroup atomic.Int64

	url     string
	stop    context.CancelFunc
	writing sync.WaitGroup
}

// CreateTables makes the application's tables, unless they are there.
func CreateTables(url string) error {
	return testbed.Exec(url, fmt.Sprintf(`
		CREATE TABLE IF NOT EXISTS flights (number text PRIMARY KEY, seats_sold bigint NOT NULL DEFAULT 0);
		CREATE TABLE IF NOT EXISTS bookings (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), flight text NOT NULL, seat bigint NOT NULL);
		INSERT INTO flights SELECT 'RL' || 100 + n FROM generate_series(0, %d) n ON CONFLICT DO NOTHING`, flights-1))
}

// Start makes the application's tables beside an existing outbox, and starts
// booking. Each writer rests for pause between transactions.
func Start(url string, pause time.Duration) (*App, error) {
	if err := CreateTables(url); err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	app := &App{url: url, stop: stop}
	for writer := range uint64(writers) {
		random := rand.New(rand.NewPCG(1, writer))
		app.writing.Go(func() {
			for ctx.Err() == nil {
				if app.write(ctx, random, pause) != nil {
					backoff.Sleep(ctx, 50*time.Millisecond)
				}
			}
		})
	}
	return app, nil
}

// Close returns once no transaction is open.
func (a *App) Close() {
	a.stop()
	a.writing.Wait()
}

func (a *App) write(running context.Context, random *rand.Rand, pause time.Duration) error {
	// A transaction is not cut short, so that its fate is settled when Close returns.
	ctx := context.WithoutCancel(running)
	conn, err := pgx.Connect(running, a.url)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	for backoff.Sleep(running, pause) {
		switch err := pgx.BeginFunc(ctx, conn, func(tx pgx.Tx) error { return a.transact(ctx, tx, random) }); {
		case err == nil:
			a.Commits.Add(1)
		case errors.Is(err, errChangedMind):
			a.Rollbacks.Add(1)
		default:
			return err
		}
	}
	return nil
}

var errChangedMind = errors.New("the customer changed their mind")

// bookSQL locks the flight, which is the writer's one duty, before it inserts the event.
const bookSQL = `
	WITH flight AS (UPDATE flights SET seats_sold = seats_sold + 1 WHERE number = $1 RETURNING number, seats_sold),
	booking AS (INSERT INTO bookings (flight, seat) SELECT number, seats_sold FROM flight RETURNING *)
	INSERT INTO outbox (id, aggregate_type, aggregate_id, event_type, payload)
	SELECT id, 'flight', flight, 'FlightBooked', jsonb_build_object('flight', flight, 'seat', seat) FROM booking`

// groupSQL is bookSQL for $2 seats.
const groupSQL = `
	WITH flight AS (UPDATE flights SET seats_sold = seats_sold + $2 WHERE number = $1 RETURNING number, seats_sold),
	booking AS (INSERT INTO bookings (flight, seat) SELECT number, generate_series(seats_sold - $2 + 1, seats_sold) FROM flight RETURNING *)
	INSERT INTO outbox (id, aggregate_type, aggregate_id, event_type, payload)
	SELECT id, 'flight', flight, 'FlightBooked', jsonb_build_object('flight', flight, 'seat', seat) FROM booking ORDER BY seat`

func (a *App) transact(ctx context.Context, tx pgx.Tx, random *rand.Rand) error {
	oneIn := func(n int) bool { return random.IntN(n) == 0 }
	number := random.IntN(flights)
	if a.Skewed.Load() {
		number = random.IntN(number + 1)
	}
	flight := fmt.Sprintf("RL%d", 100+number)
	batch := &pgx.Batch{}
	if oneIn(4) {
		// A transaction id drawn long before the lock puts ids out of the flight's order.
		batch.Queue("SELECT pg_current_xact_id(), pg_sleep(0.005)")
	}
	batch.Queue(bookSQL, flight)
	if oneIn(4) {
		batch.Queue("SAVEPOINT companion")
		batch.Queue(bookSQL, flight)
		if oneIn(2) {
			a.Undone.Add(1)
			batch.Queue("ROLLBACK TO companion")
			batch.Queue(bookSQL, flight)
		}
	}
	if largest := a.LargestGroup.Load(); largest > 0 && oneIn(10) {
		batch.Queue(groupSQL, flight, 1+random.Int64N(largest))
	}
	if oneIn(10) {
		// A late commit lands behind rows that have already been read.
		batch.Queue("SELECT pg_sleep($1)", random.Float64()*0.1)
	}
	if err := tx.SendBatch(ctx, batch).Close(); err != nil {
		return err
	}
	if oneIn(10) {
		return errChangedMind
	}
	return nil
}

// Bookings lists the events that ought to arrive. It does not look at the outbox.
func (a *App) Bookings() ([]history.Event, error) {
	ctx, cancel := context.WithTimeout(context.Background(), testkit.Patience)
	defer cancel()
	conn, err := pgx.Connect(ctx, a.url)
	if err != nil {
		return nil, err
	}
	defer conn.Close(ctx)
	rows, _ := conn.Query(ctx, "SELECT id::text, flight, seat FROM bookings") // CollectRows returns the error.
	return pgx.CollectRows(rows, pgx.RowToStructByPos[history.Event])
}
