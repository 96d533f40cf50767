package postgres_test

import (
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

// replaceFlushLSN gives pg_current_wal_flush_lsn another body in one database. Postgres would ignore CREATE OR REPLACE of a built-in function.
func replaceFlushLSN(statement string) string {
	return `ALTER FUNCTION pg_catalog.pg_current_wal_flush_lsn RENAME TO original_flush_lsn;
		CREATE FUNCTION pg_catalog.pg_current_wal_flush_lsn() RETURNS pg_lsn LANGUAGE plpgsql AS $$ BEGIN ` + statement + "; END $$"
}

func TestAsynchronousCommitIsOnDiskBeforeItIsSent(t *testing.T) {
	t.Parallel()
	server := testbed.Own(testbed.StartPostgres("wal_writer_delay=10s", "wal_writer_flush_after=1GB", "autovacuum=off", "bgwriter_delay=10s"))(t)
	// The cases crash one server in turn.
	for name, c := range map[string]struct{ progress, sql string }{
		"cursor":                 {"cursor", "SELECT"},
		"delete":                 {"delete", "SELECT"},
		"mark":                   {"mark", "ALTER TABLE outbox ADD processed_at timestamptz"},
		"off for relay too":      {"cursor", "DO $$ BEGIN EXECUTE format('ALTER DATABASE %I SET synchronous_commit = off', current_database()); END $$"},
		"server refuses the LSN": {"cursor", replaceFlushLSN("RAISE object_not_in_prerequisite_state")},
	} {
		t.Run(name, func(t *testing.T) {
			o := outboxIn(t, testbed.NewDatabase(t, server))
			o.Exec(c.sql)
			o.configure(postgres.PollConfig{Progress: c.progress})
			r := o.openRoute()
			for range 5 {
				o.Exec("BEGIN; SET LOCAL synchronous_commit = off;" + insert("sent") + "COMMIT")
				for len(r.next()) == 0 {
					continue
				}
			}
			server.Crash()
			testkit.Check(t, server.Start())
			if kept := o.Number("SELECT count(*) FROM outbox"); kept != 5 {
				t.Errorf("5 events were sent, and the database has %d after the crash", kept)
			}
		})
	}
}

func TestPollWithoutEventsFlushesNothing(t *testing.T) {
	t.Parallel()
	o := newOutbox(t)
	r := o.openRoute()
	o.Exec(insert("a"))
	r.expect("a")
	// A flush leaves its transaction id in the row that it locks.
	const lastFlush = "SELECT xmax::text::bigint FROM relay.migrations"
	before := o.Number(lastFlush)
	o.Exec("CREATE TABLE other (n int)")
	o.Session().Exec("BEGIN; INSERT INTO other VALUES (1)")
	for range 10 {
		r.next()
	}
	if o.Number(lastFlush) != before {
		t.Error("a poll that found no event made a commit")
	}
}
