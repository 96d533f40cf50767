// Package pgdb is what the Postgres source and state store share: a connection
// that heals itself, the reading of Postgres errors, and the schema "relay".
//
// Nothing here outlives a transaction on the server (no named statement,
// session setting or session lock), so a transaction pooler may sit in between.
package pgdb

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
)

const (
	connectTimeout = 5 * time.Second
	closeTimeout   = time.Second
)

// Begin starts a transaction whatever the database's default isolation is:
// each statement needs a fresh snapshot, and none may take predicate locks.
const Begin = "BEGIN ISOLATION LEVEL READ COMMITTED"

// Connect makes a connection that does not heal itself.
func Connect(ctx context.Context, config *pgx.ConnConfig) (*pgx.Conn, error) {
	// ConnectTimeout applies to each address, but not to looking them up.
	connecting, cancel := context.WithTimeout(ctx, config.ConnectTimeout*time.Duration(2+len(config.Fallbacks)))
	defer cancel()
	conn, err := connectToPrimary(connecting, config)
	if err != nil {
		return nil, classify(describeConnectError(config, err))
	}
	return conn, nil
}

// DB is at most one connection, made on demand. Concurrent calls take turns.
type DB struct {
	config *pgx.ConnConfig

	mutex sync.Mutex
	conn  *pgx.Conn
	// standbys is synchronous_standby_names, as Prepare last saw it.
	standbys string
}

// New does not connect.
func New(config *pgx.ConnConfig) *DB { return &DB{config: config} }

// Do runs work with a deadline. Any error drops the connection, which may be
// dead, in a failed transaction, or attached to a server that is now a standby.
func (db *DB) Do(ctx context.Context, timeout time.Duration, work func(context.Context, *pgx.Conn) error) error {
	db.mutex.Lock()
	defer db.mutex.Unlock()
	if db.conn == nil {
		conn, err := Connect(ctx, db.config)
		if err != nil {
			return err
		}
		db.conn = conn
	}
	began := time.Now()
	working, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	err := work(working, db.conn)
	if err == nil {
		return nil
	}
	db.disconnect()
	if errors.Is(err, context.DeadlineExceeded) {
		if db.standbys != "" {
			err = fmt.Errorf("%w; commits wait for a standby, since synchronous_standby_names is %q", err, db.standbys)
		}
		return fmt.Errorf("no answer from Postgres within %s: %w", time.Since(began).Round(100*time.Millisecond), err)
	}
	return classify(err)
}

// Transact runs the statements that queue adds as one transaction, in one round
// trip, so that a frozen process holds no lock. The commit is on disk when it returns.
func (db *DB) Transact(ctx context.Context, timeout time.Duration, queue func(*pgx.Batch)) error {
	return db.Do(ctx, timeout, func(ctx context.Context, conn *pgx.Conn) error {
		batch := &pgx.Batch{}
		batch.Queue(Begin)
		queueAccessMode(ctx, batch)
		batch.Queue(`SELECT set_config('statement_timeout', $1::bigint::text, true),
			CASE WHEN current_setting('synchronous_commit') = 'off' THEN set_config('synchronous_commit', 'local', true) END`,
			timeout.Milliseconds())
		queue(batch)
		batch.Queue("COMMIT")
		return conn.SendBatch(ctx, batch).Close()
	})
}

// Close drops the connection. The next call makes a new one.
func (db *DB) Close() {
	db.mutex.Lock()
	defer db.mutex.Unlock()
	db.disconnect()
}

func (db *DB) disconnect() {
	if db.conn == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	_ = db.conn.Close(ctx) // The socket is closed even if the farewell fails.
	db.conn = nil
}
