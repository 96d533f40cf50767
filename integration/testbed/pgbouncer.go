package testbed

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"github.com/relay/relay/internal/testkit"
)

// Pooler is PgBouncer in transaction mode, in front of all of a server's databases.
type Pooler struct {
	Port int

	box     sandbox
	process *Process
}

// StartPooler hands each transaction to the next server connection, so that
// anything that depends on a session shows at once.
func StartPooler(server *Postgres) (*Pooler, error) {
	return startPooler(server, "auth_type = trust\n", `"postgres" ""`+"\n")
}

// startPooler takes the settings for logging in, and the content of the auth_file.
func startPooler(server *Postgres, login, users string) (*Pooler, error) {
	program, err := exec.LookPath("pgbouncer")
	if err != nil {
		if program, err = exec.LookPath("/usr/sbin/pgbouncer"); err != nil {
			return nil, fmt.Errorf("pgbouncer is %w", testkit.ErrUnavailable)
		}
	}
	box, err := newSandbox("pgbouncer")
	if err != nil {
		return nil, err
	}
	p := &Pooler{Port: FreePort(), box: box}
	settings := fmt.Sprintf(`[databases]
* = host=127.0.0.1 port=%d
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %d
unix_socket_dir =
auth_file = users.txt
pool_mode = transaction
server_round_robin = 1
server_reset_query_always = 1
server_login_retry = 1
`, server.Port, p.Port)
	err = cmp.Or(
		os.WriteFile(filepath.Join(box.dir, "pgbouncer.ini"), []byte(settings+login), 0o644),
		os.WriteFile(filepath.Join(box.dir, "users.txt"), []byte(users), 0o644))
	if err != nil {
		return nil, err
	}
	if p.process, err = start(box.command(program, "pgbouncer.ini"), box.dir); err != nil {
		return nil, err
	}
	return p, p.process.Await(func() error { return dialable(Loopback(p.Port)) })
}

// Close ends the pooler and removes its files.
func (p *Pooler) Close() {
	p.process.Stop(syscall.SIGKILL)
	_ = os.RemoveAll(p.box.dir)
}
