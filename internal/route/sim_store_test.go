package route_test

import (
	"context"
	"errors"
	"time"

	"github.com/relay/relay"
)

const storedLine = "stores position %s, settled %v, last parked %d, pending %t"

// simStore is the model store as one process reaches it.
type simStore struct {
	modelStore
	p *process
	// A write that was given up on must not land after a later one; see relay.Store.
	asked, landed int
}

func (m *simStore) Acquire(ctx context.Context, holder string, ttl time.Duration) (relay.Lease, relay.RouteRecord, error) {
	type term struct {
		lease  relay.Lease
		record relay.RouteRecord
	}
	s := m.p.sim
	won, err := exchange(ctx, m.p, storePeer, "acquire", func() (won term, err error) {
		before := s.lease.Holder
		if won.lease, won.record, err = m.modelStore.Acquire(ctx, holder, ttl); err == nil {
			m.p.epoch = won.lease.Epoch
			if s.note(holder, "leads in epoch %d", won.lease.Epoch); before != holder && before != "" {
				s.counts["takeovers"]++
			}
		}
		return won, err
	})
	return won.lease, won.record, err
}

func (m *simStore) Renew(ctx context.Context, lease relay.Lease, write relay.StoreWrite) (relay.Notes, error) {
	m.asked++
	s, number := m.p.sim, m.asked
	return exchange(ctx, m.p, storePeer, "renew", func() (relay.Notes, error) {
		if number < m.landed {
			return nil, relay.ErrLeaseLost
		}
		m.landed = number
		// A store without transactions may stop between any two parts.
		random, parts := s.dice("tear"), len(write.Park)+len(write.Unpark)
		torn := parts > 0 && s.strikes(random, tornWrite)
		if torn {
			done := 1 + random.IntN(parts)
			write = relay.StoreWrite{Park: write.Park[:min(done, len(write.Park))], Unpark: write.Unpark[:max(0, done-len(write.Park))]}
		}
		notes, err := m.modelStore.Renew(ctx, lease, write)
		if errors.Is(err, relay.ErrLeaseLost) {
			s.counts["writes of a deposed leader refused"]++
			s.note(m.p.name, "is refused a write in epoch %d", lease.Epoch)
			return nil, err
		}
		if s.checkWrite(m.p, write); torn {
			return nil, errDown
		}
		return notes, err
	})
}

func (m *simStore) Extend(ctx context.Context, lease relay.Lease) (relay.Notes, error) {
	return exchange(ctx, m.p, storePeer, "extend", func() (relay.Notes, error) { return m.modelStore.Extend(ctx, lease) })
}

func (m *simStore) Release(ctx context.Context, lease relay.Lease) error {
	return send(ctx, m.p, storePeer, "release", func() error {
		m.p.sim.note(m.p.name, "releases epoch %d", lease.Epoch)
		return m.modelStore.Release(ctx, lease)
	})
}

func (m *simStore) Assign(ctx context.Context, term relay.Lease, holder string, ttl time.Duration) error {
	return send(ctx, m.p, storePeer, "assign", func() error {
		m.p.sim.note(m.p.name, "assigns epoch %d to %s", term.Epoch, holder)
		return m.modelStore.Assign(ctx, term, holder, ttl)
	})
}

func (m *simStore) Note(ctx context.Context, topic relay.NoteKey, value string) error {
	return send(ctx, m.p, storePeer, "note", func() error { return m.modelStore.Note(ctx, topic, value) })
}

func (m *simStore) ListParked(ctx context.Context, after uint64) ([]relay.ParkedEvent, error) {
	return exchange(ctx, m.p, storePeer, "list parked", func() ([]relay.ParkedEvent, error) {
		page, err := m.modelStore.ListParked(ctx, after)
		return page[:min(len(page), 16)], err
	})
}

func (m *simStore) ReadParked(ctx context.Context, ordinals []uint64) ([]relay.ParkedEvent, error) {
	return exchange(ctx, m.p, storePeer, "read parked", func() ([]relay.ParkedEvent, error) { return m.modelStore.ReadParked(ctx, ordinals) })
}
