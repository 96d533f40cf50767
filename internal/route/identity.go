package route

import (
	"context"
	"crypto/rand"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/identity"
)

// storeIdentity records the route's name and fingerprint before the session sends anything.
// The note is written last, so the next session repeats whatever a crash has cut short.
func (s *session) storeIdentity(ctx context.Context) error {
	if !s.config.Identity.Known() {
		return nil
	}
	note := s.lease.Notes()[relay.IdentityNote]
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
	if err := s.lease.SetNote(ctx, relay.IdentityNote, note); err != nil {
		return err
	}
	s.identityNote.Store(&note)
	if before.Name != after.Name {
		s.route.log.Info("the route was renamed, and carries on from its checkpoint", "from", before.Name)
	}
	return nil
}

// restoreIdentity undoes an earlier leader's note that arrived late.
func (s *session) restoreIdentity() {
	if own := s.identityNote.Load(); own != nil && *own != s.lease.Notes()[relay.IdentityNote] {
		s.lease.TrySetNote(relay.IdentityNote, *own)
	}
}

// applyChange prepares a route that has run before for another destination, filter or format.
func (s *session) applyChange(ctx context.Context, before identity.Fingerprint) error {
	now := s.config.Identity
	if now.SameDestination(before) && now.Content == before.Content {
		return nil
	}
	s.route.log.Info("the route's config has changed, and applies from its checkpoint on", "change", now.Difference(before))
	change := identity.Change{Position: s.stored.Position, Settled: s.stored.Settled, At: time.Now()}
	if err := s.config.Stores.RecordChange(ctx, s.config.Key, change); err != nil {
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
	next := s.stored
	next.Scope = rand.Text()
	next.Pending = nil
	return s.store(ctx, relay.StoreWrite{Checkpoint: &next})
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
