package testbed

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/testkit"
)

// Database is one test's own. Its methods fail the test on an error.
type Database struct {
	Server *Postgres
	Name   string
	URL    string

	t testing.TB
}

// NewDatabase makes an empty database on the server.
func NewDatabase(t testing.TB, server *Postgres) *Database {
	t.Helper()
	name := testkit.Must(server.CreateDatabase())(t)
	t.Cleanup(func() {
		// A server has few slots. One that is down, or has a slot still in use, will not be needing them.
		_ = Exec(server.URL(name), "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = current_database() AND NOT active")
	})
	return &Database{Server: server, Name: name, URL: server.URL(name), t: t}
}

// On is the database's copy on a standby.
func (d *Database) On(standby *Postgres) *Database {
	return &Database{Server: standby, Name: d.Name, URL: standby.URL(d.Name), t: d.t}
}

// Exec runs statements on a connection of their own, so it works after a crash too.
func (d *Database) Exec(sql string) {
	d.t.Helper()
	testkit.Check(d.t, Exec(d.URL, sql))
}

// Session is a connection on which a test can keep a transaction open.
type Session struct {
	Conn *pgx.Conn
	t    testing.TB
}

// Session connects until the test ends.
func (d *Database) Session() Session {
	d.t.Helper()
	conn := testkit.Must(pgx.Connect(d.t.Context(), d.URL))(d.t)
	d.t.Cleanup(func() { _ = conn.Close(context.Background()) })
	return Session{conn, d.t}
}

// Exec runs statements.
func (s Session) Exec(sql string) {
	s.t.Helper()
	testkit.Must(s.Conn.Exec(s.t.Context(), sql))(s.t)
}

// Column returns the values of a query with one column.
func Column[Value any](d *Database, sql string) []Value {
	d.t.Helper()
	conn := testkit.Must(pgx.Connect(d.t.Context(), d.URL))(d.t)
	defer conn.Close(d.t.Context())
	rows, _ := conn.Query(d.t.Context(), sql) // CollectRows returns the error.
	return testkit.Must(pgx.CollectRows(rows, pgx.RowTo[Value]))(d.t)
}

// Number returns the value of a query with one row and column.
func (d *Database) Number(sql string) int64 {
	d.t.Helper()
	return Column[int64](d, sql)[0]
}

// For is the database for a subtest.
func (d *Database) For(t testing.TB) *Database {
	return &Database{Server: d.Server, Name: d.Name, URL: d.URL, t: t}
}
