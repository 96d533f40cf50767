package stdout_test

import (
	"bytes"
	"testing"

	"github.com/relay/relay/format"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/cloudtest"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/sink/stdout"
)

func TestCloudEventsAreReadByTheSDK(t *testing.T) {
	var output bytes.Buffer
	driver := sinkdriver.Connect(t, testkit.Must(stdout.New(stdout.Config{Keys: format.Keys{Format: "cloudevents"}, Output: &output}))(t))
	for _, each := range cloudtest.Cases() {
		driver.Expect("accepted", each.Event)
		line := testkit.Must(output.ReadBytes('\n'))(t)
		each.Check(t, "structured", "ce_", testbed.Message{Headers: map[string]string{"content-type": "application/cloudevents+json"}, Body: line})
	}
}
