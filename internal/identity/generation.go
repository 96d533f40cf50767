package identity

import (
	"context"
	"strconv"

	"github.com/relay/relay"
)

// retiredKey names the record whose notes have the last generation of each destination's routes that were torn down.
const retiredKey = "@retired"

// Stores returns the store of each key in one database.
type Stores func(key string) relay.Store

// With runs work on a key's store, and then closes it.
func (stores Stores) With(key string, work func(relay.Store) error) error {
	store := stores(key)
	defer store.Close()
	return work(store)
}

func (stores Stores) load(ctx context.Context, key string) (record relay.RouteRecord, err error) {
	err = stores.With(key, func(store relay.Store) error {
		record, err = store.Load(ctx)
		return err
	})
	return record, err
}

// retiredNote returns the key of a route's note under retiredKey: its destination, or its name if it has no fingerprint.
func retiredNote(route Naming) relay.NoteKey {
	if route.Known() {
		return relay.NoteKey(route.Destination)
	}
	return relay.NoteKey(route.Name)
}

func retiredGeneration(notes relay.Notes, route Naming) uint32 {
	generation, _ := strconv.ParseUint(notes[retiredNote(route)], 10, 32) // No note means no generation.
	return uint32(generation)
}

// Retire keeps the generation of a route that is about to be dropped, for LeastGeneration.
func (stores Stores) Retire(ctx context.Context, key string, record relay.RouteRecord) error {
	route := In(key, record.Notes).Naming
	if record.Generation == 0 {
		return nil
	}
	return stores.With(retiredKey, func(store relay.Store) error {
		retired, err := store.Load(ctx)
		if err != nil || retiredGeneration(retired.Notes, route) >= record.Generation {
			return err
		}
		return store.Note(ctx, retiredNote(route), strconv.FormatUint(uint64(record.Generation), 10))
	})
}

// LeastGeneration is the lowest generation with which a route may begin to send to its destination.
// With a lower one, its sequences could fall below those that another route has sent there.
func (stores Stores) LeastGeneration(ctx context.Context, key string, route Naming) (least uint32, err error) {
	var retired relay.RouteRecord
	var entries []relay.RouteEntry
	err = stores.With(retiredKey, func(store relay.Store) error {
		if retired, err = store.Load(ctx); err != nil {
			return err
		}
		entries, err = store.List(ctx)
		return err
	})
	least = 1 + max(retiredGeneration(retired.Notes, route), retiredGeneration(retired.Notes, Naming{Name: route.Name}))
	for _, other := range Read(entries) {
		switch {
		case other.Key == key, other.Known() && (other.Destination != route.Destination || other.Sink == "stdout"):
			// This is the route itself, or a route that sends elsewhere.
		case other.Known() && (other.Reads != route.Reads || other.Source != route.Source):
			least = max(least, other.Generation+1)
		default:
			// Both routes number their events alike, so an event that both send keeps its sequence.
			least = max(least, other.Generation)
		}
	}
	return least, err
}
