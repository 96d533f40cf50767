package kafka_test

import (
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/sink/kafka"
)

func TestCompactedTopicSkipsATruncateAndRejectsAKeylessRow(t *testing.T) {
	for _, exactlyOnce := range []bool{false, true} {
		broker, name := testbed.SharedKafka(t), testbed.Name(t)
		testkit.Check(t, broker.CreateTopic(name, 1, "cleanup.policy=compact"))
		p := &topic{t, broker, kafka.Config{Brokers: []string{broker.Address}, Topic: name, Keys: format.Keys{Format: "debezium"}, ExactlyOnce: exactlyOnce}}
		events := sinkdriver.Events("a", "a", "a", "a")
		for i, key := range []string{`{"id":1}`, "", `{"id":1}`, ""} {
			events[i].Headers = []relay.Header{{Name: format.HeaderChangeKey, Value: key}}
		}
		events[1].Type, events[1].Barrier = "truncate", true
		driver := p.connect()
		for _, event := range events[:3] {
			driver.Expect("accepted", event)
		}
		if !driver.Warned("truncate_skipped") {
			t.Error("the truncate was not reported")
		}
		if reason := driver.Expect("rejected", events[3])[0].Err.Error(); !strings.Contains(reason, "has no key") || strings.Contains(reason, "max.message.bytes") {
			t.Errorf("the reason is %q", reason)
		}
		if transactor := driver.Writer.Features().Transactor; transactor != nil {
			testkit.Must(transactor.Prepare(t.Context()))(t)
			testkit.Check(t, transactor.Commit(t.Context()))
		}
		p.expectLog("e1 e3")
	}
}
