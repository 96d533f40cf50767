package producer

import (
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

const idempotentWriteFix = "allow relay's principal Write on the topic; MSK with IAM also needs kafka-cluster:WriteDataIdempotently on the cluster, " +
	"and Kafka before 2.8 needs IdempotentWrite on the cluster"

// explain gives an error that blames no record its outcome and cure.
func explain(err error) error {
	cure := ""
	code, fromBroker := errors.AsType[*kerr.Error](err)
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	socket, _ := errors.AsType[*net.OpError](err)
	_, hungUp := errors.AsType[*kgo.ErrFirstReadEOF](err)
	switch {
	case untrusted, notTLS, socket != nil && socket.Op == "remote error":
		cure = "check the sink's tls settings against the broker's listener"
	case hungUp, errors.Is(err, io.EOF):
		// A proxy in front of a dead broker does the same, so this is no halt.
		return fmt.Errorf("%w; if the broker is up, check the sink's tls and sasl settings", err)
	case !fromBroker:
		return err
	case isOneOf(err, kerr.UnknownTopicOrPartition, kerr.InvalidTopicException):
		cure = "create the topic, or correct the sink's topic"
	case errors.Is(err, kerr.SaslAuthenticationFailed) && strings.Contains(err.Error(), "Access denied"): // MSK's words
		cure = "check the sink's sasl settings, and on MSK allow kafka-cluster:Connect on the cluster"
	case errors.Is(err, kerr.ClusterAuthorizationFailed):
		cure = idempotentWriteFix
	case isOneOf(err, kerr.SaslAuthenticationFailed, kerr.UnsupportedSaslMechanism, kerr.IllegalSaslState):
		cure = "check the sink's sasl settings"
	case strings.HasSuffix(code.Message, "_AUTHORIZATION_FAILED"):
		cure = "give relay's principal the rights listed in docs/sinks.md"
	case strings.HasPrefix(code.Message, "UNSUPPORTED_"):
		cure = "the broker may not support the sink's compression; try `compression: none`"
	case code.Retriable && code != kerr.UnknownTopicID:
		return err
	default:
		// A recreated topic, or an error that the producer's state does not survive.
		return relay.Broken.Wrap(err)
	}
	return relay.Misconfigured.Wrap(fmt.Errorf("%w; %s", err, cure))
}
