package testbed

import (
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"github.com/relay/relay/internal/testkit"
)

var sharedWithSocket = share(func() (*Postgres, error) { return StartPostgres("unix_socket_directories=.") })

// socket is the path of the Unix socket of a server that has one in its data directory.
func (p *Postgres) socket() string {
	return filepath.Join(p.box.dir, "data", fmt.Sprintf(".s.PGSQL.%d", p.Port))
}

// OnEachLink runs a test in parallel for each way to reach Postgres: by TCP, by a Unix socket, and through a pooler.
// Each run has a new database, and a Link with the URL that leads through it.
func OnEachLink(t *testing.T, test func(t *testing.T, database *Database, link *Link, url string)) {
	for _, way := range []string{"tcp", "unix", "pooler"} {
		t.Run(way, func(t *testing.T) {
			t.Parallel()
			server := testkit.Must(sharedWithSocket())(t)
			network, address := "tcp", Loopback(server.Port)
			switch way {
			case "unix":
				network, address = "unix", server.socket()
			case "pooler":
				address = Loopback(Own(StartPooler(server))(t).Port)
			}
			database, link := NewDatabase(t, server), Own(StartLink(network, address))(t)
			test(t, database, link, PostgresURL(link.Port, database.Name))
		})
	}
}

// AwaitStall takes the result of Link.StallAt.
func AwaitStall(t testing.TB, stalled <-chan struct{}) {
	t.Helper()
	select {
	case <-stalled:
	case <-time.After(testkit.Patience):
		t.Fatal("gave up waiting until the link stalls")
	}
}

// AwaitNoLocks waits until no other client of the database holds a lock on a table or a row, an advisory lock, or a snapshot.
func (d *Database) AwaitNoLocks() {
	d.t.Helper()
	testkit.Check(d.t, testkit.Until(func() error {
		held := Column[string](d, `
			SELECT format('%s, %s: %s', state, wait_event, left(query, 200)) FROM pg_stat_activity a
			WHERE datname = current_database() AND pid <> pg_backend_pid() AND backend_type IN ('client backend', 'walsender')
				AND (backend_xmin IS NOT NULL OR EXISTS (SELECT FROM pg_locks l WHERE l.pid = a.pid AND granted AND locktype <> 'virtualxid'))`)
		if len(held) > 0 {
			return fmt.Errorf("these backends still hold a lock or a snapshot: %q", held)
		}
		return nil
	}))
}
