// Package dynamostore keeps a route's checkpoint and lease in a DynamoDB table.
//
// Both are in one item, the head, and every change to it is one conditional
// write. A large checkpoint is first written to further items, and the head is
// then switched to them.
//
// DynamoDB has no clock to put in a condition, and hosts' clocks may differ. So
// a lease has expired when a contender has itself watched the head stay unchanged
// for the lease's length. The holder counts from before its write and the
// contender from after it, so the holder always gives up first.
package dynamostore

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb/types"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
)

const (
	timeout = 5 * time.Second
	headKey = "head"
	// rounds is how often a read and the write that depends on it are tried, if another writer comes between.
	rounds = 10
)

var (
	errConflict = errors.New("the route's state keeps changing")
	errNoTable  = errors.New("there is no state table")
)

type store struct {
	table      Table
	route      string
	connection *connection
	// watched has been the head's beat since the local time watchedSince.
	watched      beat
	watchedSince time.Time
	// renewing makes Renew and Extend take turns at the head, so that their writes arrive in the order of their numbers.
	renewing sync.Mutex
	// writes numbers this store's writes, so that one which was given up on cannot land after a later one.
	writes int64
	// spills are those of the present term that may exist.
	spills []spill
	// notes are as the last update found them.
	notes relay.Notes
}

func (s *store) key(name string) item { return item{partitionKey: text(s.route), sortKey: text(name)} }

func (s *store) get(ctx context.Context, name string) (item, error) {
	reply, err := call(ctx, s, (*dynamodb.Client).GetItem, &dynamodb.GetItemInput{TableName: &s.table.Name, Key: s.key(name), ConsistentRead: new(true)})
	if err != nil {
		return nil, err
	}
	return reply.Item, nil
}

// remove deletes an item, if the condition is nil or holds, and returns what it had.
func (s *store) remove(ctx context.Context, name string, when *condition) (item, error) {
	input := &dynamodb.DeleteItemInput{TableName: &s.table.Name, Key: s.key(name), ReturnValues: types.ReturnValueAllOld}
	if when != nil {
		input.ConditionExpression, input.ExpressionAttributeValues = &when.expression, when.values
	}
	reply, err := callPaced(ctx, s, 0, (*dynamodb.Client).DeleteItem, input)
	if err != nil {
		return nil, err
	}
	// A delete costs as much as the item's size, which only its reply tells.
	s.connection.reserve(len(blobOf(reply.Attributes["data"])))
	return reply.Attributes, nil
}

// removePart deletes a part of about so many bytes, without reading it back.
func (s *store) removePart(ctx context.Context, name string, size int) error {
	_, err := callPaced(ctx, s, size, (*dynamodb.Client).DeleteItem, &dynamodb.DeleteItemInput{TableName: &s.table.Name, Key: s.key(name)})
	return err
}

func (s *store) head(ctx context.Context) (head, error) {
	stored, err := s.get(ctx, headKey)
	if err != nil {
		return head{}, err
	}
	return parseHead(stored)
}

// condition is an expression on a head. None of its names is a reserved word.
type condition struct {
	expression string
	values     item
}

func inEpoch(epoch int64) condition {
	if epoch == 0 {
		return condition{expression: "attribute_not_exists(epoch)"}
	}
	return condition{"epoch = :was", item{":was": number(epoch)}}
}

func unchanged(h head) condition {
	if h.epoch == 0 {
		return inEpoch(0)
	}
	return condition{"epoch = :was AND writes = :count", item{":was": number(h.epoch), ":count": number(h.writes)}}
}

func inTerm(lease relay.Lease, write int64) condition {
	return condition{"epoch = :was AND holder = :who AND writes < :count", item{":was": number(lease.Epoch), ":who": text(lease.Holder), ":count": number(write)}}
}

// nextEpoch begins at the time, so that a route which is dropped and made again does not reuse epochs.
func nextEpoch(h head) int64 {
	if h.epoch == 0 {
		return time.Now().UnixMilli()
	}
	return h.epoch + 1
}

