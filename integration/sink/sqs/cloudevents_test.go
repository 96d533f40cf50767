package sqs_test

import (
	"cmp"
	"testing"

	"github.com/relay/relay/format"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/cloudtest"
	"github.com/relay/relay/integration/testbed/fakesqs"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/sink/sqs"
)

func TestCloudEventsAreReadByTheSDK(t *testing.T) {
	for _, mode := range []string{"", "binary"} {
		queue := testbed.Own(fakesqs.Start("events.fifo", fakesqs.Behaviour{}))(t)
		config := sqs.Config{QueueURL: queue.URL, Endpoint: queue.Endpoint, Keys: format.Keys{Format: "cloudevents", CloudEvents: format.CloudEvents{Mode: mode}}}
		driver, cases := sinkdriver.Connect(t, testkit.Must(sqs.New(config))(t)), cloudtest.Cases()
		for _, each := range cases {
			driver.Expect("accepted", each.Event)
		}
		messages := testkit.Must(queue.Read())(t)
		for i, each := range cases {
			each.Check(t, cmp.Or(mode, "structured"), "ce_", messages[i])
		}
	}
}
