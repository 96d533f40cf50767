package producer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/panics"
)

// examiner only asks. Connect would create topics, and take a transactional id.
type examiner struct {
	*relay.Report
	sink   *Sink
	client *kgo.Client
	// cluster lists the brokers, and settings are those of one of them, if they may be read.
	cluster  *kmsg.MetadataResponse
	settings settings
}

// settings are a broker's or a topic's, or nil if they may not be read.
type settings map[string]string

// number is 0 for a setting that is unknown.
func (s settings) number(name string) int {
	value, _ := strconv.Atoi(s[name])
	return value
}

// Examine is part of the adapter's features.
func (s *Sink) Examine(ctx context.Context, report *relay.Report, options relay.WriteOptions) {
	e := &examiner{Report: report, sink: s}
	if e.Failed(relay.CheckConnection, e.connect(ctx, options)) {
		return
	}
	defer e.client.Close()
	reached := e.brokers(ctx)
	if len(reached) == 0 {
		return
	}
	e.settings = e.describe(ctx, kmsg.ConfigResourceTypeBroker, strconv.Itoa(reached[0]))
	if name, fixed := s.Topic.Literal(); fixed {
		e.fixedTopic(ctx, name)
	} else {
		e.templatedTopics(ctx)
	}
	if s.TokenTopic != "" {
		e.tokenTopic(ctx)
		e.transactions(ctx, options, e.client.Broker(reached[0]))
	} else {
		e.producerID(ctx, e.client.Broker(reached[0]))
	}
}

// producerID asks for an id as an idempotent producer does, which can take a privilege on the cluster. An unused id changes nothing.
func (e *examiner) producerID(ctx context.Context, broker *kgo.Broker) {
	reply, err := kmsg.NewPtrInitProducerIDRequest().RequestWith(ctx, broker)
	if err == nil && reply.ErrorCode == kerr.ClusterAuthorizationFailed.Code {
		e.Fail("idempotence", "the broker refuses relay a producer id; %s", idempotentWriteFix)
	}
}

func (e *examiner) connect(ctx context.Context, options relay.WriteOptions) error {
	exposed, err := e.dial(ctx, options)
	if err != nil {
		return err
	}
	e.Pass(relay.CheckConnection, "Kafka answers at %s", strings.Join(e.sink.Seeds, ","))
	if exposed != "" {
		e.Warn("encryption", "sasl mechanism %s without TLS sends the %s as it is; add `tls: true` to the sink", strings.ToLower(exposed), sentAsItIs[exposed])
	}
	return nil
}

// sentAsItIs names the secret of each mechanism that does nothing to hide it.
var sentAsItIs = map[string]string{"PLAIN": "password", "OAUTHBEARER": "token"}

// dial sets the client and the cluster, and needs no Report. It returns the name of a mechanism whose secret travels unencrypted.
func (e *examiner) dial(ctx context.Context, options relay.WriteOptions) (exposed string, _ error) {
	ctx, cancel := context.WithTimeout(ctx, options.Timeout)
	defer cancel()
	tlsConfig, err := e.sink.TLS()
	if err != nil {
		return "", err
	}
	mechanisms, err := e.sink.SASL(ctx)
	if err != nil {
		return "", err
	}
	dial := (&writer{sink: e.sink, options: options}).dialer(tlsConfig)
	if e.client, err = kgo.NewClient(kgo.ClientID("relay"), kgo.SeedBrokers(e.sink.Seeds...), kgo.Dialer(dial), kgo.SASL(mechanisms...),
		kgo.DisableClientMetrics(), kgo.RequestRetries(0)); err != nil {
		return "", err
	}
	// The client would prefer the brokers that it has discovered, which may be the very fault.
	for _, seed := range e.client.SeedBrokers() {
		if e.cluster, err = metadataRequest([]kmsg.MetadataRequestTopic{}).RequestWith(ctx, seed); err == nil {
			break
		}
	}
	if deadline, _ := ctx.Deadline(); err != nil && !time.Now().Before(deadline) {
		err = errors.New("no answer in time")
	} else if err == nil && len(e.cluster.Brokers) == 0 {
		err = errors.New("it lists no broker")
	}
	if err != nil {
		e.client.Close()
		return "", explain(fmt.Errorf("cannot connect to Kafka at %s: %w", strings.Join(e.sink.Seeds, ","), err))
	}
	if tlsConfig == nil && len(mechanisms) > 0 && sentAsItIs[mechanisms[0].Name()] != "" {
		exposed = mechanisms[0].Name()
	}
	return exposed, nil
}

