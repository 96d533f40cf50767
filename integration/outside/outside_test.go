// Package outside builds the examples as a user would, in a module of their own, and runs them against Postgres.
package outside

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

func TestMain(m *testing.M) { testbed.Main(m) }

const module = "github.com/relay/relay"

// program is an example that has been copied out of the checkout and built there.
type program struct {
	t           *testing.T
	dir, binary string
}

// build gives the new module relay's own requirements, so that the module cache has all of them and no network is needed.
func build(t *testing.T, example string) program {
	checkout := testkit.Must(filepath.Abs("../.."))(t)
	p := program{t: t, dir: t.TempDir()}
	p.binary = filepath.Join(p.dir, example)
	testkit.Check(t, os.CopyFS(p.dir, os.DirFS(filepath.Join(checkout, "examples", example))))
	goMod := strings.Replace(read(filepath.Join(checkout, "go.mod")), "module "+module, "module example.com/outside", 1)
	p.write("go.mod", goMod+fmt.Sprintf("\nrequire %[1]s v0.0.0\n\nreplace %[1]s => %q\n", module, checkout))
	p.write("go.sum", read(filepath.Join(checkout, "go.sum")))
	command := exec.CommandContext(t.Context(), "go", "build", "-o", p.binary, ".")
	command.Dir = p.dir
	command.Env = append(os.Environ(), "GOWORK=off", "GOPROXY=off")
	if output, err := command.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return p
}

// read returns "" for a file that does not exist yet.
func read(path string) string {
	content, _ := os.ReadFile(path)
	return string(content)
}

func (p program) write(name, content string) {
	testkit.Check(p.t, os.WriteFile(filepath.Join(p.dir, name), []byte(content), 0o600))
}

func (p program) start(arguments ...string) *testbed.Command {
	command := testkit.Must(testbed.StartCommand(p.dir, p.binary, arguments...))(p.t)
	p.t.Cleanup(func() { command.Stop(syscall.SIGKILL) })
	return command
}

// expect runs a command to its end, and wants an exit code and a text in its output or its log.
func (p program) expect(code int, text string, arguments ...string) {
	p.t.Helper()
	command := p.start(arguments...)
	if got := command.Wait(); got != code || !strings.Contains(command.Output()+command.Log(), text) {
		p.t.Fatalf("%v: exit code %d, want %d and %q:\n%s%s", arguments, got, code, text, command.Output(), command.Log())
	}
}

func newDatabase(t *testing.T) *testbed.Database {
	database := testbed.NewDatabase(t, testbed.SharedPostgres(t))
	t.Setenv("DATABASE_URL", database.URL)
	return database
}

const flights, seats = 3, 40

func bookSeats(database *testbed.Database) {
	database.Exec(fmt.Sprintf(`INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
		SELECT 'flight', 'RL' || flight, 'Booked', jsonb_build_object('seat', seat::text)
		FROM generate_series(1, %d) seat, generate_series(1, %d) flight ORDER BY seat, flight`, seats, flights))
}

// expectSeatsInOrder takes a pattern whose group is a seat's number.
func expectSeatsInOrder(t *testing.T, pattern, text string) {
	t.Helper()
	matches := regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1)
	for i, match := range matches {
		if match[1] != fmt.Sprint(i+1) {
			t.Fatalf("seat %s came in place %d:\n%s", match[1], i+1, text)
		}
	}
	if len(matches) != seats {
		t.Fatalf("%d seats, want %d:\n%s", len(matches), seats, text)
	}
}

func TestEmbedded(t *testing.T) {
	database := newDatabase(t)
	running := build(t, "embedded").start()
	testkit.Eventually(t, "Init to create the outbox", func() bool {
		return database.Number("SELECT count(*) FROM pg_tables WHERE tablename = 'outbox'") == 1
	})
	bookSeats(database)
	testkit.Eventually(t, "every event", func() bool { return strings.Count(running.Output(), "\n") >= flights*seats })
	if code := running.Stop(syscall.SIGTERM); code != 0 {
		t.Errorf("exit code %d:\n%s", code, running.Log())
	}
	for flight := 1; flight <= flights; flight++ {
		expectSeatsInOrder(t, fmt.Sprintf(`RL%d (\d+)`, flight), running.Output())
	}
}

func TestCustomSink(t *testing.T) {
	database := newDatabase(t)
	relay := build(t, "custom-sink")
	archive := filepath.Join(relay.dir, "archive")
	t.Setenv("ARCHIVE", archive)

	relay.write("typo.yaml", strings.Replace(read(filepath.Join(relay.dir, "relay.yaml")), "directory:", "dirctory:", 1))
	relay.expect(2, `typo.yaml:9: pipelines.flights.sinks.archive: unknown key "dirctory"; did you mean "directory"?`, "check", "-c", "typo.yaml")
	relay.expect(1, "create the directory", "doctor")
	testkit.Check(t, os.Mkdir(archive, 0o700))
	relay.expect(0, "", "init")
	relay.expect(0, "flights/archive", "doctor")

	database.Exec(`INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
		VALUES ('flight', 'large', 'Booked', to_jsonb(repeat('x', 2000)))`)
	bookSeats(database)
	port := testbed.FreePort()
	running := relay.start("run", "--listen", testbed.Loopback(port))
	testkit.Eventually(t, "the metric to count every event", func() bool {
		delivered, _ := testbed.Metric(port, "relay_events_delivered_total", `route="flights/archive"`)
		return delivered == flights*seats
	})
	if code := running.Stop(syscall.SIGTERM); code != 0 {
		t.Errorf("exit code %d:\n%s", code, running.Log())
	}
	for flight := 1; flight <= flights; flight++ {
		expectSeatsInOrder(t, `seat\W+(\d+)`, read(filepath.Join(archive, fmt.Sprintf("flight-RL%d.log", flight))))
	}
	relay.expect(0, "the payload has 2002 bytes; raise max_size", "parked", "list")
}
