package pgdb

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
)

// longestStall limits tcp_user_timeout for a query that may itself take minutes.
const longestStall = 15 * time.Second

// abilities are the ways in which a server can end a backend that waits for its client.
type abilities struct {
	// tcp is set if tcp_user_timeout works. It does not on a Unix socket, even one behind a pooler, nor on macOS or Windows.
	tcp bool
	// transactionTimeout is set from Postgres 17 on.
	transactionTimeout bool
}

// Limits are the settings that end a transaction whose client has frozen or is cut off.
//
// statement_timeout ends neither a backend that is blocked in a write to its client, nor one that
// waits for the rest of a request. tcp_user_timeout ends the first. It ends the second only if the
// peer stops answering keepalives, which a pooler or a proxy does not.
type Limits struct {
	// Streams is set if a large result may be sent while the transaction holds locks. Otherwise the result needs a Cursor.
	Streams bool
	// Calls is a select list that applies the settings to the present transaction.
	Calls string

	timeout time.Duration
	// commands do the same as Calls, without taking a snapshot.
	commands []string
}

// Limits is for the work that Do runs. Its first call on a connection costs a round trip.
func (db *DB) Limits(ctx context.Context, timeout time.Duration) (Limits, error) {
	if db.abilities == nil {
		var found abilities
		const query = `SELECT set_config('tcp_user_timeout', '60000', true) <> '0', current_setting('transaction_timeout', true) IS NOT NULL`
		if err := db.conn.QueryRow(ctx, query).Scan(&found.tcp, &found.transactionTimeout); err != nil {
			return Limits{}, err
		}
		db.abilities = &found
		db.limits = found.limits(timeout)
	}
	if db.limits.timeout != timeout {
		db.limits = db.abilities.limits(timeout)
	}
	return db.limits, nil
}

func (a abilities) limits(timeout time.Duration) Limits {
	limits := Limits{Streams: a.tcp, timeout: timeout}
	var calls []string
	set := func(name string, value int64) {
		calls = append(calls, fmt.Sprintf("set_config('%s', '%d', true)", name, value))
		limits.commands = append(limits.commands, fmt.Sprintf("SET LOCAL %s = %d", name, value))
	}
	set("statement_timeout", timeout.Milliseconds())
	if a.tcp {
		// Linux waits at least 200 ms before it sends a segment again, so a shorter limit would end a connection for one lost packet.
		set("tcp_user_timeout", min(max(timeout/3, 500*time.Millisecond), longestStall).Milliseconds())
		set("tcp_keepalives_idle", 1)
		set("tcp_keepalives_interval", 1)
	}
	if a.transactionTimeout {
		// statement_timeout must come first, since callers tell a slow query by its error.
		set("transaction_timeout", (timeout + time.Second).Milliseconds())
	}
	limits.Calls = strings.Join(calls, ", ")
	return limits
}

// Cursor sends a query's result after its transaction has committed, so that no lock
// or snapshot is held while the client reads. The server keeps the result meanwhile.
type Cursor struct {
	// Declare takes the query's arguments.
	Declare string
	// Run follows Declare, and ends with the query's locks still held.
	Run []string
	// Send commits. Only its last statement but two returns rows.
	Send []string
}

// cursorMemory keeps a page of events out of temporary files.
const cursorMemory = "SET LOCAL work_mem = '16MB'"

// noTransactionTimeout turns that setting off if the server has it. It returns no row.
const noTransactionTimeout = `SELECT WHERE CASE WHEN pg_catalog.current_setting('transaction_timeout', true) IS NOT NULL
	THEN pg_catalog.set_config('transaction_timeout', '0', true) IS NULL END`

// NewCursor takes a SELECT. All the cursor's statements must be sent together, so that a pooler keeps them on one connection.
func NewCursor(query string, binary bool) Cursor {
	format := ""
	if binary {
		format = "BINARY "
	}
	// An error in this second transaction makes a pooler close the connection, and the cursor with it.
	send := []string{"COMMIT", Begin + " READ ONLY", "SET LOCAL statement_timeout = 0", noTransactionTimeout, cursorMemory}
	if !binary {
		// FETCH prints the values, and behind a pooler the first transaction's settings have ended by then.
		send = append(send, commands("SET LOCAL", 0, outputSettings)...)
	}
	return Cursor{
		// statement_timeout does not cover the work that COMMIT does for a held cursor. So MOVE runs the query, and COMMIT only copies its rows.
		Declare: "DECLARE relay_rows " + format + "SCROLL CURSOR WITH HOLD FOR WITH result AS MATERIALIZED (" + query + "\n) SELECT * FROM result",
		Run:     []string{cursorMemory, "MOVE ALL IN relay_rows", "MOVE ABSOLUTE 0 IN relay_rows"},
		Send:    append(send, "FETCH ALL FROM relay_rows", "CLOSE relay_rows", "COMMIT"),
	}
}

// Read is a query whose result may be larger than a socket's buffer.
type Read struct {
	// Prologue, if it is set, queues statements with small results. They share one snapshot with the query.
	Prologue func(*pgx.Batch)
	// Query is a SELECT, and Arguments holds its parameters.
	Query     string
	Arguments []any
	// Bulky is for a result that may take longer than the timeout to send. It then comes in binary form.
	Bulky bool
	// Visit is called for each row.
	Visit func(pgx.Rows) error
}

// Read runs a read-only transaction in one round trip. The timeout applies to the query, and then to each row.
func (db *DB) Read(ctx context.Context, timeout time.Duration, read Read) error {
	// The margin lets the server's own timeout arrive first.
	clientTimeout := timeout * 5 / 4
	return db.doInSteps(ctx, clientTimeout, func(ctx context.Context, conn *pgx.Conn, deadline *time.Timer) error {
		limits, err := db.Limits(ctx, timeout)
		if err != nil {
			return err
		}
		batch := &pgx.Batch{}
		if read.Prologue == nil {
			batch.Queue(Begin + " READ ONLY")
		} else {
			batch.Queue("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
		}
		for _, command := range limits.commands {
			batch.Queue(command)
		}
		if read.Prologue != nil {
			read.Prologue(batch)
		}
		visit := func(rows pgx.Rows) error {
			for rows.Next() {
				deadline.Reset(clientTimeout)
				if err := read.Visit(rows); err != nil {
					return err
				}
			}
			return rows.Err()
		}
		if limits.Streams && !read.Bulky {
			batch.Queue(read.Query, read.Arguments...).Query(visit)
			batch.Queue("COMMIT")
		} else {
			cursor := NewCursor(read.Query, read.Bulky)
			batch.Queue(cursor.Declare, read.Arguments...)
			for _, statement := range cursor.Run {
				batch.Queue(statement)
			}
			for _, statement := range cursor.Send {
				batch.Queue(statement).Query(visit)
			}
		}
		return conn.SendBatch(ctx, batch).Close()
	})
}
