package kafka_test

import (
	"cmp"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/cloudtest"
	"github.com/relay/relay/internal/testkit"
)

func TestCloudEventsAreReadByTheSDK(t *testing.T) {
	for _, mode := range []string{"", "structured"} {
		p := newTopic(t, testbed.SharedKafka(t), 1)
		p.config.Format, p.config.CloudEvents.Mode = "cloudevents", mode
		driver, cases := p.connect(), cloudtest.Cases()
		for _, each := range cases {
			driver.Expect("accepted", each.Event)
		}
		messages := testkit.Must(p.broker.Read(p.config.Topic))(t)
		for i, each := range cases {
			each.Check(t, cmp.Or(mode, "binary"), "ce_", messages[i])
			tombstone := each.Event.Payload == nil && mode == ""
			if got := messages[i]; got.Headers["aggregate_id"] != each.Event.AggregateID || got.Headers["replay"] != each.Event.Replay || (got.Body == nil) != tombstone {
				t.Errorf("event %s in mode %q has the key and headers %v, and the value %q", each.Event.ID, mode, got.Headers, got.Body)
			}
		}
	}
}
