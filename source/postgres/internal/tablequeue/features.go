package tablequeue

import (
	"context"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state/pgstore"
)

var _ relay.Source = (*Source)(nil)

// Start implements relay.Source.
func (s *Source) Start(ctx context.Context, route string, at relay.Point) (relay.Position, error) {
	return s.Begin(ctx, route, at)
}

// End implements relay.Source.
func (s *Source) End(ctx context.Context) (relay.Position, error) { return s.Locate(ctx, relay.Latest) }

// Store implements relay.Source.
func (s *Source) Store(route string) relay.Store { return pgstore.New(s.Connection, route) }

// Features implements relay.Source.
func (s *Source) Features() relay.SourceFeatures {
	return relay.SourceFeatures{
		Provisioner: s,
		Check:       s.Examine,
		Orphans:     s.OrphansOfPolling,
		Retention:   s,
		CheckReset: func(ctx context.Context, reset relay.Reset) error {
			if reset.To == relay.Earliest || reset.To == relay.Latest {
				if _, err := s.Begin(ctx, reset.Route, reset.To); err != nil {
					return err
				}
			}
			return s.CheckReset(ctx, reset)
		},
		Fetch:         s.Reload,
		Redact:        s.Redact,
		HidesColumns:  s.HidesColumns(),
		MappingID:     s.MappingID(),
		Shape:         s.EventShape(),
		TableShape:    s.TableShape,
		OutboxColumns: s.OutboxColumns,
		ConsumedBy:    s.ConsumedBy(),
	}
}
