package integration

import (
	"fmt"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

// An event needs two allocations, for itself and its bytes, all the way from Postgres to Kafka.
// What calls, pages and renewals need is spread so thin that a third shows.
func TestAllocationsPerEvent(t *testing.T) {
	t.Parallel()
	const events = 100_000
	onEachPostgresSource(t, func(t *testing.T, source func(string) string) {
		broker, topic := testbed.SharedKafka(t), testbed.Name(t)
		testkit.Check(t, broker.CreateTopic(topic, 6))
		d := newDeployment(t, testbed.SharedPostgres(t))
		d.lease = "1m" // Losing it would read events twice.
		d.configure(source(d.URL), destination{yaml: fmt.Sprintf("type: kafka, brokers: [%q], topic: %s", broker.Address, topic)})
		d.expect(0, "init")
		daemon, writer := d.daemon(), d.Session()
		daemon.awaitLog("relaying")
		allocations := func() float64 { return testkit.Must(testbed.Metric(daemon.port, "go_memstats_mallocs_total"))(t) }

		writer.Exec(fmt.Sprintf(`BEGIN; INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
			SELECT 'flight', 'flight-' || n %% 10000, 'FlightBooked', to_jsonb(repeat('x', 254)) FROM generate_series(1, %d) n`, events))
		before := allocations()
		writer.Exec("COMMIT")
		// Each scrape allocates too, so the wait is on the broker.
		testkit.Check(t, broker.AwaitRecords(topic, events))
		each := (allocations() - before) / events
		if t.Logf("%.2f allocations for each event", each); each >= 3 {
			t.Fail()
		}
	})
}
