package poll

import (
	"context"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state/pgstore"
)

var _ relay.Source = (*Source)(nil)

// Start implements relay.Source.
func (s *Source) Start(ctx context.Context, _ string, at relay.Point) (relay.Position, error) {
	return s.Locate(ctx, at)
}

// End implements relay.Source.
func (s *Source) End(ctx context.Context) (relay.Position, error) { return s.Locate(ctx, relay.Latest) }

// Store implements relay.Source.
func (s *Source) Store(route string) relay.Store { return pgstore.New(s.Connection, route) }

// Features implements relay.Source.
func (s *Source) Features() relay.SourceFeatures {
	return relay.SourceFeatures{
		Provisioner:   s,
		Check:         s.Examine,
		Orphans:       s.Slots.OrphansOfPolling,
		History:       s,
		Retention:     s,
		CheckReset:    s.CheckReset,
		Removals:      s,
		Fetch:         s.Reload,
		Redact:        s.Redact,
		HidesColumns:  s.HidesColumns(),
		MappingID:     s.MappingID(),
		Shape:         s.EventShape(),
		TableShape:    s.TableShape,
		OutboxColumns: s.OutboxColumns,
	}
}
