// Package producer implements the Kafka sink.
//
// An idempotent producer must itself resend a batch whose outcome is unknown,
// so for such a batch the client is the layer that retries. A call that times
// out leaves its records with the client, and the partition's next call waits
// for them. Their events are accepted without a new record when they come again.
package producer

import (
	"context"
	"crypto/tls"
	"fmt"
	"math"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/backoff"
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

// Features implements relay.Sink.
func (s *Sink) Features() relay.SinkFeatures {
	return relay.SinkFeatures{
		DefaultTimeout: s.Timeout,
		Check:          s.check,
		Passive:        s.passive,
		Compaction:     s,
		TypedChanges:   s.Format.NeedsTypedChanges(),
	}
}

// passive returns the same sink, but it creates no topic and fences no writer.
func (s *Sink) passive() relay.Sink {
	passive := *s
	passive.CreateTopics = false
	passive.TokenTopic = ""
	return &passive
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
	topics      map[string]*topicState
	missing     map[string]missingTopic

	mutex        sync.Mutex
	batchLimits  map[string]int32
	laneProgress map[relay.Lane]*laneProgress
}

var resendPolicy = backoff.Policy{Base: 100 * time.Millisecond, Max: 2 * time.Second}

// Connect also loads the topic, unless its name depends on the event.
func (s *Sink) Connect(ctx context.Context, options relay.WriteOptions) (_ relay.Writer, err error) {
	w := &writer{
		sink: s, options: options, replicas: newReplicaGuard(),
		partitioner:  kgo.StickyKeyPartitioner(s.Hasher).ForTopic(""),
		topics:       map[string]*topicState{},
		missing:      map[string]missingTopic{},
		batchLimits:  map[string]int32{},
		laneProgress: map[relay.Lane]*laneProgress{},
	}
	// The broker itself fences a transactional producer.
	if s.TokenTopic == "" {
		w.gate.leading = options.Leading
	}
	if w.connection, _, err = s.connectionOptions(ctx, options.Timeout, &w.gate); err != nil {
		return nil, err
	}
	if w.encoder, err = s.Format.NewEncoder(ctx, options); err != nil {
		return nil, err
	}
	if s.TokenTopic != "" {
		return w.startTransactor(ctx)
	}
	if err := w.start(ctx); err != nil {
		return nil, err
	}
	return w, nil
}

// start makes the producer and its first requests. After an error there is nothing to close.
func (w *writer) start(ctx context.Context, more ...kgo.Opt) (err error) {
	if w.client, err = w.newClient(ctx, append(w.producerOptions(), more...)); err != nil {
		return err
	}
	if name, fixed := w.sink.Topic.Literal(); fixed {
		if _, err = w.topic(ctx, []byte(name)); err != nil {
			w.Close()
		}
	}
	return err
}

// newClient returns a client that a broker has answered.
func (w *writer) newClient(ctx context.Context, options []kgo.Opt) (*kgo.Client, error) {
	client, err := kgo.NewClient(options...)
	if err != nil {
		return nil, relay.Misconfigured.Wrap(err)
	}
	if err := client.Ping(ctx); err != nil {
		client.Close()
		return nil, w.sink.cannotConnect(err)
	}
	return client, nil
}

// connectionOptions reads the TLS files and sets up the login. It also names the SASL mechanism, if that is used without TLS.
func (s *Sink) connectionOptions(ctx context.Context, timeout time.Duration, gate *gate) (_ []kgo.Opt, loginWithoutTLS string, _ error) {
	tlsConfig, err := s.TLS()
	if err != nil {
		return nil, "", relay.Misconfigured.Wrap(err)
	}
	mechanisms, err := s.SASL(ctx)
	if err != nil {
		return nil, "", err
	}
	dialer := newDialer(timeout, tlsConfig, s.TLS)
	if tlsConfig == nil && len(mechanisms) > 0 {
		loginWithoutTLS = mechanisms[0].Name()
	}
	gated := func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dialer.dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return gatedConn{conn, gate}, nil
	}
	return []kgo.Opt{
		kgo.ClientID("relay"), kgo.SeedBrokers(s.Seeds...), kgo.Dialer(gated), kgo.SASL(mechanisms...), kgo.DisableClientMetrics(),
	}, loginWithoutTLS, nil
}

// requestOptions are those of each client that the writer keeps.
func (w *writer) requestOptions() []kgo.Opt {
	return append(slices.Clone(w.connection),
		kgo.RetryBackoffFn(resendPolicy.Delay),
		kgo.MetadataMinAge(250*time.Millisecond),
		kgo.RequestTimeoutOverhead(min(max(w.options.Timeout, time.Second), 15*time.Minute)),
	)
}

func (w *writer) producerOptions() []kgo.Opt {
	options := append(w.requestOptions(),
		kgo.WithHooks(&w.logins),
		kgo.RequestRetries(0),
		kgo.ProduceRequestTimeout(max(w.options.Timeout, 100*time.Millisecond)),
		kgo.RequiredAcks(kgo.AllISRAcks()),
		kgo.ProducerLinger(0),
		kgo.ProducerBatchCompression(w.sink.Codec),
		kgo.ProducerBatchMaxBytesFn(w.batchLimit),
		kgo.RecordPartitioner(kgo.ManualPartitioner()),
		// The route bounds what is in flight, and Produce must never block.
		kgo.MaxBufferedRecords(math.MaxInt32),
		kgo.ProducerOnDataLossDetected(func(topic string, partition int32) {
			w.options.Warn("data_loss", fmt.Sprintf("the broker may have lost acknowledged records of %s partition %d; "+
				"check min.insync.replicas and unclean.leader.election.enable, "+
				"and send them again with `relay replay ROUTE --from TIME`, from a time before the loss", topic, partition))
		}),
	)
	if w.sink.MaxRequestSize > 0 {
		const sizePrefix = 4 // The client does not count it.
		options = append(options, kgo.BrokerMaxWriteBytes(int32(w.sink.MaxRequestSize-sizePrefix)))
	}
	return options
}

func (w *writer) Features() relay.WriterFeatures {
	features := relay.WriterFeatures{Confirm: w.confirm, Reread: w.reread}
	if name, fixed := w.sink.Topic.Literal(); fixed {
		features.Destination = name
	}
	return features
}

func (w *writer) Limits() relay.CallLimits {
	return relay.CallLimits{Events: 2000, Bytes: 1 << 20, Serial: true}
}

func (w *writer) Close() { w.client.Close() }
