package producer

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/panics"
)

// A coordinator completes a transaction only when each of its partitions has stored the commit or abort marker. Until
// then the transaction is in the state PrepareCommit or PrepareAbort, and its id gets CONCURRENT_TRANSACTIONS for every
// request. So one partition that is down blocks an id, and a route has a fixed list of ids to go on with.
//
// A new writer ends the open transaction of each id on the list, and takes the first id that is not blocked. Nothing
// has to be stored, so writers need not agree on which id was used last. Two kinds of earlier writer are not fenced:
// one whose id is blocked by its own commit or abort, and one whose coordinator does not answer. Neither can do harm.
// The route commits only after a write to its store, which fails for a deposed leader. If that write has already been
// made, Committed waits for the transaction's outcome, because a read_committed consumer does not pass an open one.

const (
	// idsPerRoute allows for seven partitions that go down one after another.
	idsPerRoute = 8
	// markerWait is how long a transaction may wait for its markers before its id counts as blocked.
	markerWait, markerPause = time.Second, 20 * time.Millisecond
)

// transactionalID is a route's first id.
func transactionalID(options relay.WriteOptions) string {
	return "relay-" + options.Route + "-" + options.Scope
}

func transactionalIDs(options relay.WriteOptions) []string {
	ids := []string{transactionalID(options)}
	for number := 2; number <= idsPerRoute; number++ {
		ids = append(ids, fmt.Sprintf("%s-%d", ids[0], number))
	}
	return ids
}

// idStatus is what a new writer has found out about an id.
type idStatus uint8

const (
	// idUnknown is for an id that the coordinator does not describe. Kafka before 3.0 describes none.
	idUnknown idStatus = iota
	idFree
	// idAborted is free, but its last transaction may still be open in a partition that is down; see hanging.go.
	idAborted
	idBlocked
)

type routeID struct {
	name   string
	status idStatus
	// transaction is the id's last one, or zero if there is none.
	transaction transactionState
}

func (id routeID) wasUsed() bool { return id.transaction.State != "" }

type routeIDs []routeID

func (ids routeIDs) awaitMarkerFrom(lane relay.Lane) bool {
	return slices.ContainsFunc(ids, func(id routeID) bool { return awaitsMarkerFrom(id.transaction, lane) })
}

// withProducer returns the name of the id that has a producer id, or "".
func (ids routeIDs) withProducer(producerID int64) string {
	for _, id := range ids {
		if id.wasUsed() && id.transaction.ProducerID == producerID {
			return id.name
		}
	}
	return ""
}

// choose returns the index of the first id that can be used. With spareAborted, it takes an aborted one only if there is no other.
func (ids routeIDs) choose(spareAborted bool) (int, error) {
	lastAborted := -1
	for i, id := range ids {
		switch {
		case id.status == idAborted && spareAborted:
			lastAborted = i
		case id.status == idFree, id.status == idAborted:
			return i, nil
		case id.status == idUnknown && i == 0:
			return i, nil // If the id cannot be used, the producer's own request reports why.
		}
	}
	if lastAborted >= 0 {
		return lastAborted, nil
	}
	return 0, fmt.Errorf("the last transaction of id %s waits for a partition that is down, and none of the ids %s to %s is free; "+
		"bring the partition back, or allow relay's principal Write and Describe on transactional ids with the prefix relay-",
		ids[0].name, ids[1].name, ids[len(ids)-1].name)
}

// coordinators makes requests about transactional ids, with a client that has no such id of its own.
type coordinators struct {
	client  *kgo.Client
	options relay.WriteOptions
}

// releaseAll fences the route's earlier writers.
func (c coordinators) releaseAll(ctx context.Context) (routeIDs, error) {
	ctx, cancel := context.WithTimeout(ctx, c.options.Timeout/3)
	defer cancel()
	ids, panicked := make(routeIDs, idsPerRoute), make([]error, idsPerRoute)
	var asking sync.WaitGroup
	for i, name := range transactionalIDs(c.options) {
		asking.Go(func() {
			panicked[i] = panics.Catch(func() error {
				ids[i].name = name
				ids[i].status, ids[i].transaction = c.release(ctx, name)
				return nil
			})
		})
	}
	asking.Wait()
	return ids, errors.Join(panicked...)
}

// release aborts the id's open transaction and fences its writer. It does not create an id that the coordinator lacks.
func (c coordinators) release(ctx context.Context, id string) (idStatus, transactionState) {
	var endingSince time.Time
	for {
		found, err := c.describe(ctx, id)
		switch {
		case errors.Is(err, kerr.TransactionalIDNotFound):
			return idFree, transactionState{}
		case mayPass(err):
		case err != nil:
			return idUnknown, transactionState{}
		case found.State == "CompleteAbort":
			// Its writer has been closed or fenced. A new epoch would erase the state, which the next writer also needs.
			return idAborted, found
		case !awaitsMarkers(found):
			endingSince = time.Time{}
			if _, err := c.initProducer(ctx, id); err == nil {
				return idFree, found
			} else if !errors.Is(err, kerr.ConcurrentTransactions) && !mayPass(err) {
				return idUnknown, found
			}
		case endingSince.IsZero():
			endingSince = time.Now()
		case time.Since(endingSince) >= min(markerWait, c.options.Timeout/8):
			return idBlocked, found
		}
		if !backoff.Sleep(ctx, markerPause) {
			if awaitsMarkers(found) {
				return idBlocked, found
			}
			return idUnknown, found
		}
	}
}

// mayPass reports an error that the next request may not get. The client gives up if it picks the same dead seed twice.
func mayPass(err error) bool {
	_, fromNetwork := errors.AsType[net.Error](err)
	return fromNetwork || kerr.IsRetriable(err)
}

func (c coordinators) initProducer(ctx context.Context, id string) (*kmsg.InitProducerIDResponse, error) {
	request := kmsg.NewPtrInitProducerIDRequest()
	request.TransactionalID = &id
	request.TransactionTimeoutMillis = int32(transactionTimeout(c.options).Milliseconds())
	reply, err := request.RequestWith(ctx, c.client)
	if err != nil {
		return nil, err
	}
	return reply, kerr.ErrorForCode(reply.ErrorCode)
}

type transactionState = kmsg.DescribeTransactionsResponseTransactionState

func (c coordinators) describe(ctx context.Context, id string) (transactionState, error) {
	request := kmsg.NewPtrDescribeTransactionsRequest()
	request.TransactionalIDs = []string{id}
	reply, err := request.RequestWith(ctx, c.client)
	if err != nil {
		return transactionState{}, err
	}
	if len(reply.TransactionStates) != 1 {
		return transactionState{}, errors.New("the broker's reply does not describe it")
	}
	return reply.TransactionStates[0], kerr.ErrorForCode(reply.TransactionStates[0].ErrorCode)
}

// awaitsMarkers reports that the coordinator has stored the transaction's outcome, which can no longer change.
func awaitsMarkers(transaction transactionState) bool {
	return transaction.State == "PrepareCommit" || transaction.State == "PrepareAbort"
}

// awaitsMarkerFrom relies on the coordinator, which drops each partition from the list once it has the marker.
func awaitsMarkerFrom(transaction transactionState, lane relay.Lane) bool {
	for _, topic := range transaction.Topics {
		if topic.Topic == lane.Destination && slices.Contains(topic.Partitions, lane.Partition) {
			return awaitsMarkers(transaction)
		}
	}
	return false
}
