// Package dynamostore keeps a route's checkpoint, lease and parked events in a DynamoDB table.
//
// The checkpoint and the lease are in one item, the head, and every change to it is one conditional write.
// A large checkpoint is first written to further items, and the head is then switched to them.
//
// DynamoDB has no clock to put in a condition, and hosts' clocks may differ. So a lease has expired when a standby
// has itself seen the head stay unchanged for the lease's length. The holder counts from before its write and the
// standby from after it, so the holder always gives up first.
package dynamostore

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
)

// indexRoute names a head with a note for each route that has an identity. With it, List needs no privilege to scan the table.
const indexRoute = "@routes"

type store struct {
	client *client
	route  string
	items  partition
	// seen has been the head's version since the local time seenSince.
	seen      version
	seenSince time.Time
	// renewing makes Renew and Extend take turns at the head, so that their writes arrive in the order of their numbers.
	renewing sync.Mutex
	// writes numbers this store's writes, so that one which timed out cannot be applied after a later one.
	writes int64
	// spills are those of the present term that may exist.
	spills []spill
}

var _ relay.Store = (*store)(nil)

// Share implements state.Sharer.
func (s *store) Share(key string) relay.Store {
	return &store{client: s.client, route: key, items: s.client.partition(key)}
}

// No attribute in these conditions has a name that DynamoDB reserves.

func inEpoch(epoch int64) condition {
	if epoch == 0 {
		return condition{expression: new("attribute_not_exists(epoch)")}
	}
	return condition{new("epoch = :was"), item{":was": number(epoch)}}
}

func unchanged(h head) condition {
	if h.epoch == 0 {
		return inEpoch(0)
	}
	return condition{new("epoch = :was AND writes = :count"), item{":was": number(h.epoch), ":count": number(h.writes)}}
}

func inTerm(lease relay.Lease, write int64) condition {
	values := item{":was": number(lease.Epoch), ":who": text(lease.Holder), ":count": number(write)}
	return condition{new("epoch = :was AND holder = :who AND writes < :count"), values}
}

// expired reports whether this store has seen the head unchanged for the length of its lease.
func (s *store) expired(h head) bool {
	if s.seen != h.version() {
		s.seen = h.version()
		s.seenSince = time.Now()
	}
	return time.Since(s.seenSince) >= h.ttl
}

// grant gives the lease to a holder in an epoch, unless the head has changed.
func (s *store) grant(ctx context.Context, h head, lease relay.Lease) error {
	s.writes++
	_, err := s.items.updateHead(ctx, unchanged(h), item{
		"format": number(format), "epoch": number(lease.Epoch), "writes": number(s.writes),
		"holder": text(lease.Holder), "lease_ms": number(lease.TTL.Milliseconds()), "renewed_ms": number(time.Now().UnixMilli()),
	})
	return err
}

// Acquire writes nothing while another instance leads, so a standby may call it often.
func (s *store) Acquire(ctx context.Context, holder string, ttl time.Duration) (relay.Lease, relay.RouteRecord, error) {
	var taken head
	lease := relay.Lease{Holder: holder, TTL: ttl}
	asked := time.Now()
	err := s.items.withHead(ctx, func(h head) error {
		if h.holder != "" && h.holder != holder && !s.expired(h) {
			return &relay.LeaseHeldError{Holder: h.holder, Notes: h.notes}
		}
		lease.Epoch = h.nextEpoch()
		taken = h
		taken.epoch = lease.Epoch
		return s.grant(ctx, h, lease)
	})
	if err != nil {
		return relay.Lease{}, relay.RouteRecord{}, err
	}
	s.spills = []spill{taken.spill}
	var record relay.RouteRecord
	load := func(ctx context.Context) (err error) {
		record, err = s.readRecord(ctx, taken)
		return err
	}
	if taken.spill.parts > 0 {
		err = state.Extension{Store: s, Lease: lease, Renewed: asked}.During(ctx, load)
	} else {
		err = load(ctx)
	}
	if err == nil {
		// Unused parts only take space, so deleting them must not use up the term.
		sweeping, cancel := context.WithTimeout(ctx, ttl/4)
		defer cancel()
		_ = s.sweep(sweeping, lease.Epoch, taken.spill)
	}
	return lease, record, err
}

// Renew writes the parked events first. They count only once the checkpoint has followed.
func (s *store) Renew(ctx context.Context, lease relay.Lease, write relay.StoreWrite) (relay.Notes, error) {
	if err := s.writeParking(ctx, lease, write); err != nil {
		return nil, asLeaseLost(err)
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
		s.spills = append(s.spills, staged) // The head may or may not name it now.
		return nil, err
	}
	// A paced delete takes as long as the put did, and the caller extends the term during a large write.
	discarding, cancel := context.WithTimeout(ctx, lease.TTL/4+2*time.Duration(staged.bytes)*time.Second/pacedRate)
	defer cancel()
	s.discardSpills(discarding, staged)
	return notes, nil
}

// asLeaseLost translates the error of a write whose condition was the term.
func asLeaseLost(err error) error {
	if errors.Is(err, errConflict) {
		return relay.ErrLeaseLost
	}
	return err
}

