package kafka_test

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/internal/testkit"
)

const firstID = "relay--scope"

// blockIDs makes kfake describe ids as Kafka does while the topic's first partition lacks an abort marker.
func (p *topic) blockIDs(blocked func(id string) bool) (release func()) {
	var released atomic.Bool
	p.broker.Fake.ControlKey(int16(kmsg.DescribeTransactions), func(request kmsg.Request) (kmsg.Response, error, bool) {
		describe, _ := request.(*kmsg.DescribeTransactionsRequest)
		id := describe.TransactionalIDs[0]
		if released.Load() || !blocked(id) {
			return nil, nil, false
		}
		p.broker.Fake.KeepControl()
		reply, _ := request.ResponseKind().(*kmsg.DescribeTransactionsResponse)
		reply.TransactionStates = []kmsg.DescribeTransactionsResponseTransactionState{{
			TransactionalID: id, State: "PrepareAbort",
			Topics: []kmsg.DescribeTransactionsResponseTransactionStateTopic{{Topic: p.config.Topic, Partitions: []int32{0}}},
		}}
		return reply, nil, true
	})
	return func() { released.Store(true) }
}

func (p *topic) deny(key kmsg.Key, err *kerr.Error) {
	p.broker.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{key}, Err: err, Count: -1})
}

func TestPartitionIsLeftOutUntilItHasItsMarker(t *testing.T) {
	p, events := newTopic(t, fakeBroker(t), 1), sinkdriver.Events("a")
	release := p.blockIDs(func(id string) bool { return id == firstID })
	writer := connectWithScope(t, p.config, "scope")
	writer.awaitProbe(p.config.Topic, "has not stored the marker that ends the last transaction of id "+firstID)
	writer.Expect("retry", events...)
	release()
	testkit.Check(t, writer.probe(p.config.Topic))
	writer.commit(events...)
	p.expectLog("e1")
}

func TestConnectIsRetriedWhileNoIDIsFree(t *testing.T) {
	for name, others := range map[string]*kerr.Error{"blocked": nil, "forbidden": kerr.TransactionalIDAuthorizationFailed} {
		t.Run(name, func(t *testing.T) {
			p := newTopic(t, fakeBroker(t), 1)
			p.config.ExactlyOnce = true
			release := p.blockIDs(func(id string) bool { return id == firstID || others == nil })
			if others != nil {
				p.deny(kmsg.DescribeTransactions, others)
			}
			_, err := sinkdriver.TryConnect(t, p.sink(), "scope")
			if relay.ResultOf(err).Outcome != relay.Retry || !strings.Contains(err.Error(), "none of the ids "+firstID+"-2 to "+firstID+"-8 is free") {
				t.Fatal(err)
			}
			release()
			connectWithScope(t, p.config, "scope").commit(sinkdriver.Events("a")...)
			p.expectLog("e1")
		})
	}
}

// The successor knows only the first id, as an earlier release does.
func TestCommittedWaitsForAWriterThatWasNotFenced(t *testing.T) {
	p := newTopic(t, fakeBroker(t), 1)
	release := p.blockIDs(func(id string) bool { return id == firstID })
	frozen := connectWithScope(t, p.config, "scope")
	release()
	token := frozen.prepare(sinkdriver.Events("a")...)
	p.deny(kmsg.DescribeTransactions, kerr.UnsupportedVersion)

	successor := connectWithScope(t, p.config, "scope")
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	if committed, err := successor.Committed(ctx, token); err == nil {
		t.Fatalf("Committed gave %t for an open transaction", committed)
	}
	testkit.Check(t, frozen.Commit(t.Context()))
	connectWithScope(t, p.config, "scope").expectFate(token, true)
}

func TestProbePassesAPartitionThatItMayNotInspect(t *testing.T) {
	p := newTopic(t, fakeBroker(t), 1)
	writer := connectWithScope(t, p.config, "scope")
	testkit.Check(t, writer.probe("missing"))
	for _, key := range []kmsg.Key{kmsg.DescribeConfigs, kmsg.ListOffsets, kmsg.Metadata} {
		p.deny(key, kerr.TopicAuthorizationFailed)
		testkit.Check(t, writer.probe(p.config.Topic))
	}
}

func TestProbeFailsAPartitionWhoseDiskHasFailed(t *testing.T) {
	p := newTopic(t, fakeBroker(t), 1)
	writer := connectWithScope(t, p.config, "scope")
	p.deny(kmsg.ListOffsets, kerr.KafkaStorageError)
	writer.awaitProbe(p.config.Topic, "KAFKA_STORAGE_ERROR")
}
