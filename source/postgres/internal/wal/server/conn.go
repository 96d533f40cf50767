// Package server has the SQL connection that the parts of the WAL source share, and the queries that several of them need.
package server

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/mvcc"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/slot"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
)

// Conn is at most one connection to a source's database, made on demand. Concurrent calls take turns.
type Conn struct {
	pgquery.Session
	Config *config.Config
	Slots  slot.Registry
}

// Slots returns the registry of a source's replication slots.
func Slots(cfg *config.Config) slot.Registry {
	return slot.Registry{Connection: cfg.Connection, Timeout: cfg.Limits.Timeout}
}

// New does not connect.
func New(cfg *config.Config) *Conn {
	return &Conn{Config: cfg, Slots: Slots(cfg), Session: Slots(cfg).NewSession()}
}

// Close drops the connection.
func (c *Conn) Close() { c.DB.Close() }

// NewCatalog returns a catalog with an empty cache of types.
func (c *Conn) NewCatalog() *changes.Catalog { return &changes.Catalog{DB: c.DB, Timeout: c.Timeout} }

// DescribeOutbox reads the outbox's definition from the catalog.
func (c *Conn) DescribeOutbox(ctx context.Context) (catalog.Table, error) {
	return catalog.Describe(ctx, c.DB, c.Config.Outbox(), c.Timeout)
}

// RouteName returns the name by which commands know the route that is stored under a key.
func (c *Conn) RouteName(ctx context.Context, route string) string {
	return c.DB.RouteName(ctx, c.Timeout, route)
}

// Slot reads a slot's row of pg_replication_slots.
func (c *Conn) Slot(ctx context.Context, name string) (found slot.State, err error) {
	err = c.Do(ctx, func(ctx context.Context, conn *pgx.Conn) error {
		found, err = slot.Read(ctx, conn, name)
		return err
	})
	return found, err
}

// ReadableSlot is Slot, but returns a gap if the slot is gone or invalidated.
func (c *Conn) ReadableSlot(ctx context.Context, name string) (slot.State, error) {
	found, err := c.Slot(ctx, name)
	if err != nil {
		return found, err
	}
	return found, found.Gap()
}

// AwaitFreeSlot waits until no process holds a slot.
func (c *Conn) AwaitFreeSlot(ctx context.Context, name string, patience time.Duration) error {
	return c.DB.Do(ctx, patience+c.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		_, err := slot.AwaitFree(ctx, conn, name, patience)
		return err
	})
}

// CurrentSnapshot returns pg_current_snapshot().
func (c *Conn) CurrentSnapshot(ctx context.Context) (mvcc.Snapshot, error) {
	var text string
	if err := c.QueryRow(ctx, "SELECT pg_current_snapshot()::text").Scan(&text); err != nil {
		return mvcc.Snapshot{}, err
	}
	return mvcc.ParseSnapshot(text)
}

// NewXID returns a transaction id that is higher than that of every transaction that has written so far.
func (c *Conn) NewXID(ctx context.Context) (xid uint64, err error) {
	err = c.QueryRow(ctx, "SELECT pg_current_xact_id()::text::bigint").Scan(&xid)
	return xid, err
}

// MarkerPrefix is the prefix of relay's own logical messages.
const MarkerPrefix = "relay.marker"

// markerSQL's result is never used, because on Aurora it is not a position in the WAL.
const markerSQL = "SELECT pg_logical_emit_message(true, $1, $2::text)"

// CommitMarker commits a logical message, which also flushes all the WAL before it.
func (c *Conn) CommitMarker(ctx context.Context, content string) error {
	return c.Transact(ctx, func(batch *pgx.Batch) { batch.Queue(markerSQL, MarkerPrefix, content) })
}

// EmitWatermark returns an LSN that follows every commit so far, and that a stream can reach without waiting for further writes.
func (c *Conn) EmitWatermark(ctx context.Context) (position.LSN, error) {
	if err := c.CommitMarker(ctx, ""); err != nil {
		return 0, err
	}
	var flushed uint64
	err := c.Transact(ctx, func(batch *pgx.Batch) {
		batch.Queue("SELECT pg_current_wal_flush_lsn() - '0/0'").QueryRow(pgquery.Into(&flushed))
		// The flushed WAL may end inside a record. This second commit flushes the rest of it.
		batch.Queue(markerSQL, MarkerPrefix, "")
	})
	return position.LSN(flushed), err
}

// TryReplicating detects a pooler, or a pg_hba.conf that admits only queries. It reads no slot.
func (c *Conn) TryReplicating(ctx context.Context) error {
	err := c.Slots.WithReplication(ctx, func(ctx context.Context, conn *pgconn.PgConn) error {
		return conn.Exec(ctx, "IDENTIFY_SYSTEM").Close()
	})
	if err != nil {
		return fmt.Errorf("no replication connection: %w; let the url reach Postgres itself and not a pooler, and check pg_hba.conf", err)
	}
	return nil
}
