package main

import (
	"testing"
	"time"

	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/testkit"
)

func TestWebhookWaitsAsLongAsStandardWebhooksAdvises(t *testing.T) {
	const text = "pipelines: {p: {source: {type: postgres-poll, url: 'postgres://db/app'}, sinks: {s: {type: webhook, url: 'https://example.test/in'}}}}"
	parsed := testkit.Must(config.Parse("relay.yaml", []byte(text), adapters, func(string) (string, bool) { return "", false }))(t)
	if timeout := parsed.Routes()[0].Timeout; timeout != 15*time.Second {
		t.Errorf("the timeout is %s", timeout)
	}
}
