package producer

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/panics"
)

// transactor implements relay.Transactor. Each transaction ends with a record in
// the first partition of a compacted topic, and its token names that record.
// Group offsets would do as well, but they expire.
type transactor struct {
	*writer
	// id is the transactional id in use, and blockedIDs are the route's ids that waited for a partition when the writer connected.
	id           string
	blockedIDs   []string
	coordinators coordinators
	// inOutage is set if some partition was down when the writer connected.
	inOutage bool
	// stopWatching ends watchOutage, and waits for it.
	stopWatching func()
	// admitted has the lanes that have passed admit.
	admitted sync.Map

	// openMutex guards open, which is set while a transaction is.
	openMutex sync.Mutex
	open      bool
}

func (t *transactor) Features() relay.WriterFeatures {
	features := t.writer.Features()
	features.Transactor = t
	features.Probe = t.probe
	return features
}

func transactionTimeout(options relay.WriteOptions) time.Duration {
	return min(2*options.Timeout+10*time.Second, 15*time.Minute)
}

// startTransactor chooses the transactional id, and then starts the producer with it.
func (w *writer) startTransactor(ctx context.Context) (relay.Writer, error) {
	// A coordinator that is loading or moving has to be waited for, also in the middle of a transaction.
	retries := kgo.RequestRetries(20)
	client, err := w.newClient(ctx, append(w.requestOptions(), retries))
	if err != nil {
		return nil, err
	}
	t := &transactor{writer: w, coordinators: coordinators{client, w.options}, stopWatching: func() {}}
	others, down, err := t.chooseID(ctx)
	if err == nil {
		// A dead route's open transaction keeps consumers waiting until its timeout, unless another instance takes over.
		err = w.start(ctx, retries, kgo.TransactionalID(t.id), kgo.TransactionTimeout(transactionTimeout(w.options)))
	}
	if err != nil {
		client.Close()
		return nil, err
	}
	if err := t.fence(ctx); err != nil {
		t.Close()
		return nil, err
	}
	if len(down) > 0 {
		t.startWatching(context.WithoutCancel(ctx), others, down)
	}
	return t, nil
}

// chooseID sets the id. It returns the route's other ids, and the partitions that are down.
func (t *transactor) chooseID(ctx context.Context) (others routeIDs, down laneSet, _ error) {
	ids, err := t.coordinators.releaseAll(ctx)
	if err != nil {
		return nil, nil, err
	}
	down, checkable, err := t.firstSweep(ctx, ids)
	if err != nil {
		return nil, nil, err
	}
	chosen, err := ids.choose(checkable)
	if err != nil {
		return nil, nil, err
	}
	for _, id := range ids {
		if id.status == idBlocked {
			t.blockedIDs = append(t.blockedIDs, id.name)
		}
	}
	t.id = ids[chosen].name
	t.inOutage = len(down) > 0
	return slices.Delete(ids, chosen, chosen+1), down, nil
}

func (t *transactor) startWatching(ctx context.Context, others routeIDs, down laneSet) {
	ctx, cancel := context.WithCancel(ctx)
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		if err := panics.Catch(func() error { t.watchOutage(ctx, others, down); return nil }); err != nil {
			t.options.Warn("hanging_transaction", "stopped checking for hanging transactions: "+err.Error())
		}
	}()
	t.stopWatching = func() {
		cancel()
		<-ended
	}
}

// fence takes the chosen id. That ends an earlier writer's transaction, and makes the broker refuse that writer from now on.
func (t *transactor) fence(ctx context.Context) error {
	err := t.ensureTokenTopic(ctx)
	if refusesSettings(err) {
		return relay.Misconfigured.Wrap(fmt.Errorf("cannot create topic %s, which exactly_once needs: %w; "+
			"create it yourself, with cleanup.policy=compact", t.sink.TokenTopic, err))
	}
	if err != nil {
		return explain(fmt.Errorf("topic %s, which exactly_once needs, with cleanup.policy=compact: %w", t.sink.TokenTopic, err))
	}
	if _, _, err := t.client.ProducerID(ctx); err != nil {
		return explain(fmt.Errorf("transactional id %s: %w", t.id, err))
	}
	return nil
}

func (t *transactor) ensureTokenTopic(ctx context.Context) error {
	if _, err := t.describeTopic(ctx, t.sink.TokenTopic, false); !errors.Is(err, kerr.UnknownTopicOrPartition) {
		return err
	}
	compact := kmsg.CreateTopicsRequestTopicConfig{Name: cleanupPolicy, Value: new("compact")}
	// Short segments only let compaction start sooner, and serverless clusters refuse the setting.
	err := t.createTokenTopic(ctx, compact, kmsg.CreateTopicsRequestTopicConfig{Name: "segment.ms", Value: new("3600000")})
	if refusesSettings(err) {
		err = t.createTokenTopic(ctx, compact)
	}
	return err
}

func (t *transactor) createTokenTopic(ctx context.Context, settings ...kmsg.CreateTopicsRequestTopicConfig) error {
	request := kmsg.NewPtrCreateTopicsRequest()
	request.Topics = []kmsg.CreateTopicsRequestTopic{{Topic: t.sink.TokenTopic, NumPartitions: 1, ReplicationFactor: -1, Configs: settings}}
	reply, err := request.RequestWith(ctx, t.client)
	if err != nil {
		return err
	}
	for _, topic := range reply.Topics {
		switch err := kerr.ErrorForCode(topic.ErrorCode); {
		case err == nil:
			relay.RecordCreated(ctx, "Kafka topic", t.sink.TokenTopic)
		case errors.Is(err, kerr.TopicAlreadyExists):
		case topic.ErrorMessage != nil && *topic.ErrorMessage != "":
			return fmt.Errorf("%w (the broker says %.500q)", err, *topic.ErrorMessage)
		default:
			return err
		}
	}
	return nil
}

