package producer

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/relay/relay"
)

func isOneOf(err error, codes ...*kerr.Error) bool {
	return slices.ContainsFunc(codes, func(code *kerr.Error) bool { return errors.Is(err, code) })
}

// blamesARecord reports a refusal of a whole batch that one record in it may have caused.
func blamesARecord(err error) bool {
	return isOneOf(err, kerr.MessageTooLarge, kerr.RecordListTooLarge, kerr.InvalidRecord, kerr.InvalidTimestamp, kerr.CorruptMessage)
}

const idempotentWriteFix = "allow relay's principal Write on the topic; " +
	"MSK with IAM also needs kafka-cluster:WriteDataIdempotently on the cluster, " +
	"and Kafka before 2.8 needs IdempotentWrite on the cluster"

// explain gives an error that blames no record its outcome and fix.
func explain(err error) error {
	fix := ""
	code, fromBroker := errors.AsType[*kerr.Error](err)
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	socket, _ := errors.AsType[*net.OpError](err)
	_, closedEarly := errors.AsType[*kgo.ErrFirstReadEOF](err)
	switch {
	case untrusted, notTLS, socket != nil && socket.Op == "remote error":
		fix = "check the sink's tls settings against the broker's listener"
	case closedEarly, errors.Is(err, io.EOF):
		// A proxy in front of a dead broker does the same, so the route retries.
		return fmt.Errorf("%w; if the broker is up, check the sink's tls and sasl settings", err)
	case !fromBroker:
		return err
	case isOneOf(err, kerr.UnknownTopicOrPartition, kerr.InvalidTopicException):
		fix = "create the topic, or correct the sink's topic"
	case errors.Is(err, kerr.SaslAuthenticationFailed) && strings.Contains(err.Error(), "Access denied"): // MSK's words
		fix = "check the sink's sasl settings, and on MSK allow kafka-cluster:Connect on the cluster"
	case errors.Is(err, kerr.ClusterAuthorizationFailed):
		fix = idempotentWriteFix
	case isOneOf(err, kerr.SaslAuthenticationFailed, kerr.UnsupportedSaslMechanism, kerr.IllegalSaslState):
		fix = "check the sink's sasl settings"
	case strings.HasSuffix(code.Message, "_AUTHORIZATION_FAILED"):
		fix = "give relay's principal the permissions listed in docs/reference/sinks.md"
	case strings.HasPrefix(code.Message, "UNSUPPORTED_"):
		fix = "the broker may not support the sink's compression; try `compression: none`"
	case code.Retriable && code != kerr.UnknownTopicID:
		return err
	default:
		// A recreated topic, or an error that the producer's state does not survive.
		return relay.Broken.Wrap(err)
	}
	return relay.Misconfigured.Wrap(fmt.Errorf("%w; %s", err, fix))
}

// explainRefusal returns the reason why the broker refused one record, or nil if the record is a truncate that is skipped.
// A compacted topic takes no record without a key, and a rejected truncate would halt every table of the route.
func (w *writer) explainRefusal(ctx context.Context, event *relay.Event, record *kgo.Record, batchLimit int, err error) error {
	switch {
	case isOneOf(err, kerr.MessageTooLarge, kerr.RecordListTooLarge):
		return relay.Rejected.Wrap(fmt.Errorf("%w; %s", err, w.describeLimit(record.Topic, batchLimit)))
	case record.Key != nil || errors.Is(err, kerr.InvalidTimestamp):
		return relay.Rejected.Wrap(err)
	}
	// If the policy cannot be read, the refusal of a null key is taken as the evidence.
	policies, policyErr := topicPolicies(ctx, w.client, []string{record.Topic})
	switch {
	case ctx.Err() != nil:
		return errNoAnswer
	case policyErr == nil && policies[record.Topic] == relay.NotCompacted:
		return relay.Rejected.Wrap(err)
	case event.Barrier:
		w.options.Warn("truncate_skipped", fmt.Sprintf("skipped a %s of %.100q, because it has no key and topic %s is compacted; "+
			"the topic still has the table's earlier rows, so remove them from its consumers by hand",
			event.Type, event.AggregateType, record.Topic))
		return nil
	}
	return relay.Rejected.Wrap(fmt.Errorf("the record has no key, and a compacted topic refuses such a record (%w); "+
		"set the topic's cleanup.policy to delete, and give the table a primary key before you compact it again", err))
}

// explainProduce is explain for a write. It keeps an error of one templated topic from halting the route.
func (w *writer) explainProduce(err error) error {
	switch _, fixed := w.sink.Topic.Literal(); {
	case !fixed && errors.Is(err, kerr.TopicAuthorizationFailed):
		return relay.Rejected.Wrap(explain(err))
	case !fixed && errors.Is(err, kerr.UnknownTopicOrPartition):
		return relay.Broken.Wrap(err) // The next writer finds it missing.
	case errors.Is(err, kerr.PolicyViolation):
		return relay.Throttled.Wrap(err) // Azure Event Hubs answers so when a namespace is far over its quota.
	}
	return explain(err)
}
