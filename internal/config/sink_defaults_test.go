package config_test

import (
	"maps"
	"testing"
	"time"

	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/sink/kafka"
)

// Parsing connects to nothing.
func TestEventHubsHasALongerDefaultTimeout(t *testing.T) {
	withKafka := config.Adapters{Sources: adapters.Sources, Sinks: map[string]config.Adapter{"kafka": config.SinkAdapter("kafka", kafka.New)}}
	for brokers, want := range map[string]time.Duration{
		"[a:1]": 10 * time.Second, "[example.servicebus.windows.net:9093]": 30 * time.Second,
		"[example.servicebus.windows.net:9093]\n        timeout: 1m": time.Minute,
	} {
		loaded, err := config.Parse("relay.yaml", []byte(edited("[a:1, b:2]", brokers)), withKafka, func(string) (string, bool) { return "", false })
		if err != nil {
			t.Fatal(err)
		}
		if got := loaded.Pipelines[0].Routes[0].Timeout; got != want {
			t.Errorf("%s: %s, want %s", brokers, got, want)
		}
	}
}

func TestSASLExtensionsKeepTheirNames(t *testing.T) {
	loaded, err := parse(edited("tls: true", `sasl: {mechanism: oauthbearer, token_url: "http://a/token", client_id: a, client_secret: b, extensions: {logicalCluster: "lkc-${N}"}}`))
	if err != nil {
		t.Fatal(err)
	}
	sink, _ := loaded.Pipelines[0].Routes[0].Sink.(sinkKeys[kafka.Config])
	if got := sink.keys.SASL.OAuth.Extensions; !maps.Equal(got, map[string]string{"logicalCluster": "lkc-8"}) {
		t.Error(got)
	}
}
