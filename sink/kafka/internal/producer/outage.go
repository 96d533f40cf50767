package producer

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/panics"
)

// This file finds the partitions that may have a hanging transaction, and checks each once it has a leader; see hanging.go.

const outagePause = 2 * time.Second

// laneSet has partitions that are still to be checked.
type laneSet map[relay.Lane]bool

// partitionView is what metadata says of a partition.
type partitionView struct {
	leader   int32
	readable bool
}

// eventPartitions lists the partitions of the topics that the sink may write.
func (t *transactor) eventPartitions(ctx context.Context) (map[relay.Lane]partitionView, error) {
	var asked []kmsg.MetadataRequestTopic
	if name, fixed := t.sink.Topic.Literal(); fixed {
		asked = []kmsg.MetadataRequestTopic{{Topic: &name}}
	}
	reply, err := metadataRequest(asked).RequestWith(ctx, anyBroker{t.coordinators.client})
	if err != nil {
		return nil, err
	}
	partitions, isEventTopic := map[relay.Lane]partitionView{}, t.sink.eventTopicMatcher()
	for _, topic := range reply.Topics {
		if !isEventTopic(topic) {
			continue
		}
		// An old broker reports no privileges, and leaves the lowest number there.
		readable := topic.AuthorizedOperations <= 0 || topic.AuthorizedOperations&(1<<kmsg.ACLOperationRead) != 0
		for _, partition := range topic.Partitions {
			partitions[relay.Lane{Destination: *topic.Topic, Partition: partition.Partition}] = partitionView{partition.Leader, readable}
		}
	}
	return partitions, nil
}

// firstSweep checks every partition before the writer takes an id, since its own markers could decide a hanging transaction.
// It returns those that are down, and whether relay will be able to check any of them later.
func (t *transactor) firstSweep(ctx context.Context, ids routeIDs) (down laneSet, checkable bool, _ error) {
	down = laneSet{}
	if !slices.ContainsFunc(ids, routeID.wasUsed) {
		return down, false, nil
	}
	partitions, err := t.eventPartitions(ctx)
	if err != nil {
		return nil, false, t.sink.cannotConnect(err)
	}
	for lane, view := range partitions {
		if view.readable || view.leader < 0 || ids.awaitMarkerFrom(lane) {
			down[lane] = true
		}
	}
	ctx, cancel := context.WithTimeout(ctx, t.options.Timeout/5)
	defer cancel()
	t.sweep(ctx, ids, partitions, down)
	for lane := range down {
		checkable = checkable || partitions[lane].readable
	}
	return down, checkable, nil
}

// watchOutage sweeps until no partition is left. The ids must not include the writer's own.
func (t *transactor) watchOutage(ctx context.Context, ids routeIDs, down laneSet) {
	for len(down) > 0 && backoff.Sleep(ctx, outagePause) {
		sweeping, cancel := context.WithTimeout(ctx, t.options.Timeout)
		for i := range ids {
			if ids[i].status != idBlocked {
				continue
			}
			if found, err := t.coordinators.describe(sweeping, ids[i].name); err == nil {
				ids[i].transaction = found
			}
		}
		if partitions, err := t.eventPartitions(sweeping); err == nil {
			t.sweep(sweeping, ids, partitions, down)
		}
		cancel()
	}
}

// sweep removes from the set each partition that has a leader, and no open transaction of the ids.
func (t *transactor) sweep(ctx context.Context, ids routeIDs, partitions map[relay.Lane]partitionView, down laneSet) {
	byLeader := map[int32][]relay.Lane{}
	for lane, view := range partitions {
		switch {
		case !down[lane], view.leader < 0, ids.awaitMarkerFrom(lane):
		case view.readable:
			byLeader[view.leader] = append(byLeader[view.leader], lane)
		default:
			delete(down, lane)
			t.options.Warn("hanging_transaction", fmt.Sprintf("topic %s partition %d was down, and relay may not check it for a "+
				"hanging transaction; allow relay's principal Read on the topic, or run kafka-transactions.sh find-hanging",
				lane.Destination, lane.Partition))
		}
	}
	maps.DeleteFunc(down, func(lane relay.Lane, _ bool) bool { _, exists := partitions[lane]; return !exists })

	// The leaders are asked at once, so that one that is silent holds up no other. An id ends one transaction at a time.
	var asking sync.WaitGroup
	var mutex sync.Mutex
	for leader, lanes := range byLeader {
		asking.Go(func() {
			_ = panics.Catch(func() error { // After a panic, as after an error, the partitions stay in the set.
				open, err := t.openTransactions(ctx, leader, lanes...)
				if err != nil {
					return err
				}
				mutex.Lock()
				defer mutex.Unlock()
				for _, lane := range lanes {
					delete(down, lane)
				}
				for _, transaction := range open {
					if id := ids.withProducer(transaction.producerID); id != "" && !t.settle(ctx, id, leader, transaction) {
						down[transaction.lane] = true
					}
				}
				return nil
			})
		})
	}
	asking.Wait()
}

// settle reports whether the transaction is known to have ended.
func (t *transactor) settle(ctx context.Context, id string, leader int32, open openTransaction) bool {
	err := t.endIfHanging(ctx, id, leader, open)
	if err != nil && !errors.Is(err, errNotComplete) && !errors.Is(ctx.Err(), context.Canceled) {
		t.options.Warn("hanging_transaction", fmt.Sprintf("cannot yet end the transaction that is open at offset %d of topic %s partition %d, "+
			"where read_committed consumers stop: %v", open.start, open.lane.Destination, open.lane.Partition, err))
	}
	return err == nil
}
