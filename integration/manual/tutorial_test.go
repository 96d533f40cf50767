package manual

import (
	"context"
	"errors"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

const tutorialTopic = "flight.events"

// tutorial changes only the port of the status page, which a parallel test may be using.
func tutorial(t *testing.T) []step {
	return readPage(t, "tutorial.md", "127.0.0.1:9642", testbed.Loopback(testbed.FreePort()))
}

func TestTutorialOnKafka(t *testing.T) {
	t.Parallel()
	broker := testbed.SharedKafka(t)
	t.Cleanup(func() {
		testkit.Check(t, broker.Admin(func(ctx context.Context, admin *kadm.Client) error {
			_, err := admin.DeleteTopics(ctx, tutorialTopic)
			return err
		}))
	})
	database := testbed.NewDatabase(t, testbed.SharedPostgres(t))
	newShell(t, "DATABASE_URL="+database.URL, "KAFKA_BROKERS="+broker.Address).withPython().run(tutorial(t))

	var got []string
	for _, message := range testkit.Must(broker.Read(tutorialTopic))(t) {
		got = append(got, message.Headers["aggregate_id"]+" "+message.Headers["event_type"]+" "+string(message.Body))
	}
	first, second := `RL101 FlightBooked {"seat": "12A"}`, `RL101 FlightBooked {"seat": "12C"}`
	if want := []string{first, second, first, second}; !slices.Equal(got, want) {
		t.Errorf("the topic has %q, want %q", got, want)
	}
}

func TestTutorialInTheSandbox(t *testing.T) {
	t.Parallel()
	testbed.SharedPostgres(t) // This skips the test on a machine that cannot run Postgres.
	programs := testkit.Must(buildPrograms())(t)
	sandbox := testkit.Must(testbed.StartCommand(t.TempDir(), filepath.Join(programs, "sandbox")))(t)
	t.Cleanup(func() {
		if status := sandbox.Stop(syscall.SIGINT); status != 0 {
			t.Errorf("the sandbox exited with %d:\n%s", status, sandbox.Log())
		}
	})
	testkit.Check(t, sandbox.Await(func() error {
		if !strings.Contains(sandbox.Output(), "are ready") {
			return errors.New("the sandbox is not ready")
		}
		return nil
	}))

	steps := tutorial(t)
	start := slices.IndexFunc(steps, func(each step) bool { return each.text == "go run ./integration/sandbox\n" })
	anyPort := regexp.MustCompile(`:\d+`)
	if start < 0 || !matches(anyPort.ReplaceAllString(steps[start].output, ":…"), sandbox.Output()) {
		t.Fatalf("the tutorial does not show the sandbox's output:\n%s", sandbox.Output())
	}
	// The reader pastes what the sandbox printed.
	steps[start] = step{text: sandbox.Output()}
	newShell(t).withPython().run(steps)
}
