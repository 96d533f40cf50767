package route_test

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/relay/relay"
)

type modelStore struct{ *world }

func (s modelStore) record() relay.RouteRecord {
	record := relay.RouteRecord{Checkpoint: s.stored, Notes: maps.Clone(s.notes), Renewal: strconv.FormatInt(s.expires.UnixNano(), 10)}
	if time.Now().Before(s.expires) {
		record.Holder = s.lease.Holder
	}
	return record
}

func (s modelStore) Acquire(_ context.Context, holder string, ttl time.Duration) (lease relay.Lease, record relay.RouteRecord, err error) {
	s.with(func() {
		if record = s.record(); record.Holder != "" && record.Holder != holder {
			err = &relay.LeaseHeldError{Holder: record.Holder, Notes: record.Notes}
			return
		}
		s.lease, s.expires = relay.Lease{Holder: holder, Epoch: s.lease.Epoch + 1, TTL: ttl}, time.Now().Add(ttl)
		lease = s.lease
	})
	return lease, record, err
}

func (s modelStore) Renew(ctx context.Context, lease relay.Lease, write relay.StoreWrite) (notes relay.Notes, _ error) {
	var hangs bool
	if s.with(func() { hangs = s.storeHangs }); hangs {
		ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
		defer cancel()
		return nil, hanging(ctx, nil)
	}
	err := s.hook(&s.onRenew)
	s.with(func() {
		if err == nil && lease != s.lease {
			err = relay.ErrLeaseLost
		}
		if err != nil {
			return
		}
		for _, parked := range write.Park {
			if _, stored := s.parked[parked.Ordinal]; stored || !parked.Amends {
				parked.Amends = false
				s.parked[parked.Ordinal] = parked
			}
		}
		for _, ordinal := range write.Unpark {
			delete(s.parked, ordinal)
		}
		if s.expires, s.saves, notes = time.Now().Add(lease.TTL), s.saves+1, maps.Clone(s.notes); write.Checkpoint != nil {
			s.stored = *write.Checkpoint
		}
	})
	return notes, err
}

func (s modelStore) Extend(ctx context.Context, lease relay.Lease) (relay.Notes, error) {
	return s.Renew(ctx, lease, relay.StoreWrite{})
}

func (s modelStore) Release(_ context.Context, lease relay.Lease) error {
	s.with(func() {
		if lease == s.lease {
			s.expires = time.Time{}
		}
	})
	return nil
}

func (s modelStore) Assign(_ context.Context, term relay.Lease, holder string, ttl time.Duration) error {
	s.with(func() {
		if term.Holder == s.lease.Holder && term.Epoch == s.lease.Epoch && !s.expires.IsZero() {
			s.lease.Holder, s.expires = holder, time.Now().Add(ttl)
		}
	})
	return nil
}

func (modelStore) List(context.Context, ...string) ([]relay.RouteEntry, error) { return nil, nil }

func (s modelStore) Load(context.Context) (record relay.RouteRecord, _ error) {
	s.with(func() { record = s.record() })
	return record, nil
}

func (s modelStore) Note(_ context.Context, topic relay.NoteKey, value string) error {
	s.with(func() { s.notes[topic] = value })
	return nil
}

func (s modelStore) ListParked(_ context.Context, after uint64) (page []relay.ParkedEvent, _ error) {
	s.with(func() {
		for ordinal := after + 1; ordinal <= s.stored.LastParked && len(page) < 2000; ordinal++ {
			if parked, stored := s.parked[ordinal]; stored {
				page = append(page, parked)
			}
		}
	})
	return page, nil
}

func (s modelStore) ReadParked(_ context.Context, ordinals []uint64) (found []relay.ParkedEvent, _ error) {
	s.with(func() {
		for _, ordinal := range slices.Sorted(slices.Values(ordinals)) {
			if parked, stored := s.parked[ordinal]; stored {
				found = append(found, parked)
			}
		}
	})
	return found, nil
}

func (s modelStore) SkipParked(_ context.Context, ordinal uint64) error {
	s.with(func() { delete(s.parked, ordinal) })
	return nil
}

func (s modelStore) Reset(_ context.Context, checkpoint relay.Checkpoint) error {
	s.with(func() {
		checkpoint.LastParked = s.stored.LastParked
		s.stored, s.lease.Epoch = checkpoint, s.lease.Epoch+1
	})
	return nil
}

func (modelStore) Drop(context.Context) (bool, error) { panic("a route never drops its state") }

func (modelStore) Close() {}
