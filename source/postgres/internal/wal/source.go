// Package wal is the source "postgres-wal". It follows a database through logical replication, with one slot and
// one publication for each route.
//
// The slot only keeps WAL from being dropped. The route's checkpoint says what has been delivered, and is stored
// before the slot is confirmed. So if a slot is ahead of its checkpoint, something else has moved it.
//
// This package joins the parts to the contract, and reads parked stubs again. The parts, each using only earlier ones:
//
//	config       the settings
//	position     the stored forms of a position and of a stub's Ref
//	server       the SQL connection, the server's requirements, and the table relay.slots
//	columns      include_columns and exclude_columns
//	publication  creates a publication, and detects changes that went unpublished
//	stream       reads a slot, and gives each change its place
//	capture      turns changes into events
//	snapshot     sends the rows of captured tables among their changes
//	backfill     sends the outbox rows that the slot lacks
//	watch        confirms the slot, and checks it each second
//	reader       owns the position, and drives the five parts above
//	setup        init, teardown, doctor, a route's first position, and resets
//	history      replays and saved checkpoints
package wal

import (
	"context"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/state/pgstore"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/history"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/reader"
	"github.com/relay/relay/source/postgres/internal/wal/server"
	"github.com/relay/relay/source/postgres/internal/wal/setup"
)

// Source implements relay.Source.
type Source struct {
	Config  *config.Config
	Readers *reader.Opener
	History history.History
}

var (
	_ relay.Source    = (*Source)(nil)
	_ relay.Retention = retention{}
)

// New does not connect.
func New(cfg *config.Config) *Source {
	readers := reader.NewOpener(cfg)
	return &Source{Config: cfg, Readers: readers, History: history.History{Config: cfg, Readers: readers}}
}

// Start implements relay.Source. It creates the route's publication and slot if `relay init` has not.
func (s *Source) Start(ctx context.Context, route string, at relay.Point) (relay.Position, error) {
	conn := server.New(s.Config)
	defer conn.Close()
	return setup.Start(ctx, conn, route, at)
}

// End implements relay.Source. No reader can be opened at its position.
func (s *Source) End(ctx context.Context) (relay.Position, error) {
	conn := server.New(s.Config)
	defer conn.Close()
	info, err := conn.Info(ctx)
	if err != nil {
		return "", err
	}
	if err := info.Check(0); err != nil {
		return "", err
	}
	end := position.New()
	end.Database = info.Database
	end.Old = info.Snapshot // A leader that still polls can be compared with this.
	end.LSN, err = conn.EmitWatermark(ctx)
	return end.Encode(), err
}

// Reached implements relay.Source.
func (*Source) Reached(at, end relay.Position) bool {
	current, err := position.Parse(at)
	wanted, endErr := position.Parse(end)
	return err == nil && endErr == nil && current.Database == wanted.Database && current.Reached(wanted.LSN)
}

// Open implements relay.Source. With no route it only checks the position, and its reader cannot be read.
func (s *Source) Open(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	return s.Readers.Open(ctx, options)
}

// Store implements relay.Source.
func (s *Source) Store(route string) relay.Store { return pgstore.New(s.Config.Connection, route) }

// Features implements relay.Source.
func (s *Source) Features() relay.SourceFeatures {
	cfg := s.Config
	provisioner := setup.Provisioner{Config: cfg}
	features := relay.SourceFeatures{
		Provisioner: provisioner,
		Check:       provisioner.Check,
		CheckRoute:  provisioner.CheckRoute,
		Restart:     provisioner.Restart,
		CheckReset:  provisioner.CheckReset,
		Orphans: func(ctx context.Context, usage relay.Usage) ([]string, error) {
			return server.Slots(cfg).Orphans(ctx, usage.Known)
		},
		History:       s.History,
		Retention:     retention{cfg},
		Fetch:         s.Fetch,
		Redact:        s.redact,
		HidesColumns:  cfg.HidesColumns(),
		Shape:         s.shape(),
		TableShape:    func(context.Context) (relay.Shape, error) { return s.shape(), nil },
		OutboxColumns: func(context.Context) (relay.OutboxColumns, error) { return format.UsualColumns, nil },
		SlotPerRoute:  true,
		TakeoverSlot:  cfg.TakeOver,
	}
	if cfg.Capture == config.Changes {
		features.FetchChange = s.fetchChange
	}
	if cfg.Capture == config.Outbox {
		features.MappingID = cfg.Mapping.ID()
		features.OutboxColumns = cfg.OutboxTable().Columns
		features.TableShape = cfg.OutboxTable().TableShape
	}
	return features
}

// shape is what the config alone says of the source's events.
func (s *Source) shape() relay.Shape {
	if s.Config.Capture != config.Changes {
		return s.Config.Mapping.EventShape()
	}
	shape := relay.Shape{
		Cause: "`capture: changes`", Operations: true, Headers: map[string][]string{},
		EventTypes: []string{relay.ChangeInsert, relay.ChangeUpdate, relay.ChangeDelete, relay.ChangeTruncate, relay.ChangeSnapshot},
	}
	for _, table := range s.Config.Tables {
		shape.AggregateTypes = append(shape.AggregateTypes, table.Label())
	}
	return shape
}

// retention prunes the outbox. With another capture it does nothing.
type retention struct{ config *config.Config }

func (r retention) Hold(ctx context.Context, routes []string) error {
	return r.config.HoldRows(ctx, routes...)
}

func (r retention) Pruner() (time.Duration, func(context.Context) (int64, string, error)) {
	return r.config.OutboxTable().Pruner()
}
