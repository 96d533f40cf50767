package integration

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakesqs"
	"github.com/relay/relay/internal/health"
	"github.com/relay/relay/internal/testkit"
)

type routeStatus struct {
	Leader, State, Breaker, Reason string
	Lag                            *float64 `json:"lag_seconds"`
	Parked, Deferred               int
	Problems                       []health.Advice
}

func (d *deployment) awaitStatus(what string, holds func(routeStatus) bool) {
	d.t.Helper()
	testkit.Check(d.t, testkit.Until(func() error {
		printer := d.expect(0, "status", "--json")
		if !holds(decode[struct{ Routes []routeStatus }](printer).Routes[0]) {
			return fmt.Errorf("gave up waiting until %s: %s", what, printer.Output())
		}
		return nil
	}))
}

func (s routeStatus) lagsAnHour() bool { return s.Lag != nil && *s.Lag >= 3600 && *s.Lag < 4000 }
func (s routeStatus) keepsUp() bool    { return s.Lag != nil && *s.Lag == 0 }

func TestStatusTellsTheLagWhateverRelayIsDoing(t *testing.T) {
	t.Parallel()
	for name, source := range map[string]func(string) string{"poll": polling, "wal": streaming} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			queue, sink := fakeQueue(t, "events")
			d := newDeployment(t, testbed.SharedPostgres(t))
			d.lease = "20s"
			d.configure(source(d.URL), sink)
			d.expect(0, "init")
			const old = "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, created_at) VALUES ('flight', 'a', 'Booked', now() - interval '1 hour')"
			lags := routeStatus.lagsAnHour
			if name == "wal" {
				// The WAL has the commit's own time, which a row's date does not change.
				lags = func(s routeStatus) bool { return s.Lag != nil && *s.Lag > 0 }
			}
			d.Exec(old)
			d.awaitStatus("it lags before the first run", func(s routeStatus) bool { return s.State == "stopped" && s.Leader == "" && lags(s) })

			queue.Behave(fakesqs.Behaviour{OnRequest: fakesqs.Unavailable})
			daemon := d.daemon()
			d.awaitStatus("the breaker opens", func(s routeStatus) bool {
				return s.Breaker != "closed" && s.Leader != "" && strings.Contains(s.Reason, "503") && lags(s)
			})
			queue.Behave(fakesqs.Behaviour{})
			d.awaitStatus("it heals", func(s routeStatus) bool {
				return s.State == "running" && s.Breaker == "closed" && s.Reason == "" && s.keepsUp()
			})

			daemon.Signal(syscall.SIGSTOP)
			d.Exec(old)
			d.awaitStatus("a frozen leader's lag shows", func(s routeStatus) bool { return s.Leader != "" && lags(s) })
			daemon.Signal(syscall.SIGCONT)
			d.awaitStatus("it catches up", routeStatus.keepsUp)
			daemon.stopCleanly()
			d.awaitStatus("it has stopped", func(s routeStatus) bool { return s.State == "stopped" && s.keepsUp() })
		})
	}
}

func TestStatusOnDynamoFindsTheOldestOfAllShards(t *testing.T) {
	t.Parallel()
	d := newDynamoDeployment(t)
	stream := d.onFake(8, printed)
	stream.Advance(-2 * time.Hour)
	d.drain()
	stream.Advance(time.Hour)
	stream.Pad(stream.ShardOf("old"), 2)
	stream.Book("old")
	stream.Advance(time.Hour)
	stream.Book("a", "b", "c", "d", "e", "f")
	d.awaitStatus("the old event shows", routeStatus.lagsAnHour)
	d.drain()
	d.awaitStatus("nothing is pending", routeStatus.keepsUp)
}

func TestTailPrintsNewEventsAndMovesNothing(t *testing.T) {
	t.Parallel()
	for name, source := range map[string]func(string) string{"poll": polling, "wal": streaming} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := newDeployment(t, testbed.SharedPostgres(t))
			d.configure(source(d.URL), printed)
			d.expect(0, "init")
			before := d.insert("a1")
			tail := d.start("tail", "--json")
			tail.awaitLog("following")
			after := d.insert("a2", "b1")
			tail.await(func() error { return contains(tail.Output(), "b1") })
			tail.stopCleanly()
			d.expectOnce(after, tail)
			d.expectOnce(append(before, after...), d.drain())
			testkit.Eventually(t, "its slot has gone", func() bool { return d.slots() <= 1 })
		})
	}
}

func TestTailOnDynamo(t *testing.T) {
	t.Parallel()
	d := newDynamoDeployment(t)
	stream := d.onFake(2, printed)
	stream.Book("a")
	tail := d.start("tail", "--json", "--limit", "2")
	tail.awaitLog("following")
	stream.Book("a", "b")
	if status := tail.Wait(); status != 0 {
		t.Fatalf("exit status %d", status)
	}
	d.expectOnce(stream.Committed()[1:], tail)
}
