package postgres_test

import (
	"testing"

	"github.com/relay/relay/internal/testbed"
	"github.com/relay/relay/source/postgres"
)

func TestAsynchronousCommitIsOnDiskBeforeItIsSent(t *testing.T) {
	t.Parallel()
	for progress, setting := range map[string]string{
		"cursor": "ALTER ROLE writer SET synchronous_commit = off",
		"delete": "ALTER ROLE ALL SET synchronous_commit = off",
	} {
		t.Run(progress, func(t *testing.T) {
			t.Parallel()
			server := testbed.Own(testbed.StartPostgres("wal_writer_delay=10s", "wal_writer_flush_after=1GB", "autovacuum=off", "bgwriter_delay=10s"))(t)
			o := outboxIn(t, testbed.NewDatabase(t, server))
			o.configure(postgres.PollConfig{Progress: progress})
			o.Exec("CREATE ROLE writer;" + setting)
			r := o.openRoute()
			o.Exec("CHECKPOINT")
			for range 5 {
				o.Exec("SET synchronous_commit = off;" + insert("sent"))
			}
			sent := 0
			for sent < 5 {
				sent += len(r.next())
			}
			server.Crash()
			testbed.Check(t, server.Start())
			if kept := o.Number("SELECT count(*) FROM outbox"); kept != 5 {
				t.Errorf("5 events were sent, and the database has %d after the crash", kept)
			}
		})
	}
}
