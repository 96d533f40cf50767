// Package switching lets a route change between polling and the WAL on one outbox.
//
// The checkpoint decides how a route reads, and the config decides what it switches to. At a
// checkpoint of the other type, Open returns a reader of that type, which has a relay.Switcher.
// It reads up to a snapshot that sees exactly what the route has sent, and the configured type
// carries on from that snapshot. So an event has the same mark and sequence on every attempt.
package switching

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/mvcc"
	"github.com/relay/relay/source/postgres/internal/poll"
	"github.com/relay/relay/source/postgres/internal/rowset"
	"github.com/relay/relay/source/postgres/internal/tablequeue"
	"github.com/relay/relay/source/postgres/internal/wal"
	"github.com/relay/relay/source/postgres/internal/wal/position"
)

// Types are the ways to read one outbox. One of them is as the config has it, and the others have its table and limits.
type Types struct {
	Poll *poll.Source
	WAL  *wal.Source
	// Queue returns the source for progress delete or mark.
	Queue func(tablequeue.Settings) (*tablequeue.Source, error)
}

// Source is "postgres-poll" with progress cursor, or "postgres-wal" with capture outbox. It can open a checkpoint of any type.
type Source struct {
	types Types
	// configured is the config's type, and kind is that of its positions.
	configured relay.Source
	kind       string
}

var _ relay.Source = (*Source)(nil)

// NewPolling returns the source whose config is types.Poll.
func NewPolling(types Types) *Source {
	return &Source{types: types, configured: types.Poll, kind: poll.Kind}
}

// NewStreaming returns the source whose config is types.WAL.
func NewStreaming(types Types) *Source {
	return &Source{types: types, configured: types.WAL, kind: position.Kind}
}

// head is what the positions of all types have.
type head struct {
	Kind string `json:"kind"`
	// Old sees only transactions before the position, and so does Listed with progress delete or mark.
	Old    string `json:"old"`
	Listed string `json:"listed"`
}

// headOf returns the zero value for a damaged position, which the configured type then explains.
func headOf(at relay.Position) (h head) {
	if json.Unmarshal([]byte(at), &h) != nil {
		return head{}
	}
	return h
}

func kindOf(at relay.Position) string { return headOf(at).Kind }

func polls(kind string) bool { return kind == poll.Kind || kind == tablequeue.Kind }

// typeOf returns the type that makes a kind of position, if that is the cursor or the WAL, and otherwise the configured type.
func (s *Source) typeOf(kind string) relay.Source {
	switch kind {
	case position.Kind:
		return s.types.WAL
	case poll.Kind:
		return s.types.Poll
	}
	return s.configured
}

// Start implements relay.Source. A polling route that `relay init` set up for the WAL begins where its slot was made.
func (s *Source) Start(ctx context.Context, route string, point relay.Point) (relay.Position, error) {
	first, err := s.configured.Start(ctx, route, point)
	if err != nil || s.kind == position.Kind {
		return first, err
	}
	inSlot, boundary, err := slotOrigin(ctx, s.types.WAL, route, point)
	switch {
	case err != nil || inSlot != "":
		return inSlot, err
	case point == relay.Latest && (boundary.Old != "" || boundary.New != ""):
		return s.types.Poll.PositionAt(ctx, boundary)
	}
	return first, nil
}

// End implements relay.Source.
func (s *Source) End(ctx context.Context) (relay.Position, error) { return s.configured.End(ctx) }

// Store implements relay.Source.
func (s *Source) Store(route string) relay.Store { return s.configured.Store(route) }

// Reached implements relay.Source. A drain may be waiting for a leader whose config has the other type.
func (s *Source) Reached(at, end relay.Position) bool {
	current, wanted := headOf(at), headOf(end)
	if current.Kind == wanted.Kind {
		return s.typeOf(wanted.Kind).Reached(at, end)
	}
	if current.Kind == tablequeue.Kind {
		current.Old = current.Listed
	}
	done, err := mvcc.ParseSnapshot(current.Old)
	last, endErr := mvcc.ParseSnapshot(wanted.Old)
	return err == nil && endErr == nil && done.Covers(last)
}

