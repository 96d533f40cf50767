package integration

import (
	"fmt"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

func TestUnfitTopicIsParkedWithAdviceThatDeliversIt(t *testing.T) {
	t.Parallel()
	broker, prefix := testbed.SharedKafka(t), testbed.Name(t)
	testkit.Check(t, broker.CreateTopic(prefix+".Billing-Invoice", 1))
	sink := func(placeholder string) destination {
		return destination{yaml: fmt.Sprintf("type: kafka, brokers: [%q], topic: '%s.%s', parked: {retry_every: 100ms}", broker.Address, prefix, placeholder)}
	}
	d := deploy(t, sink("{aggregate_type}"))
	d.Exec(`INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload) VALUES ('Billing::Invoice', '1', 'Paid', '{}')`)
	daemon := d.daemon()
	testkit.Eventually(t, "the event is parked", func() bool { return d.Number("SELECT count(*) FROM relay.parked") == 1 })
	daemon.stopCleanly()
	testkit.Check(t, contains(d.expect(0, "parked", "list", "--json").Output(), "write {aggregate_type|slug} in the template"))

	d.configure(polling(d.URL), sink("{aggregate_type|slug}"))
	d.daemon().awaitMetric("relay_events_delivered_total", equals(1))
	messages := testkit.Must(broker.Read(prefix + ".Billing-Invoice"))(t)
	if len(messages) != 1 || messages[0].Headers["aggregate_type"] != "Billing::Invoice" {
		t.Errorf("the topic has %v", messages)
	}
}