// refusesSettings reports that a broker will not create a topic as it was described.
func refusesSettings(err error) bool {
	return isOneOf(err, kerr.InvalidConfig, kerr.PolicyViolation, kerr.InvalidRequest, kerr.InvalidReplicationFactor, kerr.InvalidPartitions)
}

func (t *transactor) begin() error {
	t.openMutex.Lock()
	defer t.openMutex.Unlock()
	if t.open {
		return nil
	}
	err := t.client.BeginTransaction()
	t.open = err == nil
	return err
}

// Publish begins a transaction if none is open.
func (t *transactor) Publish(ctx context.Context, lane relay.Lane, events []*relay.Event) []relay.Result {
	if err := t.admit(ctx, lane); err != nil {
		return failAll(events, relay.Result{Outcome: relay.Retry, Err: err})
	}
	if err := t.begin(); err != nil {
		return failAll(events, relay.Result{Outcome: relay.Broken, Err: err})
	}
	return t.writer.Publish(ctx, lane, events)
}

func failAll(events []*relay.Event, result relay.Result) []relay.Result {
	return slices.Repeat([]relay.Result{result}, len(events))
}

func (t *transactor) Prepare(ctx context.Context) (string, error) {
	if err := t.confirm(ctx); err != nil {
		return "", err
	}
	value := rand.Text()
	offset, err := t.produceToken(ctx, t.id, value)
	return fmt.Sprintf("%s %d %s", t.sink.TokenTopic, offset, value), err
}

func (t *transactor) produceToken(ctx context.Context, key, value string) (offset int64, err error) {
	if err := t.begin(); err != nil {
		return 0, err
	}
	record := &kgo.Record{Topic: t.sink.TokenTopic, Key: []byte(key), Value: []byte(value)}
	stored := make(chan error, 1)
	t.client.Produce(ctx, record, func(_ *kgo.Record, err error) { stored <- err })
	select {
	case err = <-stored:
	case <-ctx.Done():
		err = t.logins.cause(errNoAnswer)
	}
	if err != nil {
		return 0, explain(fmt.Errorf("topic %s: %w", t.sink.TokenTopic, err))
	}
	return record.Offset, nil
}

func (t *transactor) Commit(ctx context.Context) error {
	t.markEnded()
	if err := t.client.EndTransaction(ctx, kgo.TryCommit); err != nil {
		return explain(err)
	}
	return nil
}

func (t *transactor) markEnded() (wasOpen bool) {
	t.openMutex.Lock()
	defer t.openMutex.Unlock()
	wasOpen = t.open
	t.open = false
	return wasOpen
}

// Close aborts an open transaction if it can. After a reset the next writer has another id, and so would not abort it.
func (t *transactor) Close() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	if t.markEnded() && t.client.AbortBufferedRecords(ctx) == nil {
		_ = t.client.EndTransaction(ctx, kgo.TryAbort) // Failing that, the transaction times out.
	}
	t.writer.Close()
	t.stopWatching()
	t.coordinators.client.Close()
}

func (t *transactor) Committed(ctx context.Context, token string) (bool, error) {
	var topic, value string
	var offset int64
	if _, err := fmt.Sscanf(token, "%s %d %s", &topic, &offset, &value); err != nil || topic != t.sink.TokenTopic {
		return false, relay.Misconfigured.Wrap(fmt.Errorf("the last transaction has its token in topic %.250q; "+
			"set transactions_topic back to that for one run", topic))
	}
	// With a committed record after it, reading from the token's place is sure to
	// return something. Its key is another, or compaction could remove the token.
	end, err := t.produceToken(ctx, t.id+"-end", "")
	if err == nil {
		err = t.Commit(ctx)
	}
	if err != nil {
		return false, err
	}
	if end <= offset {
		t.options.Warn("data_loss", fmt.Sprintf("topic %s has lost records, so the last transaction may be sent twice", topic))
		return false, nil
	}
	consumer, err := t.tokenConsumer(kgo.NewOffset().At(offset))
	if err != nil {
		return false, err
	}
	defer consumer.Close()
	for {
		fetches := consumer.PollRecords(ctx, 1)
		for record := range fetches.RecordsAll() {
			return record.Offset == offset && string(record.Value) == value, nil
		}
		if err := fetches.Err(); err != nil {
			return false, explain(fmt.Errorf("reading topic %s: %w", topic, err))
		}
	}
}

// tokenConsumer reads the token topic's committed records. The caller closes it.
func (t *transactor) tokenConsumer(from kgo.Offset, more ...kgo.Opt) (*kgo.Client, error) {
	return kgo.NewClient(append(slices.Concat(t.connection, more),
		kgo.FetchIsolationLevel(kgo.ReadCommitted()), kgo.FetchMaxWait(50*time.Millisecond),
		kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{t.sink.TokenTopic: {0: from}}),
		kgo.ConsumeResetOffset(kgo.NewOffset().AtStart()))...)
}
