package route

import (
	"context"
	"crypto/rand"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/state"
)

// findState learns the key under which the route is stored, unless it is known.
func (r *Route) findState(ctx context.Context) error {
	if r.config.Match == nil {
		return nil
	}
	match, err := r.config.Match(ctx)
	if err != nil {
		return err
	}
	// Other goroutines read the config's other fields.
	found := r.config.WithMatch(match)
	r.config.Key, r.config.Store, r.config.Beside, r.config.Match = found.Key, found.Store, found.Beside, nil
	return nil
}

// Register gives a route that has no state yet its identity, so that a rename before its first run keeps its slot.
// It also notes the earliest position, so that events which are removed before that run are a gap.
func Register(ctx context.Context, config Config) error {
	store := config.Stores(config.Key)
	defer store.Close()
	record, err := store.Load(ctx)
	if err != nil || record.Position != "" || record.Holder != "" {
		return err
	}
	if err := noteEarliest(ctx, config, store, relay.Position(record.Notes[state.Earliest])); err != nil || record.Notes[state.Identity] != "" {
		return err
	}
	return store.Note(ctx, state.Identity, identity.NewRecord(config.Naming(), config.Beside).Encode())
}

// storeIdentity records the route's name and fingerprint before the session sends anything.
// The note is written last, so the next session repeats whatever a crash has cut short.
func (s *session) storeIdentity(ctx context.Context) error {
	if !s.config.Identity.Known() {
		return nil
	}
	note := s.keeper.note(state.Identity)
	before := identity.Parse(s.config.Key, note)
	after := before.As(s.config.Naming())
	if note == "" && s.stored.Position == "" {
		after = identity.NewRecord(s.config.Naming(), s.config.Beside)
		before = after
	}
	if after.Encode() == note {
		s.identityNote.Store(&note)
		return nil
	}
	if before.Known() && s.stored.Position != "" {
		if err := s.applyChange(ctx, before.Fingerprint); err != nil {
			return err
		}
	}
	note = after.Encode()
	if err := s.keeper.withStore(ctx, func(ctx context.Context, store relay.Store) error { return store.Note(ctx, state.Identity, note) }); err != nil {
		return err
	}
	s.identityNote.Store(&note)
	if before.Name != after.Name {
		s.log.Info("the route was renamed, and carries on from its checkpoint", "from", before.Name)
	}
	return nil
}

// restoreIdentity undoes an earlier leader's note that the network has held back.
func (s *session) restoreIdentity() {
	if own := s.identityNote.Load(); own != nil && *own != s.keeper.note(state.Identity) {
		s.note(state.Identity, *own)
	}
}

// applyChange prepares a route that has run before for another destination, filter or format.
func (s *session) applyChange(ctx context.Context, before identity.Fingerprint) error {
	now := s.config.Identity
	if now.SameDestination(before) && now.Content == before.Content {
		return nil
	}
	s.log.Info("the route's config has changed, and applies from its checkpoint on", "change", now.Difference(before))
	if err := s.config.Stores.RecordChange(ctx, s.config.Key, identity.Change{Position: s.stored.Position, Settled: s.stored.Settled, At: time.Now()}); err != nil {
		return err
	}
	if now.Destination == before.Destination {
		return nil
	}
	if err := s.raiseGeneration(ctx); err != nil {
		return err
	}
	// This database may be a copy, whose original still sends to the old topic. A new scope gives another
	// transactional id, so neither fences the other. The events of a pending transaction go to the new topic.
	s.stored.Scope, s.stored.Pending = rand.Text(), nil
	return s.keeper.flush(ctx, relay.StoreWrite{Checkpoint: new(s.stored)})
}

// raiseGeneration keeps the route's sequences from falling below those that its destination has had from other routes.
func (s *session) raiseGeneration(ctx context.Context) error {
	if !s.config.Identity.Known() {
		return nil
	}
	least, err := s.config.Stores.LeastGeneration(ctx, s.config.Key, s.config.Naming())
	s.stored.Generation = max(s.stored.Generation, least)
	return err
}
