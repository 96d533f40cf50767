package producer

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
)

const (
	// leastGuardedReplicas leaves out topics that could not be written to while one broker restarts.
	leastGuardedReplicas = 3
	inSyncPause          = 500 * time.Millisecond
)

var errOneInSync = errors.New("fewer than 2 of its replicas are in sync, so losing one broker would lose events; bring the other brokers back")

// replicaGuard applies min.insync.replicas=2 to the topics that have three replicas or more and leave that setting at 1.
// With acks=all, a replica that is in sync has every acknowledged record. So records are on two
// brokers if two replicas are in sync at some time after the acknowledgement.
type replicaGuard struct {
	mutex  sync.Mutex
	topics map[string]bool
	// admitted has the partitions that this writer has seen with two replicas in sync.
	admitted map[relay.Lane]bool
	// unconfirmed has the number of each partition's last write.
	unconfirmed map[relay.Lane]uint64
	writes      uint64
}

func newReplicaGuard() *replicaGuard {
	return &replicaGuard{topics: map[string]bool{}, admitted: map[relay.Lane]bool{}, unconfirmed: map[relay.Lane]uint64{}}
}

func (g *replicaGuard) watch(topic string) {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	g.topics[topic] = true
}

func (g *replicaGuard) guards(topic string) bool {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	return g.topics[topic]
}

func (g *replicaGuard) admits(lane relay.Lane) bool {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	return !g.topics[lane.Destination] || g.admitted[lane]
}

func (g *replicaGuard) admit(topic string, partitions []kmsg.MetadataResponseTopicPartition) {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	for _, partition := range partitions {
		if enoughInSync(partition) {
			g.admitted[relay.Lane{Destination: topic, Partition: partition.Partition}] = true
		}
	}
}

func (g *replicaGuard) wrote(lane relay.Lane) {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	if g.topics[lane.Destination] {
		g.writes++
		g.unconfirmed[lane] = g.writes
	}
}

func (g *replicaGuard) pending() (lanes map[relay.Lane]uint64, lastWrite uint64) {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	return maps.Clone(g.unconfirmed), g.writes
}

func (g *replicaGuard) confirmThrough(lastWrite uint64) {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	maps.DeleteFunc(g.unconfirmed, func(_ relay.Lane, write uint64) bool { return write <= lastWrite })
}

func enoughInSync(partition kmsg.MetadataResponseTopicPartition) bool {
	return len(partition.ISR) >= 2 || len(partition.Replicas) < leastGuardedReplicas
}

// awaitReplicas holds a partition's first call back until two replicas are in sync, as a broker would.
func (w *writer) awaitReplicas(ctx context.Context, lane relay.Lane) error {
	for !w.replicas.admits(lane) {
		found, err := w.describeTopic(ctx, lane.Destination, false)
		if err != nil {
			return w.explainProduce(err)
		}
		w.replicas.admit(lane.Destination, found.Partitions)
		if !w.replicas.admits(lane) && !backoff.Sleep(ctx, inSyncPause) {
			return errOneInSync
		}
	}
	return nil
}

// confirm is the feature Confirm. It makes no request unless a guarded topic has been written to.
func (w *writer) confirm(ctx context.Context) error {
	lanes, lastWrite := w.replicas.pending()
	if len(lanes) == 0 {
		return nil
	}
	request, asked := kmsg.NewPtrMetadataRequest(), map[string]bool{}
	for lane := range lanes {
		if !asked[lane.Destination] {
			asked[lane.Destination] = true
			request.Topics = append(request.Topics, kmsg.MetadataRequestTopic{Topic: &lane.Destination})
		}
	}
	reply, err := request.RequestWith(ctx, anyBroker{w.client})
	if err != nil {
		return explain(err)
	}
	for _, found := range reply.Topics {
		if found.Topic == nil {
			continue
		}
		if err := kerr.ErrorForCode(found.ErrorCode); err != nil {
			return relay.Broken.Wrap(fmt.Errorf("topic %s: %w", *found.Topic, err))
		}
		for _, partition := range found.Partitions {
			if enoughInSync(partition) {
				delete(lanes, relay.Lane{Destination: *found.Topic, Partition: partition.Partition})
			}
		}
	}
	for lane := range lanes {
		return relay.Broken.Wrap(fmt.Errorf("the latest events of topic %s partition %d will be sent again: %w",
			lane.Destination, lane.Partition, errOneInSync))
	}
	w.replicas.confirmThrough(lastWrite)
	return nil
}
