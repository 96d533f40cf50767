package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakestreams"
	"github.com/relay/relay/integration/testbed/flights"
	"github.com/relay/relay/internal/testkit"
)

const (
	partitions, shards = 3, 4
	// Each database gets a little over a thousand events a second while it is up.
	bookingPause, largestGroup    = 150 * time.Millisecond, 400
	itemPause, itemsAtOnce, items = 50 * time.Millisecond, 60, 500
)

// world is the services, their writers and the two instances.
type world struct {
	binary, dir string
	journal     journal

	kafka    *testbed.KafkaCluster
	postgres *testbed.PostgresPair
	// moto has the state table of the routes that read stream.
	moto   *testbed.Moto
	stream *fakestreams.Stream

	survivor, victim *instance
	// sharedBroker is a port in both instances' lists of brokers, by which relay knows that they name one
	// cluster. Nothing listens on it, so each instance reaches Kafka only through its own proxies.
	sharedBroker int
	// slotChanges is held by a failover, and by whatever may create a slot, which the standby would lack.
	slotChanges sync.Mutex
	// These are set from a failover, and from a teardown, until the next switch of source.
	failedOver, triedTeardown atomic.Bool
	// unfiltered is the part of a route's fingerprint that the filter changes, as it is without one.
	unfiltered string

	app         *flights.App
	itemWrites  atomic.Int64
	stopWriting func()
}

func (w *world) start() error {
	if err := w.startServices(); err != nil {
		return err
	}
	var err error
	w.sharedBroker = testbed.FreePort()
	if w.survivor, err = w.newInstance("survivor", w.kafka.Networks[0]); err != nil {
		return err
	}
	if w.victim, err = w.newInstance("victim", w.kafka.Networks[1]); err != nil {
		return err
	}
	if err := w.survivor.do("init"); err != nil {
		return err
	}
	if err := w.prepareOperator(); err != nil {
		return err
	}
	if err := w.startWriting(); err != nil {
		return err
	}
	return w.survivor.start()
}

func (w *world) startServices() error {
	var starting errgroup.Group
	starting.Go(func() (err error) {
		if w.kafka, err = testbed.StartKafkaCluster(2); err != nil {
			return err
		}
		var topics []string
		for _, r := range routes {
			topics = append(topics, r.topic())
		}
		return w.kafka.CreateTopics(partitions, topics...)
	})
	starting.Go(func() (err error) {
		// Frequent checkpoints keep each recovery short.
		w.postgres, err = testbed.StartPostgresPair("max_wal_size=64MB", "min_wal_size=32MB", "full_page_writes=off")
		return err
	})
	starting.Go(func() (err error) {
		if w.moto, err = testbed.StartMoto(); err == nil {
			w.stream, err = fakestreams.Start(fakestreams.Options{Shards: shards, Others: w.moto.Endpoint})
		}
		return err
	})
	return starting.Wait()
}

// startWriting goes round the proxies, so that only a database's own faults stop it.
func (w *world) startWriting() (err error) {
	if w.app, err = flights.Start(postgresURL("postgres", w.postgres.Servers[0].Port, w.postgres.Servers[1].Port), bookingPause); err != nil {
		return err
	}
	w.app.LargestGroup.Store(largestGroup)
	ctx, stop := context.WithCancel(context.Background())
	var writing sync.WaitGroup
	writing.Go(func() {
		for random := rand.New(rand.NewPCG(1, 1)); sleep(ctx, itemPause) == nil; w.itemWrites.Add(itemsAtOnce) {
			for range itemsAtOnce {
				w.stream.Book("k" + strconv.Itoa(random.IntN(items)))
			}
		}
	})
	w.stopWriting = func() {
		stop()
		writing.Wait()
		w.app.Close()
	}
	return nil
}

func postgresURL(user string, first, second int) string {
	return fmt.Sprintf("postgres://%s@%s,%s/postgres?sslmode=disable&connect_timeout=2&target_session_attrs=read-write", user, testbed.Loopback(first), testbed.Loopback(second))
}

// ask scans the one row of a query on the primary.
func ask[Value any](ctx context.Context, w *world, sql string) (value Value, err error) {
	ctx, cancel := context.WithTimeout(ctx, testkit.Patience)
	defer cancel()
	conn, err := pgx.Connect(ctx, w.postgres.Primary().URL("postgres"))
	if err != nil {
		return value, err
	}
	defer conn.Close(ctx)
	err = conn.QueryRow(ctx, sql).Scan(&value)
	return value, err
}

// fewestEvents counts those of the source that has had the fewest.
func (w *world) fewestEvents(ctx context.Context) (int64, error) {
	bookings, err := ask[int64](ctx, w, "SELECT sum(seats_sold)::bigint FROM flights")
	return min(bookings, w.itemWrites.Load()), err
}

func (w *world) misconduct() error {
	return errors.Join(w.survivor.misconduct(), w.victim.misconduct())
}

func (w *world) path(name string) string { return filepath.Join(w.dir, name) }

// close ends whatever start got to.
func (w *world) close() {
	for _, i := range []*instance{w.survivor, w.victim} {
		if i != nil {
			i.close()
		}
	}
	// A commit may be waiting for a standby, so the writers stop only once their database has.
	if w.postgres != nil {
		w.postgres.Close()
	}
	if w.stopWriting != nil {
		w.stopWriting()
	}
	if w.stream != nil {
		w.stream.Close()
	}
	if w.moto != nil {
		w.moto.Close()
	}
	if w.kafka != nil {
		w.kafka.Close()
	}
}
