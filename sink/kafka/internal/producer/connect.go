// Package producer is the machinery of the Kafka sink.
//
// An idempotent producer must itself resend a batch whose outcome is unknown,
// so for such a batch the client is the layer that retries. A call that times
// out leaves its records with the client, and the route's retry waits for them
// instead of producing them again.
package producer

import (
	"context"
	"crypto/tls"
	"fmt"
	"math"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/tlsx"
)

// Sink implements relay.Sink.
type Sink struct {
	Seeds        []string
	Topic        format.Template
	Format       format.Format
	Codec        kgo.CompressionCodec
	Hasher       kgo.PartitionerHasher
	CreateTopics bool
	// UseNewPartitions lets aggregates move when a topic gains partitions.
	UseNewPartitions bool
	// TokenTopic is empty unless events are sent in transactions.
	TokenTopic string
	// MaxRequestSize is 0 for the client's own limit.
	MaxRequestSize int
	// Timeout is 0 unless the service needs a longer one than other sinks do.
	Timeout time.Duration
	// TLS returns nil for plain text.
	TLS  func() (*tls.Config, error)
	SASL func(context.Context) ([]sasl.Mechanism, error)
}

type writer struct {
	sink     *Sink
	options  relay.WriteOptions
	encoder  format.Encoder
	client   *kgo.Client
	gate     gate
	logins   loginWatch
	replicas *replicaGuard
	// connection is what another client needs to reach the same cluster.
	connection []kgo.Opt

	// Only Lane uses these.
	partitioner kgo.TopicPartitioner
	name        []byte
	keyHolder   kgo.Record
	routes      map[string]*topicRoute
	missing     map[string]missingTopic

	mutex        sync.Mutex
	batchLimits  map[string]int32
	laneProgress map[relay.Lane]*laneProgress
}

var resendPolicy = backoff.Policy{Base: 100 * time.Millisecond, Max: 2 * time.Second}

// Connect also loads the topic, unless its name depends on the event.
func (s *Sink) Connect(ctx context.Context, options relay.WriteOptions) (relay.Writer, error) {
	tlsConfig, err := s.TLS()
	if err != nil {
		return nil, relay.Misconfigured.Wrap(err)
	}
	mechanisms, err := s.SASL(ctx)
	if err != nil {
		return nil, err
	}
	encoder, err := s.Format.NewEncoder(ctx, options)
	if err != nil {
		return nil, err
	}
	w := &writer{
		sink: s, options: options, encoder: encoder, replicas: newReplicaGuard(),
		partitioner:  kgo.StickyKeyPartitioner(s.Hasher).ForTopic(""),
		routes:       map[string]*topicRoute{},
		missing:      map[string]missingTopic{},
		batchLimits:  map[string]int32{},
		laneProgress: map[relay.Lane]*laneProgress{},
	}
	// The broker itself fences a transactional producer.
	if s.TokenTopic == "" {
		w.gate.leading = options.Leading
	}
	w.connection = []kgo.Opt{kgo.ClientID("relay"), kgo.SeedBrokers(s.Seeds...), kgo.Dialer(w.dialer(tlsConfig)), kgo.SASL(mechanisms...), kgo.DisableClientMetrics()}
	settings := append(slices.Clone(w.connection),
		kgo.WithHooks(&w.logins),
		kgo.RequestRetries(0),
		kgo.RetryBackoffFn(resendPolicy.Delay),
		kgo.MetadataMinAge(250*time.Millisecond),
		kgo.RequestTimeoutOverhead(min(max(options.Timeout, time.Second), 15*time.Minute)),
		kgo.ProduceRequestTimeout(max(options.Timeout, 100*time.Millisecond)),
		kgo.RequiredAcks(kgo.AllISRAcks()),
		kgo.ProducerLinger(0),
		kgo.ProducerBatchCompression(s.Codec),
		kgo.ProducerBatchMaxBytesFn(w.batchLimit),
		kgo.RecordPartitioner(kgo.ManualPartitioner()),
		// The route bounds what is in flight, and Produce must never block.
		kgo.MaxBufferedRecords(math.MaxInt32),
		kgo.ProducerOnDataLossDetected(func(topic string, partition int32) {
			options.Warn("data_loss", fmt.Sprintf("the broker may have lost acknowledged records of %s partition %d; "+
				"check min.insync.replicas and unclean.leader.election.enable, and send them again with `relay replay ROUTE --from TIME`, from a time before the loss", topic, partition))
		}),
	)
	if s.MaxRequestSize > 0 {
		const sizePrefix = 4 // The client does not count it.
		settings = append(settings, kgo.BrokerMaxWriteBytes(int32(s.MaxRequestSize-sizePrefix)))
	}
	var connected relay.Writer = w
	if s.TokenTopic != "" {
		settings, connected = append(settings, transactionalOptions(options)...), &transactor{writer: w, id: transactionalID(options)}
	}
	if w.client, err = kgo.NewClient(settings...); err != nil {
		return nil, relay.Misconfigured.Wrap(err)
	}
	if err = w.client.Ping(ctx); err != nil {
		err = explain(fmt.Errorf("cannot connect to Kafka at %s: %w", strings.Join(s.Seeds, ","), err))
	} else if name, fixed := s.Topic.Literal(); fixed {
		_, err = w.route(ctx, []byte(name))
	}
	if t, transacts := connected.(*transactor); transacts && err == nil {
		err = t.fence(ctx)
	}
	if err != nil {
		w.Close()
		return nil, err
	}
	return connected, nil
}

func (w *writer) dialer(config *tls.Config) func(context.Context, string, string) (net.Conn, error) {
	plain := &net.Dialer{Timeout: min(w.options.Timeout, 5*time.Second)}
	dial := plain.DialContext
	if config != nil {
		dial = tlsx.Dial(plain, config, w.sink.TLS)
	}
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return gatedConn{conn, &w.gate}, nil
	}
}

func (w *writer) Limits() relay.CallLimits {
	return relay.CallLimits{Events: 2000, Bytes: 1 << 20, Serial: true}
}

func (w *writer) Close() { w.client.Close() }

// Features implements relay.Sink.
func (s *Sink) Features() relay.SinkFeatures {
	return relay.SinkFeatures{
		DefaultTimeout: s.Timeout,
		Check:          s.Examine,
		Passive:        s.Passive,
		Compaction:     s,
	}
}

// Features implements relay.Writer.
func (w *writer) Features() relay.WriterFeatures {
	return relay.WriterFeatures{Confirm: w.Confirm, Reread: w.Reread, Destination: w.Destination()}
}
