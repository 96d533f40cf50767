package integration

import (
	"context"
	"fmt"
	"iter"
	"maps"
	"math/rand/v2"
	"net/http"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/testkit"
)

// saga is examples/saga, set up as docs/guides/saga-example.md says.
type saga struct {
	*deployment
	bookings, payments *testbed.Database
	config             string
	port               int
	commands           map[string][]string
	running            map[string]*testbed.Command
}

func startSaga(t *testing.T) *saga {
	server := testbed.SharedPostgres(t)
	s := &saga{deployment: newDeployment(t, server), payments: testbed.NewDatabase(t, server), port: testbed.FreePort(), running: map[string]*testbed.Command{}}
	s.bookings, s.config = s.Database, testkit.Must(filepath.Abs("../examples/saga/relay.yaml"))(t)
	program := filepath.Join(s.dir, "saga")
	testkit.Check(t, exec.Command("go", "build", "-o", program, "../examples/saga").Run())
	t.Setenv("AWS_ENDPOINT_URL", testbed.SharedSQS(t).Endpoint)
	t.Setenv("AWS_REGION", "us-east-1")
	t.Setenv("BOOKINGS_DB", s.bookings.URL)
	t.Setenv("PAYMENTS_DB", s.payments.URL)
	for _, variable := range []string{"PAYMENTS_QUEUE", "RESULTS_QUEUE"} {
		t.Setenv(variable, strings.TrimSpace(string(testkit.Must(exec.Command(program, "queue", testbed.Name(t)+".fifo").Output())(t))))
	}
	s.expect(0, "init", "-c", s.config)
	s.commands = map[string][]string{
		"relay": {binary, "run", "-c", s.config, "--listen", "off"}, "bookings": {program, "bookings", testbed.Loopback(s.port)}, "payments": {program, "payments"},
	}
	t.Cleanup(func() {
		for name, command := range s.running {
			if command.Stop(syscall.SIGKILL); t.Failed() {
				t.Logf("%s:\n%.4000s", name, command.Log())
			}
		}
	})
	for name := range s.commands {
		s.restart(name)
	}
	testkit.Eventually(t, "both services have their tables", func() bool {
		return s.bookings.Number("SELECT count(to_regclass('bookings'))")+s.payments.Number("SELECT count(to_regclass('accounts'))") == 2
	})
	return s
}

func (s *saga) restart(name string) {
	if old := s.running[name]; old != nil && old.Stop(syscall.SIGKILL) != -1 {
		s.t.Fatalf("%s had exited by itself:\n%s", name, old.Log())
	}
	s.running[name] = testkit.Must(testbed.StartCommand(s.dir, s.commands[name][0], s.commands[name][1:]...))(s.t)
}

// keepBooking repeats each request until it is accepted, and returns how many there were. Ada's money runs out, Bob has none, and Cy has plenty.
func (s *saga) keepBooking(ctx context.Context) (count int64, err error) {
	client := http.Client{Timeout: testkit.Patience}
	for ; err == nil && backoff.Sleep(ctx, 40*time.Millisecond); count++ {
		err = testkit.Until(func() error {
			body := fmt.Sprintf(`{"flight": "RL101", "passenger": %q, "price": 70}`, []string{"Ada", "Bob", "Cy"}[count%3])
			request, _ := http.NewRequestWithContext(s.t.Context(), http.MethodPut, fmt.Sprintf("http://%s/bookings/%d", testbed.Loopback(s.port), count), strings.NewReader(body))
			request.Header.Set("traceparent", writersTrace)
			reply, err := client.Do(request)
			if err != nil {
				return err
			}
			defer reply.Body.Close()
			return contains(reply.Status, "200")
		})
	}
	return count, err
}

func (s *saga) settled() int64 {
	return s.bookings.Number("SELECT count(*) FROM bookings WHERE status <> 'pending'")
}

func TestSagaEndsPaidOnceOrCancelled(t *testing.T) {
	const killsEach, funds = 6, 1000 + 1_000_000
	s := startSaga(t)
	s.payments.Exec("INSERT INTO accounts VALUES ('Cy', 1000000)")
	booking, stopBooking := context.WithCancel(t.Context())
	defer stopBooking()
	var booked int64
	finished := make(chan error, 1)
	go func() {
		var err error
		booked, err = s.keepBooking(booking)
		finished <- err
	}()
	random := rand.New(rand.NewPCG(8, 0))
	victims := slices.Repeat(slices.Sorted(maps.Keys(s.commands)), killsEach)
	random.Shuffle(len(victims), func(i, j int) { victims[i], victims[j] = victims[j], victims[i] })
	for _, victim := range victims {
		goal := s.settled() + 1 + random.Int64N(12)
		testkit.Eventually(t, "more bookings are settled", func() bool { return s.settled() >= goal })
		s.restart(victim)
	}
	stopBooking()
	testkit.Check(t, <-finished)
	testkit.Eventually(t, "every booking is settled", func() bool { return s.settled() == booked })

	// A kill seldom falls between a commit and its acknowledgement, so every event is now repeated on purpose.
	for route, service := range map[string]string{"bookings/payments": "payments", "payments/results": "bookings"} {
		s.expect(0, "checkpoint", "reset", route, "--to", "earliest", "--yes", "-c", s.config)
		testkit.Eventually(t, service+" has ignored a repeat for every booking", func() bool {
			return len(slices.Compact(slices.Sorted(repeats(s.running[service].Log())))) == int(booked)
		})
	}

	paid := testbed.Column[string](s.bookings, "SELECT id FROM bookings WHERE status = 'paid' ORDER BY id")
	if charged := testbed.Column[string](s.payments, "SELECT booking FROM charges ORDER BY booking"); !slices.Equal(paid, charged) {
		t.Errorf("paid    %v\ncharged %v", paid, charged)
	}
	for what, numbers := range map[string][2]int64{
		"money":             {s.payments.Number("SELECT sum(balance)::bigint FROM accounts"), funds - 70*int64(len(paid))},
		"paid bookings":     {int64(len(paid)), min((booked+2)/3, 1000/70) + booked/3},
		"cancellations":     {s.bookings.Number("SELECT count(*) FROM bookings WHERE status = 'cancelled'"), booked - int64(len(paid))},
		"payment results":   {s.payments.Number("SELECT count(*) FROM outbox"), booked},
		"events with trace": {s.bookings.Number("SELECT count(*) FROM outbox WHERE headers->>'traceparent' = '" + writersTrace + "'"), 2 * booked},
	} {
		if numbers[0] != numbers[1] {
			t.Errorf("%s: %d, want %d", what, numbers[0], numbers[1])
		}
	}
	_, status, err := testbed.Get(s.port, "/bookings/1")
	testkit.Check(t, contains(fmt.Sprint(status, err), "cancelled"))
	t.Logf("%d bookings, %d of them paid, through %d kills", booked, len(paid), len(victims))
}

// repeats yields the booking of each repeat in a service's log.
func repeats(log string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for line := range strings.Lines(log) {
			if _, id, found := strings.Cut(line, " for booking "); found && !yield(id) {
				return
			}
		}
	}
}