// Open implements relay.Source.
func (s *Source) Open(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	switch stored := kindOf(options.From); {
	case s.kind == position.Kind && polls(stored):
		return s.openTableBeforeWAL(ctx, options)
	case s.kind == position.Kind:
		return s.types.WAL.Open(ctx, options)
	case stored == position.Kind:
		return s.openWALBeforePolling(ctx, options)
	case stored == tablequeue.Kind:
		table, err := s.openTable(ctx, options)
		if err != nil {
			return nil, err
		}
		return &queueToCursor{table, s.types.Poll}, nil
	}
	return openDroppingSlot(ctx, s.types.Poll, s.types.WAL, options)
}

// Features implements relay.Source. They are the configured type's, apart from those that may meet the other type's positions or stubs.
func (s *Source) Features() relay.SourceFeatures {
	own := s.configured.Features()
	features := own
	features.History = bothHistories{s}
	features.Search = s.search
	features.SameType = func(a, b relay.Position) bool { return kindOf(a) == kindOf(b) }
	features.CheckRoute = func(ctx context.Context, report *relay.Report, route string, at relay.Position) {
		switch stored := kindOf(at); {
		case s.kind == position.Kind && polls(stored):
			report.Warn("switch", "its checkpoint was made by polling; `relay run` with this config switches it to the WAL")
		case s.kind == poll.Kind && stored == position.Kind:
			report.Warn("switch", "its checkpoint is in the WAL; `relay run` with this config switches it to polling, and then drops its slot")
		case own.CheckRoute != nil:
			own.CheckRoute(ctx, report, route, at)
		}
	}
	if s.kind == position.Kind {
		features.Provisioner = reclaimingProvisioner{own.Provisioner, s.types.WAL.Config}
		return features
	}
	// A reset must not use Start, which would begin in a slot that is left from the WAL.
	features.Restart = func(ctx context.Context, route string, to relay.Point, _ func() error) (relay.Position, error) {
		return s.types.Poll.Start(ctx, route, to)
	}
	// An event that was parked on the WAL is read from there if the table does not have it.
	features.Fetch = func(ctx context.Context, stub *relay.Event) (*relay.Event, error) {
		event, err := own.Fetch(ctx, stub)
		if err != nil || event.Fault == nil || !s.types.WAL.HasSlotOf(ctx, stub) {
			return event, err
		}
		return s.types.WAL.Fetch(ctx, stub)
	}
	return features
}

// explain says why a route needs what its config no longer names. A gap means the same under either config.
func explain(oldType string, err error) error {
	if err == nil || errors.Is(err, relay.ErrGap) {
		return err
	}
	return fmt.Errorf("the route has to catch up with %s before it can switch: %w", oldType, err)
}

// tableReader wraps the reader that polls for a route that is about to switch.
type tableReader struct {
	relay.Reader
	boundaryOf func(relay.Position) (rowset.Boundary, error)
	// sent is the boundary after the last batch. It is the zero value unless that batch had caught up.
	sent rowset.Boundary
}

// openTable opens a checkpoint that was made by polling, with any progress. The reader has no end.
func (s *Source) openTable(ctx context.Context, options relay.ReadOptions) (*tableReader, error) {
	options.Until = ""
	if kindOf(options.From) == poll.Kind {
		opened, err := s.types.Poll.Open(ctx, options)
		return &tableReader{Reader: opened, boundaryOf: poll.BoundaryOf}, explain("polling", err)
	}
	settings, err := tablequeue.SettingsOf(options.From)
	if err != nil {
		return nil, err
	}
	queue, err := s.types.Queue(settings)
	if err != nil {
		return nil, err
	}
	opened, err := queue.Open(ctx, options)
	return &tableReader{Reader: opened, boundaryOf: tablequeue.BoundaryOf}, explain("`"+queue.Features().ConsumedBy+"`", err)
}

// Next implements relay.Reader.
func (r *tableReader) Next(ctx context.Context) (relay.Batch, error) {
	r.sent = rowset.Boundary{}
	batch, err := r.Reader.Next(ctx)
	if err == nil && batch.CaughtUp {
		r.sent, err = r.boundaryOf(batch.Position)
	}
	return batch, err
}

// featuresWith returns the features of the table's reader, with a Switcher added.
func (r *tableReader) featuresWith(switcher relay.Switcher) relay.ReaderFeatures {
	features := r.Features()
	features.Switcher = switcher
	return features
}
