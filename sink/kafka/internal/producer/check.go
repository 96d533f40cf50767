package producer

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/panics"
)

// checker serves `relay doctor`.
type checker struct {
	sink    *Sink
	report  *relay.Report
	cluster *cluster
}

// check is the feature Check.
func (s *Sink) check(ctx context.Context, report *relay.Report, options relay.WriteOptions) {
	cluster, err := s.inspect(ctx, options.Timeout)
	if report.Failed(relay.CheckConnection, err) {
		return
	}
	defer cluster.client.Close()
	report.Pass(relay.CheckConnection, "Kafka answers at %s", strings.Join(s.Seeds, ","))
	if secret := cleartextSecrets[cluster.loginWithoutTLS]; secret != "" {
		report.Warn("encryption", "sasl mechanism %s without TLS sends the %s as it is; add `tls: true` to the sink",
			strings.ToLower(cluster.loginWithoutTLS), secret)
	}
	c := &checker{sink: s, report: report, cluster: cluster}
	reached := c.brokers(ctx)
	if len(reached) == 0 {
		return
	}
	cluster.readSettings(ctx, reached[0])
	if name, fixed := s.Topic.Literal(); fixed {
		c.fixedTopic(ctx, name)
	} else {
		c.templatedTopics(ctx)
	}
	if s.TokenTopic != "" {
		c.tokenTopic(ctx)
		c.transactions(ctx, options, c.cluster.client.Broker(reached[0]))
	} else {
		c.producerID(ctx, c.cluster.client.Broker(reached[0]))
	}
}

// producerID asks for an id as an idempotent producer does, which can take a privilege on the cluster. An unused id changes nothing.
func (c *checker) producerID(ctx context.Context, broker *kgo.Broker) {
	reply, err := kmsg.NewPtrInitProducerIDRequest().RequestWith(ctx, broker)
	if err == nil && reply.ErrorCode == kerr.ClusterAuthorizationFailed.Code {
		c.report.Fail("idempotence", "the broker refuses relay a producer id; %s", idempotentWriteFix)
	}
}

// cleartextSecrets names the secret of each mechanism that does nothing to hide it.
var cleartextSecrets = map[string]string{"PLAIN": "password", "OAUTHBEARER": "token"}

// brokers returns the ids of the brokers that answer. A common mistake is to advertise an address that only hosts nearby can reach.
func (c *checker) brokers(ctx context.Context) (reached []int) {
	answers := make([]chan error, len(c.cluster.brokers))
	slices.SortFunc(c.cluster.brokers, func(a, b kmsg.MetadataResponseBroker) int { return int(a.NodeID - b.NodeID) })
	for i, broker := range c.cluster.brokers {
		answers[i] = make(chan error, 1)
		go func() {
			answers[i] <- panics.Catch(func() error {
				_, err := c.cluster.client.Broker(int(broker.NodeID)).Request(ctx, kmsg.NewPtrApiVersionsRequest())
				return err
			})
		}()
	}
	for i, broker := range c.cluster.brokers {
		if err := <-answers[i]; err != nil {
			c.report.Fail("brokers", "broker %d does not answer at %s:%d, the address that it advertises: %v; "+
				"correct its advertised.listeners, or open the way there",
				broker.NodeID, broker.Host, broker.Port, err)
		} else {
			reached = append(reached, int(broker.NodeID))
		}
	}
	if len(reached) == len(answers) {
		c.report.Pass("brokers", "%d of %[1]d answer at the addresses that they advertise", len(reached))
	}
	return reached
}

func (c *checker) transactions(ctx context.Context, options relay.WriteOptions, broker *kgo.Broker) {
	const check, replicasKey, timeoutKey = "transactions", "transaction.state.log.replication.factor", "transaction.max.timeout.ms"
	// Any broker checks the privilege before it says that it is not the coordinator.
	request := kmsg.NewPtrDescribeTransactionsRequest()
	request.TransactionalIDs = []string{transactionalID(options)}
	reply, err := request.RequestWith(ctx, broker)
	timeout := int(transactionTimeout(options).Milliseconds())
	longest := c.cluster.settings.number(timeoutKey)
	switch {
	case err == nil && len(reply.TransactionStates) == 1 &&
		reply.TransactionStates[0].ErrorCode == kerr.TransactionalIDAuthorizationFailed.Code:
		c.report.Fail(check, "relay's principal may not use its transactional id; allow it Write and Describe on those with the prefix relay-")
	case c.cluster.settings.number(replicasKey) > len(c.cluster.brokers) && c.lacks(ctx, "__transaction_state"):
		c.report.Fail(check, "%s is %s, more than there are brokers, so no transaction can begin; "+
			"add brokers, or lower it and transaction.state.log.min.isr", replicasKey, c.cluster.settings[replicasKey])
	case longest > 0 && longest < timeout:
		c.report.Fail(check, "%s is %d, and relay asks for %d; raise it, or lower the sink's timeout", timeoutKey, longest, timeout)
	case err != nil:
		c.report.Skip(check, "the broker does not say whether relay may use a transactional id: %v", err)
	default:
		c.report.Pass(check, "relay's principal may describe its transactional id")
	}
}

func (c *checker) lacks(ctx context.Context, name string) bool {
	_, err := c.topic(ctx, name)
	return errors.Is(err, kerr.UnknownTopicOrPartition)
}
