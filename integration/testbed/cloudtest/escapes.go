package cloudtest

import (
	"net/url"
	"strings"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

// PercentDecoded undoes the encoding that the HTTP and NATS bindings ask for, which the SDK leaves to its caller.
func PercentDecoded(t *testing.T, headers map[string][]string, body []byte) testbed.Message {
	t.Helper()
	message := testbed.Message{Headers: map[string]string{}, Body: body}
	for name, values := range headers {
		name = strings.ToLower(name)
		if message.Headers[name] = values[0]; strings.HasPrefix(name, "ce-") {
			message.Headers[name] = testkit.Must(url.PathUnescape(values[0]))(t)
		}
	}
	return message
}