// Extend counts as a write, since that is what a standby watches.
func (s *store) Extend(ctx context.Context, lease relay.Lease) (relay.Notes, error) {
	return s.renew(ctx, lease, item{})
}

// renew extends the term, and sets further attributes of the head.
func (s *store) renew(ctx context.Context, lease relay.Lease, attributes item) (relay.Notes, error) {
	s.renewing.Lock()
	defer s.renewing.Unlock()
	s.writes++
	attributes["writes"] = number(s.writes)
	attributes["renewed_ms"] = number(time.Now().UnixMilli())
	stored, err := s.items.updateHead(ctx, inTerm(lease, s.writes), attributes)
	if err != nil {
		return nil, asLeaseLost(err)
	}
	return notesOf(stored), nil
}

// Release does nothing if the term is already over.
func (s *store) Release(ctx context.Context, lease relay.Lease) error {
	s.writes++
	_, err := s.items.updateHead(ctx, inTerm(lease, s.writes), item{"writes": number(s.writes), "holder": nil})
	if errors.Is(err, errConflict) {
		return nil
	}
	return err
}

// Assign counts as a write, so that each standby begins to watch the lease anew.
func (s *store) Assign(ctx context.Context, term relay.Lease, holder string, ttl time.Duration) error {
	return s.items.withHead(ctx, func(h head) error {
		if h.epoch != term.Epoch || h.holder != term.Holder {
			return nil
		}
		s.writes = max(s.writes, h.writes)
		return s.grant(ctx, h, relay.Lease{Holder: holder, Epoch: h.epoch, TTL: ttl})
	})
}

// Load starts again if the leader has moved on and deleted the parts that Load was reading.
func (s *store) Load(ctx context.Context) (record relay.RouteRecord, err error) {
	var incomplete spill
	err = s.items.withHead(ctx, func(h head) error {
		record, err = s.readRecord(ctx, h)
		if errors.Is(err, errPartMissing) && h.spill.name != incomplete.name {
			incomplete = h.spill
			return errConflict
		}
		return err
	})
	return record, err
}

func (s *store) Note(ctx context.Context, key relay.NoteKey, value string) error {
	if key == relay.IdentityNote {
		if err := s.setIndexEntry(ctx, "listed"); err != nil {
			return err
		}
	}
	return s.items.setNote(ctx, string(key), value)
}

// setIndexEntry adds the route to the index, or removes it if the value is empty.
func (s *store) setIndexEntry(ctx context.Context, value string) error {
	if strings.Contains(s.route, "@") {
		return nil
	}
	return s.client.partition(indexRoute).setNote(ctx, s.route, value)
}

func (s *store) List(ctx context.Context, keys ...string) ([]relay.RouteEntry, error) {
	index, err := s.client.partition(indexRoute).head(ctx)
	if errors.Is(err, errNoTable) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	for _, key := range keys {
		index.notes[relay.NoteKey(key)] = ""
	}
	var entries []relay.RouteEntry
	for _, key := range slices.Sorted(maps.Keys(index.notes)) {
		route := string(key)
		h, err := s.client.partition(route).head(ctx)
		if err != nil {
			return nil, err
		}
		if h.exists() && !strings.Contains(route, "@") {
			entries = append(entries, relay.RouteEntry{
				Key: route, Identity: h.notes[relay.IdentityNote], Generation: h.checkpoint.Generation, Holder: h.liveHolder(),
			})
		}
	}
	return entries, nil
}

// Reset leaves the holder alone, so that no other instance starts before the holder has noticed.
// The next term deletes the parts of the checkpoint that Reset replaces.
func (s *store) Reset(ctx context.Context, checkpoint relay.Checkpoint) error {
	checkpoint.Pending = nil
	return s.items.withHead(ctx, func(h head) error {
		checkpoint.Generation = max(checkpoint.Generation, h.checkpoint.Generation)
		attributes, _, err := s.stage(ctx, h.epoch, checkpoint)
		if err != nil {
			return err
		}
		delete(attributes, "last_parked")
		maps.Copy(attributes, item{"format": number(format), "epoch": number(h.nextEpoch()), "writes": number(0)})
		_, err = s.items.updateHead(ctx, inEpoch(h.epoch), attributes)
		return err
	})
}

// Drop has no time to watch a lease, so it trusts the holder's clock. If that
// clock is wrong, a running leader loses its checkpoint and starts afresh.
func (s *store) Drop(ctx context.Context) (bool, error) {
	var last head
	err := s.items.withHead(ctx, func(h head) error {
		if h.liveHolder() != "" {
			return &relay.LeaseHeldError{Holder: h.holder}
		}
		last = h
		if !h.exists() {
			return nil
		}
		return s.items.removeHead(ctx, unchanged(h))
	})
	if err == nil {
		err = s.dropParked(ctx)
	}
	if err == nil && last.notes[relay.IdentityNote] != "" {
		err = s.setIndexEntry(ctx, "")
	}
	if err != nil {
		return false, err
	}
	// An instance that starts meanwhile keeps the parts of its own epoch.
	return last.exists(), s.sweep(ctx, last.epoch+1, spill{})
}

func (s *store) Close() { s.client.disconnect() }
