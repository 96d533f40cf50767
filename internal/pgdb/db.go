// Package pgdb is what the Postgres source and state store share: the parsing of connection
// strings, a connection that reconnects after an error, the classification of Postgres errors, and the schema "relay".
//
// Nothing here outlives a transaction or a round trip on the server (no named statement,
// session setting or session lock), so a transaction pooler may sit in between. The exceptions,
// Prepared and the settings of session.go, are for connections that have a backend to themselves.
//
// Every statement runs under the settings of session.go, whatever the server's defaults are.
//
// A client may freeze or be cut off at any byte. So a query or a batch goes to the server as
// one message, which the server reads whole before it takes a lock. Read is for large results,
// and Upload for large arguments.
package pgdb

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/access"
)

const (
	connectTimeout = 5 * time.Second
	closeTimeout   = time.Second
)

// Begin starts a transaction whatever the database's default isolation is:
// each statement needs a fresh snapshot, and none may take predicate locks.
const Begin = "BEGIN ISOLATION LEVEL READ COMMITTED"

// DB is at most one connection, made on demand. Concurrent calls take turns.
type DB struct {
	config *Config

	mutex sync.Mutex
	conn  *pgx.Conn
	// standbys is synchronous_standby_names, as Prepare last saw it.
	standbys string
	// abilities is nil until Limits has asked this connection's server. limits is the last result of Limits.
	abilities *abilities
	limits    Limits
	// prepared has the names of the connection's prepared statements, by their text.
	prepared map[string]string
}

// New does not connect.
func New(config *Config) *DB {
	config = config.Copy()
	// pgx then quotes the arguments into the text.
	config.DefaultQueryExecMode = pgx.QueryExecModeSimpleProtocol
	return &DB{config: config}
}

// Do runs work with a deadline. Any error drops the connection, which may be
// dead, in a failed transaction, or attached to a server that is now a standby.
func (db *DB) Do(ctx context.Context, timeout time.Duration, work func(context.Context, *pgx.Conn) error) error {
	return db.use(ctx, func(conn *pgx.Conn) error {
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		return work(ctx, conn)
	})
}

// doInSteps is Do for work that takes as long as its data needs. The work resets the deadline's timer after each step.
func (db *DB) doInSteps(ctx context.Context, timeout time.Duration, work func(context.Context, *pgx.Conn, *time.Timer) error) error {
	return db.use(ctx, func(conn *pgx.Conn) error {
		ctx, cancel := context.WithCancelCause(ctx)
		defer cancel(nil)
		deadline := time.AfterFunc(timeout, func() { cancel(context.DeadlineExceeded) })
		defer deadline.Stop()
		err := work(ctx, conn, deadline)
		if err != nil && errors.Is(context.Cause(ctx), context.DeadlineExceeded) {
			return context.DeadlineExceeded
		}
		return err
	})
}

func (db *DB) use(ctx context.Context, work func(*pgx.Conn) error) error {
	db.mutex.Lock()
	defer db.mutex.Unlock()
	if db.conn == nil {
		conn, err := Connect(ctx, db.config)
		if err != nil {
			return err
		}
		db.conn = conn
		db.abilities = nil
		db.prepared = map[string]string{}
	}
	began := time.Now()
	err := work(db.conn)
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

// FlushCommit is an item of a select list. It makes the commit wait for the disk.
const FlushCommit = `CASE WHEN current_setting('synchronous_commit') = 'off' THEN set_config('synchronous_commit', 'local', true) END`

// Transact runs the statements that queue adds as one transaction, in one message, so that a frozen
// process holds no lock. Their results must be small. The commit is on disk when it returns.
func (db *DB) Transact(ctx context.Context, timeout time.Duration, queue func(*pgx.Batch)) error {
	return db.Do(ctx, timeout, func(ctx context.Context, conn *pgx.Conn) error {
		limits, err := db.Limits(ctx, timeout)
		if err != nil {
			return err
		}
		batch := &pgx.Batch{}
		batch.Queue(Begin)
		queueAccessMode(ctx, batch)
		batch.Queue("SELECT " + limits.Calls + ", " + FlushCommit)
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
	_ = db.conn.Close(ctx) // The socket is closed even if the Terminate message cannot be sent.
	db.conn = nil
}

// queueAccessMode must directly follow Begin.
func queueAccessMode(ctx context.Context, batch *pgx.Batch) {
	switch {
	case access.IsReadOnly(ctx):
		batch.Queue("SET TRANSACTION READ ONLY")
	case access.OverridesReadOnly(ctx):
		batch.Queue("SET TRANSACTION READ WRITE")
	}
}

// Prepared returns the name under which EXECUTE runs the statement. It is for the work that Do runs, and only
// where no pooler is in between. Its first call for a statement on a connection costs a round trip.
//
// It sends PREPARE as one message. The protocol's Parse message would keep its locks until a Sync arrives.
func (db *DB) Prepared(ctx context.Context, sql string) (string, error) {
	if name, found := db.prepared[sql]; found {
		return name, nil
	}
	name := "relay_" + strconv.Itoa(len(db.prepared))
	if err := db.conn.PgConn().Exec(ctx, "PREPARE "+name+" AS "+sql).Close(); err != nil {
		return "", err
	}
	db.prepared[sql] = name
	return name, nil
}
