// Package wal follows a database through logical replication, with one slot and
// one publication for each route.
//
// The slot only keeps WAL from being dropped. The route's checkpoint says what
// has been delivered, and is stored before the slot is confirmed, so a slot that
// is ahead of its checkpoint has been tampered with.
package wal

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/slot"
)

// Capture is what counts as an event.
type Capture string

// The values of the key "capture".
const (
	Outbox   Capture = "outbox"
	Messages Capture = "messages"
	Changes  Capture = "changes"
)

// Table is a table to publish: the outbox, or one whose changes are captured.
type Table struct {
	Name outbox.Name
	// Include, unless it is empty, lists the only columns to send beside the key.
	Include, Exclude []string
}

// Source reads a database through logical replication.
type Source struct {
	slot.Registry
	Capture Capture
	Tables  []Table
	// Mapping is the outbox's.
	Mapping outbox.Mapping
	// Prefix marks the logical messages that are events.
	Prefix string
	// TopicPrefix names the source in Debezium's change envelope, and TakeOver is the slot at which a new route begins.
	TopicPrefix, TakeOver string
	// Backfill allows for an outbox that only its primary key can page through.
	Backfill  bool
	Failover  bool
	Retention time.Duration
	Limits    outbox.Limits

	// By route: its reach, whether it was given advice, and its reader's silences.
	furthest, advised, silent sync.Map
	// plans has, by slot, the plan that its route's reader was opened with.
	plans sync.Map
}

// markerPrefix is that of relay's own logical messages.
const markerPrefix = "relay.marker"

// markerSQL has no use for the function's result, which on Aurora is not a position in the WAL.
const markerSQL = "SELECT pg_logical_emit_message(true, $1, $2::text)"

// commitMarker commits a logical message, which also flushes all the WAL before it.
func commitMarker(ctx context.Context, db *pgdb.DB, timeout time.Duration, content string) error {
	return db.Transact(ctx, timeout, func(batch *pgx.Batch) { batch.Queue(markerSQL, markerPrefix, content) })
}

// mark returns a position that follows every commit so far, and that a stream can reach without waiting for further writes.
func mark(ctx context.Context, db *pgdb.DB, timeout time.Duration) (at lsn, err error) {
	if err := commitMarker(ctx, db, timeout, ""); err != nil {
		return 0, err
	}
	err = db.Transact(ctx, timeout, func(batch *pgx.Batch) {
		batch.Queue("SELECT pg_current_wal_flush_lsn() - '0/0'").QueryRow(func(row pgx.Row) error { return row.Scan((*uint64)(&at)) })
		// The flushed WAL may end inside a record. This second commit flushes the rest of it.
		batch.Queue(markerSQL, markerPrefix, "")
	})
	return at, err
}

// Locate gives only an end to read up to. A route starts from Begin or Restart.
func (s *Source) Locate(ctx context.Context, point relay.Point) (relay.Position, error) {
	if point != relay.Latest {
		return "", fmt.Errorf("the WAL has no point %q apart from a route's slot", point)
	}
	db := pgdb.New(s.Connection)
	defer db.Close()
	server, err := s.describeServer(ctx, db)
	if err == nil {
		err = server.refusal()
	}
	if err != nil {
		return "", err
	}
	at := position{plan: plan{Kind: positionKind, Version: positionVersion, Database: server.database}}
	at.Old = server.snapshot // A leader that still polls can be compared with this.
	at.LSN, err = mark(ctx, db, s.Timeout)
	return at.encode(), err
}

// Reached implements relay.Source.
func (s *Source) Reached(at, end relay.Position) bool {
	current, err := parsePosition(at)
	wanted, endErr := parsePosition(end)
	return err == nil && endErr == nil && current.Database == wanted.Database && current.reached(wanted.LSN)
}

// spec is for the capture Outbox.
func (s *Source) spec() outbox.Spec { return outbox.Spec{Name: s.Tables[0].Name, Mapping: s.Mapping} }

func (s *Source) retention() *outbox.Retention {
	retention := &outbox.Retention{Connection: s.Connection, Age: s.Retention, Timeout: s.Timeout}
	if s.Capture == Outbox {
		retention.Table = s.spec()
	}
	return retention
}

// Hold keeps pruning from the outbox rows that the routes have not checkpointed.
func (s *Source) Hold(ctx context.Context, routes []string) error {
	return s.register(ctx, outbox.Registration{}, routes)
}

func (s *Source) register(ctx context.Context, how outbox.Registration, routes []string) error {
	if s.Capture != Outbox {
		return nil
	}
	return s.retention().Register(ctx, how, routes)
}

// Pruner is outbox.Retention's.
func (s *Source) Pruner() (time.Duration, func(context.Context) (int64, string, error)) {
	return s.retention().Pruner()
}

// Teardown drops a route's slot and publication and releases its hold, and reports whether it had any.
func (s *Source) Teardown(ctx context.Context, route string) (bool, error) {
	dropped, err := s.Registry.Teardown(ctx, route)
	if err != nil {
		return false, err
	}
	held, err := s.retention().Release(ctx, route)
	return dropped || held, err
}
