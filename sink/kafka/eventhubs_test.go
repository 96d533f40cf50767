package kafka_test

import (
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/sink/kafka"
	"github.com/relay/relay/sink/kafka/internal/producer"
)

// New does not connect, so no such host is contacted.
func TestEventHubsHasDefaultsOfItsOwn(t *testing.T) {
	for _, c := range []struct {
		config  kafka.Config
		codec   kgo.CompressionCodec
		size    int
		timeout time.Duration
	}{
		{kafka.Config{Brokers: []string{"example.ServiceBus.windows.net.:9093"}}, kgo.NoCompression(), 1_040_000, 30 * time.Second},
		{kafka.Config{Brokers: []string{"example.servicebus.windows.net:9093"}, Compression: "gzip", MaxRequestSize: 250_000}, kgo.GzipCompression(), 250_000, 30 * time.Second},
		{kafka.Config{Brokers: []string{"servicebus.windows.net.example:9093"}}, kgo.SnappyCompression(), 0, 0},
	} {
		c.config.Topic = "events"
		sink, _ := testkit.Must(kafka.New(c.config))(t).(*producer.Sink)
		if sink.Codec != c.codec || sink.MaxRequestSize != c.size || sink.Timeout != c.timeout {
			t.Errorf("%s: %v, %d, %s", c.config.Brokers, sink.Codec, sink.MaxRequestSize, sink.Timeout)
		}
	}
}
