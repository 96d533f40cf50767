// Package late remembers the events that a Serial writer stored after their call had timed out.
//
// The route sends such an event again, in any call and position, and perhaps as a new copy.
// The writer must then accept the event without storing it twice.
package late

import (
	"hash/maphash"

	"github.com/relay/relay"
)

// maxEvents bounds a Stored to about 1 MiB. An event that expires or is skipped never comes again, so its key stays.
const maxEvents = 1 << 15

// Key identifies an event within this process, and keeps none of the event's memory alive.
type Key [2]uint64

// identity has only fields that a parked event keeps. The id alone is not enough, since an outbox may repeat one.
type identity struct{ id, sequence, replay, aggregateType, aggregateID, eventType string }

var seeds = [2]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()}

func keyOf(event *relay.Event) Key {
	fields := identity{event.ID, event.Sequence, event.Replay, event.AggregateType, event.AggregateID, event.Type}
	return Key{maphash.Comparable(seeds[0], fields), maphash.Comparable(seeds[1], fields)}
}

// Keys returns the key of each event.
func Keys(events []*relay.Event) []Key {
	keys := make([]Key, len(events))
	for i, event := range events {
		keys[i] = keyOf(event)
	}
	return keys
}

// Stored is the events of one lane that were stored but not yet reported as accepted. The zero value is empty.
type Stored struct{ copies map[Key]int }

// Add remembers events. At the limit it first forgets all earlier ones, which are then stored twice if they come again.
// Forgetting only some could repeat an aggregate's older event without its newer one.
func (s *Stored) Add(keys []Key) {
	if s.copies == nil || len(s.copies)+len(keys) > maxEvents {
		s.copies = make(map[Key]int, len(keys))
	}
	for _, key := range keys {
		s.copies[key]++
	}
}

// Publish passes the events that are not stored yet to send, which returns how many it stored and why the next failed.
// Publish returns the same for all the events. A stored event that follows the failed one stays remembered.
func (s *Stored) Publish(events []*relay.Event, send func([]*relay.Event) (int, error)) (accepted int, err error) {
	if len(s.copies) == 0 {
		s.copies = nil
		return send(events)
	}
	keys := Keys(events)
	wasStored := make([]bool, len(events))
	var unsent []*relay.Event
	for i, key := range keys {
		if wasStored[i] = s.take(key); !wasStored[i] {
			unsent = append(unsent, events[i])
		}
	}
	sent := 0
	if len(unsent) > 0 {
		sent, err = send(unsent)
	}
	for ; accepted < len(events) && (wasStored[accepted] || sent > 0); accepted++ {
		if !wasStored[accepted] {
			sent--
		}
	}
	for i := accepted; i < len(events); i++ {
		if wasStored[i] {
			s.copies[keys[i]]++
		}
	}
	return accepted, err
}

func (s *Stored) take(key Key) bool {
	copies := s.copies[key]
	if copies > 1 {
		s.copies[key]--
	} else {
		delete(s.copies, key)
	}
	return copies > 0
}
