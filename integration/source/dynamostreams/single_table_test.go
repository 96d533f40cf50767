package dynamostreams_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed/fakestreams"
	"github.com/relay/relay/source/dynamostreams"
)

func (c *consumer) putItem(kinesis bool, id, attributes string) {
	body := fmt.Sprintf(`"Keys":{"id":{"S":%q}},"NewImage":{"id":{"S":%[1]q},%s}`, id, attributes)
	if kinesis {
		body = strings.Replace(fakestreams.KinesisData(fakestreams.Table, body, time.Now()), "MODIFY", "INSERT", 1)
	}
	c.Put(c.Open()[0], body)
}

func (c *consumer) expectNoEventsWarning(want bool) {
	c.t.Helper()
	report := &relay.Report{}
	c.source.Features().CheckRoute(c.t.Context(), report, "route", c.at)
	doctor := slices.ContainsFunc(report.Findings(), func(f relay.Finding) bool { return f.Check == "no_events" })
	if gauge := c.metric("relay_stream_no_event_found"); doctor != want || (gauge == 1) != want {
		c.t.Errorf("doctor warns: %v; the gauge is %v", doctor, gauge)
	}
}

func TestSingleTableIgnoresOrdersAndSaysIfItFindsNoEvent(t *testing.T) {
	t.Parallel()
	for name, kinesis := range map[string]bool{"streams": false, "kinesis": true} {
		t.Run(name, func(t *testing.T) {
			c := onFake(t, fakestreams.Options{Shards: 1, Kinesis: kinesis}, func(config *dynamostreams.Config) { config.Capture = "outbox" })
			c.putItem(kinesis, "order1", `"total":{"N":"5"}`)
			c.drain()
			c.expectIDs()
			c.expectNoEventsWarning(true)

			c.putItem(kinesis, "event", `"event_type":{"S":"Placed"}`)
			c.putItem(kinesis, "malformed", `"payload":{"S":"{}"}`)
			c.drain()
			c.putItem(kinesis, "order2", `"total":{"N":"5"}`)
			c.drain()
			c.expectIDs("event", "malformed")
			c.expectNoEventsWarning(false)
			if ignored := c.metric("relay_stream_ignored_items_total"); c.events[0].Fault != nil || c.events[1].Fault == nil || ignored != 2 {
				t.Errorf("defects %v and %v; %v items ignored", c.events[0].Err(), c.events[1].Err(), ignored)
			}
		})
	}
}

func TestRunningRouteSaysThatAWrongAttributeFindsNoEvent(t *testing.T) {
	c := onFake(t, fakestreams.Options{Shards: 1}, func(config *dynamostreams.Config) { config.Attribute = "events" })
	c.putItem(false, "order", `"outbox":{"M":{"id":{"S":"e"},"event_type":{"S":"Placed"}}}`)
	c.until(func() bool { return c.metric("relay_stream_no_event_found") == 1 })
	c.expectNoEventsWarning(true)
}
