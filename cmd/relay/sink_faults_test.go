package main

import (
	"fmt"
	"strings"
	"testing"

	"github.com/relay/relay/internal/config"
)

func TestEveryFaultOfASinksSectionIsReported(t *testing.T) {
	const text = `pipelines:
  p:
    source: {type: postgres-poll, url: 'postgres://db/app'}
    sinks:
      k: {type: kafka, brokers: [one, two], topic: t, sasl: {mechanism: aws-msk-iam, username: u, role_arn: x}}
      w: {type: webhook, url: 'https://example.test/in', authorization: é, authorization_header: Host}
`
	_, err := config.Parse("relay.yaml", []byte(text), adapters, func(string) (string, bool) { return "", false })
	for _, want := range []string{"entry 1", "entry 2", "remove username", "needs TLS", "role_arn", "a header cannot hold", "X-Api-Key"} {
		if !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%q is missing from %v", want, err)
		}
	}
}