// update sets the head's attributes, and removes those that are nil.
func (s *store) update(ctx context.Context, when condition, attributes item) error {
	input := &dynamodb.UpdateItemInput{
		TableName: &s.table.Name, Key: s.key(headKey), ConditionExpression: &when.expression,
		ExpressionAttributeNames: map[string]string{}, ExpressionAttributeValues: item{}, ReturnValues: types.ReturnValueNone,
	}
	maps.Copy(input.ExpressionAttributeValues, when.values)
	var set, removed []string
	for _, name := range slices.Sorted(maps.Keys(attributes)) {
		// A note's topic may have any characters, and there is only one in a write.
		alias := name
		if strings.HasPrefix(name, notePrefix) {
			alias = notePrefix
		}
		if input.ExpressionAttributeNames["#"+alias] = name; attributes[name] == nil {
			removed = append(removed, "#"+alias)
		} else {
			set, input.ExpressionAttributeValues[":"+alias] = append(set, "#"+alias+" = :"+alias), attributes[name]
		}
	}
	expression := "SET " + strings.Join(set, ", ")
	if len(removed) > 0 {
		expression += " REMOVE " + strings.Join(removed, ", ")
	}
	input.UpdateExpression, input.ReturnValues = &expression, types.ReturnValueAllNew
	reply, err := call(ctx, s, (*dynamodb.Client).UpdateItem, input)
	if err == nil {
		s.notes = notesOf(reply.Attributes)
	}
	return err
}

// withHead runs work on the current head, and again if that changes under it.
func (s *store) withHead(ctx context.Context, work func(head) error) (err error) {
	for range rounds {
		var h head
		if h, err = s.head(ctx); err != nil {
			return err
		}
		if err = work(h); !errors.Is(err, errConflict) {
			return err
		}
	}
	return err
}

// expired reports whether this store has seen the head unchanged for the length of its lease.
func (s *store) expired(h head) bool {
	if s.watched != h.beat {
		s.watched, s.watchedSince = h.beat, time.Now()
	}
	return time.Since(s.watchedSince) >= h.ttl
}

// Acquire writes nothing while another instance leads, so a standby may call it often.
func (s *store) Acquire(ctx context.Context, holder string, ttl time.Duration) (relay.Lease, relay.RouteRecord, error) {
	var taken head
	asked := time.Now()
	err := s.withHead(ctx, func(h head) error {
		if h.holder != "" && h.holder != holder && !s.expired(h) {
			return &relay.LeaseHeldError{Holder: h.holder, Notes: h.notes}
		}
		taken = h
		taken.epoch = nextEpoch(h)
		s.writes++
		return s.update(ctx, unchanged(h), item{
			"format": number(format), "epoch": number(taken.epoch), "writes": number(s.writes),
			"holder": text(holder), "lease_ms": number(ttl.Milliseconds()), "renewed_ms": number(time.Now().UnixMilli()),
		})
	})
	if err != nil {
		return relay.Lease{}, relay.RouteRecord{}, err
	}
	s.spills = []spill{{name: taken.spill, parts: taken.parts}}
	lease := relay.Lease{Holder: holder, Epoch: taken.epoch, TTL: ttl}
	var record relay.RouteRecord
	load := func(ctx context.Context) (err error) {
		record, err = s.record(ctx, taken)
		return err
	}
	if taken.parts > 0 {
		err = state.Extension{Store: s, Lease: lease, Renewed: asked}.During(ctx, load)
	} else {
		err = load(ctx)
	}
	if err == nil {
		// Orphans only take space, and must not use up the term.
		sweeping, cancel := context.WithTimeout(ctx, ttl/4)
		defer cancel()
		_ = s.sweep(sweeping, taken)
	}
	return lease, record, err
}

// Renew writes the parked events first. They count only once the checkpoint has followed.
func (s *store) Renew(ctx context.Context, lease relay.Lease, write relay.StoreWrite) (relay.Notes, error) {
	if len(write.Park) > 0 || len(write.Unpark) > 0 {
		if err := s.writeParking(ctx, lease, write); errors.Is(err, errConflict) {
			return nil, relay.ErrLeaseLost
		} else if err != nil {
			return nil, err
		}
	}
	if write.Checkpoint == nil {
		return s.Extend(ctx, lease)
	}
	attributes, staged, err := s.stage(ctx, lease.Epoch, *write.Checkpoint)
	var notes relay.Notes
	if err == nil {
		notes, err = s.renew(ctx, lease, attributes)
	}
	if err != nil {
		s.spills = append(s.spills, staged) // The head may name it now, or not.
		return nil, err
	}
	// A paced delete takes as long as the put did, and the caller extends the term during a large write.
	discarding, cancel := context.WithTimeout(ctx, lease.TTL/4+2*time.Duration(staged.bytes)*time.Second/pacedRate)
	defer cancel()
	s.discard(discarding, staged)
	return notes, nil
}

// Extend counts as a write, since that is what a contender watches.
func (s *store) Extend(ctx context.Context, lease relay.Lease) (relay.Notes, error) {
	return s.renew(ctx, lease, item{})
}

