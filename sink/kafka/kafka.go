// Package kafka sends events to Kafka, with acks=all and an idempotent producer.
package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"hash/fnv"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/sink/kafka/internal/producer"
)

// Config configures the sink "kafka". A zero value means the default.
type Config struct {
	// Brokers are "host:port" addresses from which to discover the cluster. Required.
	Brokers []string `yaml:"brokers" relay:"server"`
	// Topic is a name, which may hold {aggregate_type}, {event_type} and {header.NAME}. With the format or the preset
	// "debezium" it defaults to Debezium's topics. Required unless the format or the preset is "debezium".
	Topic       string `yaml:"topic" relay:"destination,label,template"`
	format.Keys `yaml:",inline"`
	// Compression is "snappy", "lz4", "zstd", "gzip" or "none". The default is "snappy", or "none" for Azure Event Hubs.
	Compression string `yaml:"compression" choices:"snappy,lz4,zstd,gzip,none"`
	// MaxRequestSize is the size of the largest request that relay sends to a broker, from "2KiB" to "1GiB". An event that
	// does not fit in one request is rejected. The default is 100MiB, or 1040000 for Azure Event Hubs.
	MaxRequestSize int `yaml:"max_request_size" unit:"bytes"`
	// Partitioner is "murmur2" as in Java, "crc32" as in librdkafka, or "fnv1a" as in Sarama. Changing it moves aggregates
	// between partitions. The default is "murmur2".
	Partitioner string `yaml:"partitioner" choices:"murmur2,crc32,fnv1a"`
	// UseNewPartitions spreads aggregates over partitions that are added to a topic. That moves aggregates, so a consumer that
	// is behind can see them out of order; see docs/reference/sinks.md#adding-partitions. The default is false.
	UseNewPartitions bool `yaml:"use_new_partitions"`
	// ExistingTopicsOnly stops relay from asking the broker to create a missing topic.
	ExistingTopicsOnly bool `yaml:"existing_topics_only"`
	// ExactlyOnce sends events in Kafka transactions, so that a read_committed consumer sees no duplicate; see
	// docs/concepts/failures.md#exactly-once. A target cannot have this key.
	ExactlyOnce bool `yaml:"exactly_once"`
	// TransactionsTopic is the compacted topic that ExactlyOnce needs. Any number of routes may share one. The default is
	// "relay.transactions".
	TransactionsTopic string `yaml:"transactions_topic"`
	// TLS is "true" for TLS on the defaults, or else has the keys below, whose files are PEM. The default is plain text.
	TLS *TLS `yaml:"tls"`
	// SASL turns on authentication. The default is none.
	SASL *SASL `yaml:"sasl"`
}

var codecs = map[string]kgo.CompressionCodec{
	"none":   kgo.NoCompression(),
	"snappy": kgo.SnappyCompression(),
	"lz4":    kgo.Lz4Compression(),
	"zstd":   kgo.ZstdCompression(),
	"gzip":   kgo.GzipCompression(),
}

var hashers = map[string]kgo.PartitionerHasher{
	"murmur2": nil, // franz-go's own default
	"crc32": func(key []byte, partitions int) int {
		return int(crc32.ChecksumIEEE(key) % uint32(partitions))
	},
	"fnv1a": kgo.SaramaCompatHasher(func(key []byte) uint32 {
		hash := fnv.New32a()
		_, _ = hash.Write(key) // A hash never fails.
		return hash.Sum32()
	}),
}

// New returns the sink. It reads any TLS files, but does not connect.
func New(config Config) (relay.Sink, error) {
	topic, topicErr := parseTopic(config.Topic)
	sinkFormat, formatErr := format.New(config.Keys, format.Kafka)
	usual := defaultsFor(config.Brokers)
	codec, codecErr := choose("compression", cmp.Or(config.Compression, usual.compression), codecs)
	hasher, hasherErr := choose("partitioner", cmp.Or(config.Partitioner, "murmur2"), hashers)
	_, tlsErr := config.TLS.load()
	tokenTopic, tokenErr := config.tokenTopic()
	err := errors.Join(checkBrokers(config.Brokers), topicErr, tokenErr, formatErr, codecErr,
		checkRequestSize(config.MaxRequestSize), hasherErr, tlsErr, config.SASL.check(config.TLS != nil))
	if err != nil {
		return nil, err
	}
	return &producer.Sink{
		Seeds:            config.Brokers,
		Topic:            topic,
		Format:           sinkFormat,
		Codec:            codec,
		Hasher:           hasher,
		CreateTopics:     !config.ExistingTopicsOnly,
		UseNewPartitions: config.UseNewPartitions,
		TokenTopic:       tokenTopic,
		TLS:              config.TLS.load,
		SASL:             func(ctx context.Context) ([]sasl.Mechanism, error) { return config.SASL.mechanisms(ctx, config.TLS) },
		MaxRequestSize:   cmp.Or(config.MaxRequestSize, usual.maxRequestSize),
		Timeout:          usual.timeout,
	}, nil
}

func (c Config) tokenTopic() (string, error) {
	name := cmp.Or(c.TransactionsTopic, "relay.transactions")
	if err := producer.CheckTopicName(name); err != nil {
		return "", &relay.ConfigError{Key: "transactions_topic", Problem: err.Error()}
	}
	if !c.ExactlyOnce {
		return "", nil
	}
	return name, nil
}

func choose[T any](key, name string, choices map[string]T) (T, error) {
	choice, found := choices[name]
	if !found {
		names := strings.Join(slices.Sorted(maps.Keys(choices)), ", ")
		return choice, &relay.ConfigError{Key: key, Problem: fmt.Sprintf("unknown value %q; use one of %s", name, names)}
	}
	return choice, nil
}

func checkBrokers(brokers []string) error {
	if len(brokers) == 0 {
		return &relay.ConfigError{Key: "brokers", Problem: "required; list at least one, like [localhost:9092]"}
	}
	var errs []error
	for i, broker := range brokers {
		host, port, err := net.SplitHostPort(broker)
		if _, portErr := strconv.ParseUint(port, 10, 16); err != nil || portErr != nil || host == "" || strings.ContainsAny(host, "@/ ") {
			errs = append(errs, &relay.ConfigError{Key: "brokers", Problem: fmt.Sprintf("entry %d is not an address; "+
				"write it as host:port, like localhost:9092", i+1)})
		}
	}
	return errors.Join(errs...)
}

func checkRequestSize(size int) error {
	if size != 0 && (size < 2<<10 || size > 1<<30) {
		return &relay.ConfigError{Key: "max_request_size", Problem: "out of range; use 2KiB to 1GiB"}
	}
	return nil
}

func parseTopic(text string) (format.Template, error) {
	if text == "" {
		return nil, &relay.ConfigError{Key: "topic", Problem: `required; give a name, or a template like "{aggregate_type}.events"`}
	}
	template, err := format.ParseTemplate(text)
	if err == nil {
		name, whole := template.Literal()
		if !whole {
			name += "x" // The shortest value that a placeholder could have.
		}
		err = producer.CheckTopicName(name)
	}
	if err != nil {
		return nil, &relay.ConfigError{Key: "topic", Problem: err.Error()}
	}
	return template, nil
}