// brokers finds the commonest fault of all: a broker that advertises an address which only its neighbours can reach.
func (e *examiner) brokers(ctx context.Context) (reached []int) {
	answers := make([]chan error, len(e.cluster.Brokers))
	slices.SortFunc(e.cluster.Brokers, func(a, b kmsg.MetadataResponseBroker) int { return int(a.NodeID - b.NodeID) })
	for i, broker := range e.cluster.Brokers {
		answers[i] = make(chan error, 1)
		go func() {
			answers[i] <- panics.Catch(func() error {
				_, err := e.client.Broker(int(broker.NodeID)).Request(ctx, kmsg.NewPtrApiVersionsRequest())
				return err
			})
		}()
	}
	for i, broker := range e.cluster.Brokers {
		if err := <-answers[i]; err != nil {
			e.Fail("brokers", "broker %d does not answer at %s:%d, the address that it advertises: %v; correct its advertised.listeners, or open the way there",
				broker.NodeID, broker.Host, broker.Port, err)
		} else {
			reached = append(reached, int(broker.NodeID))
		}
	}
	if len(reached) == len(answers) {
		e.Pass("brokers", "%d of %[1]d answer at the addresses that they advertise", len(reached))
	}
	return reached
}

// metadataRequest creates no topic. Nil asks for all of them.
func metadataRequest(topics []kmsg.MetadataRequestTopic) *kmsg.MetadataRequest {
	request := kmsg.NewPtrMetadataRequest()
	request.Topics, request.AllowAutoTopicCreation, request.IncludeTopicAuthorizedOperations = topics, false, true
	return request
}

func (e *examiner) describe(ctx context.Context, kind kmsg.ConfigResourceType, name string) settings {
	request := kmsg.NewPtrDescribeConfigsRequest()
	request.Resources = []kmsg.DescribeConfigsRequestResource{{ResourceType: kind, ResourceName: name}}
	reply, err := request.RequestWith(ctx, e.client)
	if err != nil || len(reply.Resources) != 1 || reply.Resources[0].ErrorCode != 0 {
		return nil
	}
	found := settings{}
	for _, setting := range reply.Resources[0].Configs {
		if setting.Value != nil {
			found[setting.Name] = *setting.Value
		}
	}
	return found
}

func (e *examiner) transactions(ctx context.Context, options relay.WriteOptions, broker *kgo.Broker) {
	const check, replicasKey, timeoutKey = "transactions", "transaction.state.log.replication.factor", "transaction.max.timeout.ms"
	// Any broker judges the right before it says that it is not the coordinator.
	request := kmsg.NewPtrDescribeTransactionsRequest()
	request.TransactionalIDs = []string{transactionalID(options)}
	reply, err := request.RequestWith(ctx, broker)
	timeout := int(transactionTimeout(options).Milliseconds())
	switch longest := e.settings.number(timeoutKey); {
	case err == nil && len(reply.TransactionStates) == 1 && reply.TransactionStates[0].ErrorCode == kerr.TransactionalIDAuthorizationFailed.Code:
		e.Fail(check, "relay's principal may not use its transactional id; allow it Write and Describe on those with the prefix relay-")
	case e.settings.number(replicasKey) > len(e.cluster.Brokers) && e.lacks(ctx, "__transaction_state"):
		e.Fail(check, "%s is %s, more than there are brokers, so no transaction can begin; add brokers, or lower it and transaction.state.log.min.isr", replicasKey, e.settings[replicasKey])
	case longest > 0 && longest < timeout:
		e.Fail(check, "%s is %d, and relay asks for %d; raise it, or lower the sink's timeout", timeoutKey, longest, timeout)
	case err != nil:
		e.Skip(check, "the broker does not tell of the right to a transactional id: %v", err)
	default:
		e.Pass(check, "relay's principal may describe its transactional id")
	}
}

func (e *examiner) lacks(ctx context.Context, name string) bool {
	_, err := e.topic(ctx, name)
	return errors.Is(err, kerr.UnknownTopicOrPartition)
}