// Note changes neither the epoch nor the count of writes, so it does not pass for a renewal.
func (s *store) Note(ctx context.Context, topic relay.NoteKey, value string) error {
	if topic == state.Identity {
		if err := s.setListed(ctx, true); err != nil {
			return err
		}
	}
	ours := condition{"attribute_not_exists(#format) OR #format = :format", item{}}
	note := text(value)
	if value == "" {
		note = nil
	}
	return s.update(ctx, ours, item{"format": number(format), notePrefix + string(topic): note})
}

// renew extends the term, and sets further attributes of the head.
func (s *store) renew(ctx context.Context, lease relay.Lease, attributes item) (relay.Notes, error) {
	s.renewing.Lock()
	defer s.renewing.Unlock()
	s.writes++
	attributes["writes"], attributes["renewed_ms"] = number(s.writes), number(time.Now().UnixMilli())
	err := s.update(ctx, inTerm(lease, s.writes), attributes)
	if errors.Is(err, errConflict) {
		return nil, relay.ErrLeaseLost
	}
	return s.notes, err
}

// Release does nothing if the term is already over.
func (s *store) Release(ctx context.Context, lease relay.Lease) error {
	s.writes++
	err := s.update(ctx, inTerm(lease, s.writes), item{"writes": number(s.writes), "holder": nil})
	if errors.Is(err, errConflict) {
		return nil
	}
	return err
}

// Assign counts as a write, so that each contender begins to watch the lease anew.
func (s *store) Assign(ctx context.Context, term relay.Lease, holder string, ttl time.Duration) error {
	return s.withHead(ctx, func(h head) error {
		if h.epoch != term.Epoch || h.holder != term.Holder {
			return nil
		}
		s.writes = max(s.writes, h.writes) + 1
		return s.update(ctx, unchanged(h), item{
			"writes": number(s.writes), "holder": text(holder), "lease_ms": number(ttl.Milliseconds()), "renewed_ms": number(time.Now().UnixMilli()),
		})
	})
}

// Load starts again if the leader has moved on and deleted the parts that it was reading.
func (s *store) Load(ctx context.Context) (record relay.RouteRecord, err error) {
	var incomplete string
	err = s.withHead(ctx, func(h head) error {
		if record, err = s.record(ctx, h); errors.Is(err, errPartMissing) && h.spill != incomplete {
			incomplete = h.spill
			return errConflict
		}
		return err
	})
	return record, err
}

// Reset leaves the holder alone, so that no other instance starts before the
// holder has noticed. The next term sweeps up the parts that it replaces.
func (s *store) Reset(ctx context.Context, checkpoint relay.Checkpoint) error {
	return s.withHead(ctx, func(h head) error {
		checkpoint.Generation, checkpoint.Pending = max(checkpoint.Generation, h.generation), nil
		attributes, _, err := s.stage(ctx, h.epoch, checkpoint)
		if err != nil {
			return err
		}
		delete(attributes, "last_parked")
		attributes["format"], attributes["epoch"], attributes["writes"] = number(format), number(nextEpoch(h)), number(0)
		return s.update(ctx, inEpoch(h.epoch), attributes)
	})
}

// Drop has no time to watch a lease, so it alone goes by the holder's clock. If
// that is wrong, a running leader loses its checkpoint and starts afresh.
func (s *store) Drop(ctx context.Context) (dropped bool, err error) {
	var last int64
	var listed bool
	err = s.withHead(ctx, func(h head) error {
		if h.holder != "" && time.Since(h.renewed) < h.ttl {
			return &relay.LeaseHeldError{Holder: h.holder}
		}
		if last, dropped = h.epoch, h.epoch != 0 || len(h.notes) > 0; !dropped {
			return nil
		}
		listed = h.notes[state.Identity] != ""
		when := unchanged(h)
		_, err := call(ctx, s, (*dynamodb.Client).DeleteItem, &dynamodb.DeleteItemInput{
			TableName: &s.table.Name, Key: s.key(headKey), ConditionExpression: &when.expression, ExpressionAttributeValues: when.values,
		})
		return err
	})
	if err == nil {
		err = s.dropParked(ctx)
	}
	if err == nil && listed {
		err = s.setListed(ctx, false)
	}
	if err != nil {
		return false, err
	}
	// An instance that starts meanwhile keeps the parts of its own epoch.
	return dropped, s.sweep(ctx, head{beat: beat{epoch: last + 1}})
}

func (s *store) Close() { s.connection.disconnect() }
