package postgres

import (
	"context"
	"errors"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/state/pgstore"
	"github.com/relay/relay/source/postgres/internal/switching"
	"github.com/relay/relay/source/postgres/internal/wal"
)

// reading is what each way to read Postgres has.
type reading interface {
	Begin(ctx context.Context, route string, at relay.Point) (relay.Position, error)
	Locate(ctx context.Context, point relay.Point) (relay.Position, error)
	Reached(at, end relay.Position) bool
	Open(ctx context.Context, options relay.ReadOptions) (relay.Reader, error)
}

// source joins one way to read a database to the state store in that database.
type source struct {
	reading
	connection *pgdb.Config
	features   func() relay.SourceFeatures
}

var _ relay.Source = (*source)(nil)

func (s *source) Start(ctx context.Context, route string, at relay.Point) (relay.Position, error) {
	return s.Begin(ctx, route, at)
}

func (s *source) End(ctx context.Context) (relay.Position, error) { return s.Locate(ctx, relay.Latest) }

func (s *source) Store(route string) relay.Store { return pgstore.New(s.connection, route) }

func (s *source) Features() relay.SourceFeatures { return s.features() }

// cursorSource is postgres-poll with progress cursor.
func cursorSource(p *switching.Polling) *source {
	features := relay.SourceFeatures{
		Provisioner: p,
		Check:       p.Examine,
		CheckRoute:  p.ExamineRoute,
		Orphans:     withLeftovers(p.Orphans, p.Leftovers),
		History:     p,
		Retention:   p,
		// Start would begin in a slot that is left from the WAL.
		Restart: func(ctx context.Context, _ string, to relay.Point, _ func() error) (relay.Position, error) {
			return p.Locate(ctx, to)
		},
		CheckReset:    p.CheckReset,
		Removals:      p,
		SameType:      p.SameType,
		Fetch:         p.Reload,
		Redact:        p.Redact,
		HidesColumns:  p.HidesColumns(),
		MappingID:     p.MappingID(),
		Shape:         p.EventShape(),
		TableShape:    p.TableShape,
		OutboxColumns: p.OutboxColumns,
	}
	return &source{p, p.Connection, func() relay.SourceFeatures { return features }}
}

// queueSource is postgres-poll with progress delete or mark.
func queueSource(q *switching.Consuming) *source {
	features := relay.SourceFeatures{
		Provisioner: q,
		Check:       q.Examine,
		Orphans:     withLeftovers(q.Orphans, q.Leftovers),
		Retention:   q,
		CheckReset: func(ctx context.Context, reset relay.Reset) error {
			if reset.To == relay.Earliest || reset.To == relay.Latest {
				if _, err := q.Begin(ctx, reset.Route, reset.To); err != nil {
					return err
				}
			}
			return q.CheckReset(ctx, reset)
		},
		Fetch:         q.Reload,
		Redact:        q.Redact,
		HidesColumns:  q.HidesColumns(),
		MappingID:     q.MappingID(),
		Shape:         q.EventShape(),
		TableShape:    q.TableShape,
		OutboxColumns: q.OutboxColumns,
		ConsumedBy:    q.ConsumedBy(),
	}
	return &source{q, q.Connection, func() relay.SourceFeatures { return features }}
}

// walSource is postgres-wal with capture messages or changes.
func walSource(w *wal.Source) *source {
	return &source{w, w.Connection, func() relay.SourceFeatures { return walFeatures(w) }}
}

// walOutboxSource is postgres-wal with capture outbox.
func walOutboxSource(s *switching.Streaming) *source {
	features := walFeatures(s.Source)
	features.Provisioner = s
	features.CheckRoute = s.ExamineRoute
	features.History = s
	features.SameType = s.SameType
	return &source{s, s.Connection, func() relay.SourceFeatures { return features }}
}

func walFeatures(w *wal.Source) relay.SourceFeatures {
	return relay.SourceFeatures{
		Provisioner: w,
		Check:       w.Examine,
		CheckRoute:  w.ExamineRoute,
		Orphans:     func(ctx context.Context, usage relay.Usage) ([]string, error) { return w.Orphans(ctx, usage.Known) },
		History:     w,
		Retention:   w,
		Restart:     w.Restart,
		CheckReset: func(ctx context.Context, reset relay.Reset) error {
			if reset.To != relay.Earliest && reset.To != relay.Latest {
				return nil
			}
			return w.CheckRestart(ctx, reset.Route, reset.To)
		},
		Fetch:         w.Reload,
		Redact:        w.Redact,
		HidesColumns:  w.HidesColumns(),
		MappingID:     w.MappingID(),
		Shape:         w.EventShape(),
		TableShape:    w.TableShape,
		OutboxColumns: w.OutboxColumns,
		FetchChange:   w.FetchChange,
		SlotPerRoute:  true,
		TakeoverSlot:  w.TakeOver,
	}
}

type slotFinder func(ctx context.Context, routes []string) ([]string, error)

// withLeftovers lists the slots of no route, and then the slots that polling routes no longer read.
func withLeftovers(orphans, leftovers slotFinder) func(context.Context, relay.Usage) ([]string, error) {
	return func(ctx context.Context, usage relay.Usage) ([]string, error) {
		unowned, orphansErr := orphans(ctx, usage.Known)
		unread, leftoversErr := leftovers(ctx, usage.Routes)
		return append(unowned, unread...), errors.Join(orphansErr, leftoversErr)
	}
}
