package testbed

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"sync/atomic"
	"syscall"

	embedded "github.com/fergusstrange/embedded-postgres"
	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/testkit"
)

// Postgres is a throwaway server. Its superuser "postgres" needs no password.
type Postgres struct {
	Port int

	bin       string
	box       sandbox
	settings  []string
	process   *Process
	databases atomic.Int64
}

// postgresBin finds the programs of an installed Postgres, or else downloads some.
func postgresBin() (string, error) {
	if chosen := os.Getenv("RELAY_TEST_POSTGRES_BIN"); chosen != "" && chosen != "download" {
		return chosen, nil
	} else if chosen == "" {
		found, _ := filepath.Glob("/usr/lib/postgresql/1[3-9]/bin/initdb")
		if onPath, err := exec.LookPath("initdb"); err == nil {
			found = append(found, onPath)
		}
		for _, initdb := range found {
			if resolved, err := filepath.EvalSymlinks(initdb); err == nil {
				return filepath.Dir(resolved), nil
			}
		}
	}
	dir, err := installed("embedded-postgres-18", func(dir string) error {
		// The library unpacks only as part of starting, and as root it then fails at initdb.
		server := embedded.NewDatabase(embedded.DefaultConfig().Version(embedded.V18).Port(uint32(FreePort())).Logger(io.Discard).
			CachePath(filepath.Join(dir, "archive")).BinariesPath(filepath.Join(dir, "root")).RuntimePath(filepath.Join(dir, "trial")))
		err := server.Start()
		if err == nil {
			return server.Stop()
		}
		if _, missing := os.Stat(filepath.Join(dir, "root", "bin", "initdb")); missing != nil {
			return err
		}
		return os.Chmod(filepath.Join(dir, "root"), 0o755)
	})
	return filepath.Join(dir, "root", "bin"), err
}

// newestPostgresBin finds Postgres 18 with all its tools, or installs conda-forge's.
func newestPostgresBin() (string, error) {
	if debian := "/usr/lib/postgresql/18/bin"; Require(filepath.Join(debian, "pg_basebackup")) == nil {
		return debian, nil
	}
	if err := Require("micromamba"); err != nil {
		return "", fmt.Errorf("there is no Postgres 18, and %w", err)
	}
	dir, err := installed("postgres-18", func(dir string) error {
		return runToEnd(exec.Command("micromamba", "create", "-y", "-q", "-p", filepath.Join(dir, "root"), "-c", "conda-forge", "postgresql=18"))
	})
	return filepath.Join(dir, "root", "bin"), err
}

// StartPostgres makes a new cluster of the installed version. Each setting is "name=value".
func StartPostgres(settings ...string) (*Postgres, error) { return initCluster(postgresBin, settings) }

// StartPostgres18 is StartPostgres for version 18.
func StartPostgres18(settings ...string) (*Postgres, error) {
	return initCluster(newestPostgresBin, settings)
}

func initCluster(findBin func() (string, error), settings []string) (*Postgres, error) {
	bin, err := findBin()
	if err != nil {
		return nil, err
	}
	// With fsync off a killed server still keeps all that it wrote; only the machine's crash would not.
	defaults := []string{
		"listen_addresses=127.0.0.1", "unix_socket_directories=", "fsync=off", "max_connections=200",
		"wal_level=logical", "max_replication_slots=30", "max_wal_senders=30",
	}
	return newCluster(bin, slices.Concat(defaults, settings), "initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync")
}

// StartStandby copies the server, and follows it through a physical slot called "standby".
// The port is the server's, or that of a proxy to it.
func (p *Postgres) StartStandby(port int, settings ...string) (*Postgres, error) {
	if err := Require(filepath.Join(p.bin, "pg_basebackup")); err != nil {
		return nil, err
	}
	return newCluster(p.bin, slices.Concat(p.settings, following(port), settings), "pg_basebackup", p.backupArguments()...)
}

func following(port int) []string {
	return []string{"primary_conninfo=host=127.0.0.1 user=postgres dbname=postgres application_name=standby port=" + strconv.Itoa(port), "hot_standby_feedback=on"}
}

func (p *Postgres) backupArguments() []string {
	return []string{"-d", p.URL("postgres"), "--checkpoint=fast", "--no-sync", "--write-recovery-conf", "--create-slot", "--slot=standby"}
}

// newCluster starts a server whose data the program makes.
func newCluster(bin string, settings []string, program string, arguments ...string) (*Postgres, error) {
	box, err := newSandbox("postgres")
	if err != nil {
		return nil, err
	}
	p := &Postgres{Port: FreePort(), bin: bin, box: box, settings: settings}
	err = runToEnd(box.command(filepath.Join(bin, program), append(arguments, "-D", "data")...))
	if err == nil {
		err = p.Start()
	}
	if err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

// Set changes a setting that a reload applies, and returns once new connections have it.
func (p *Postgres) Set(name, value string) error {
	url := p.URL("postgres")
	if err := cmp.Or(Exec(url, fmt.Sprintf("ALTER SYSTEM SET %s = '%s'", name, value)), Exec(url, "SELECT pg_reload_conf()")); err != nil {
		return err
	}
	return testkit.Until(func() error {
		return Exec(url, fmt.Sprintf("DO $$ BEGIN ASSERT current_setting('%s') = '%s'; END $$", name, value))
	})
}

// Start brings the server back after Crash or Stop.
func (p *Postgres) Start() (err error) {
	arguments := []string{"-D", "data", "-p", strconv.Itoa(p.Port)}
	for _, setting := range p.settings {
		arguments = append(arguments, "-c", setting)
	}
	if p.process, err = start(p.box.command(filepath.Join(p.bin, "postgres"), arguments...), p.box.dir); err != nil {
		return err
	}
	return p.process.Await(func() error { return Exec(p.URL("postgres"), "SELECT") })
}

// Promote makes a standby a primary, and returns once it takes writes.
// It uses pg_ctl because a session in pg_promote() holds a snapshot, which the rest of recovery may conflict with and cancel.
func (p *Postgres) Promote() error {
	return runToEnd(p.box.command(filepath.Join(p.bin, "pg_ctl"), "promote", "-D", "data", "--wait"))
}

// Crash ends the server at once, losing the WAL that it had not written.
func (p *Postgres) Crash() { p.process.Stop(syscall.SIGQUIT) }

// Stop is a fast shutdown. It returns the server's exit status.
func (p *Postgres) Stop() int { return p.process.Stop(syscall.SIGINT) }

// Close ends the server and removes its files.
func (p *Postgres) Close() {
	if p.process != nil {
		p.Crash()
	}
	_ = os.RemoveAll(p.box.dir)
}

// URL is the superuser's way into a database.
func (p *Postgres) URL(database string) string { return PostgresURL(p.Port, database) }

// PostgresURL is the superuser's way into a database behind any local port.
func PostgresURL(port int, database string) string {
	return fmt.Sprintf("postgres://postgres@%s/%s?sslmode=disable", Loopback(port), database)
}

// CreateDatabase returns the name of a new, empty database.
func (p *Postgres) CreateDatabase() (string, error) {
	name := "db" + strconv.FormatInt(p.databases.Add(1), 10)
	return name, Exec(p.URL("postgres"), "CREATE DATABASE "+name)
}

// CopyDatabase dumps a database and restores it into an empty one, as an operator would.
func (p *Postgres) CopyDatabase(fromURL, toURL string, dumpOptions ...string) error {
	dump, restore, archive := filepath.Join(p.bin, "pg_dump"), filepath.Join(p.bin, "pg_restore"), filepath.Join(p.box.dir, "archive")
	if err := Require(dump, restore); err != nil {
		return err
	}
	return cmp.Or(
		runToEnd(exec.Command(dump, append(dumpOptions, "--format=custom", "--file", archive, fromURL)...)),
		runToEnd(exec.Command(restore, "--dbname", toURL, archive)))
}

// Exec runs statements on a connection of their own.
func Exec(url, sql string) error {
	ctx, cancel := context.WithTimeout(context.Background(), 10*testkit.Patience)
	defer cancel()
	conn, err := pgx.Connect(ctx, url)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	_, err = conn.Exec(ctx, sql)
	return err
}
