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
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/poll"
	"github.com/relay/relay/source/postgres/internal/tablequeue"
	"github.com/relay/relay/source/postgres/internal/wal"
)

// Types are the ways to read one outbox. One of them is as the config has it, and the others have its table and limits.
type Types struct {
	Poll *poll.Source
	WAL  *wal.Source
	// Pending returns the source for progress delete or mark.
	Pending func(tablequeue.Settings) (*tablequeue.Source, error)
}

// shared has the methods that Polling and Streaming have in common.
type shared struct {
	types Types
	// configured is the kind of position that the config's type makes.
	configured string
}

// head is what the positions of all types have.
type head struct {
	Kind string `json:"kind"`
	// Old sees only transactions before the position, and so does Listed with progress delete or mark.
	Old    string `json:"old"`
	Listed string `json:"listed"`
}

// headOf returns the zero value for a damaged position, which the configured type then explains.
func headOf(position relay.Position) (h head) {
	if json.Unmarshal([]byte(position), &h) != nil {
		return head{}
	}
	return h
}

func kindOf(position relay.Position) string { return headOf(position).Kind }

// SameType is part of the adapter's features.
func (shared) SameType(a, b relay.Position) bool { return kindOf(a) == kindOf(b) }

// Reached implements relay.Source. A drain may be waiting for a leader whose config has the other type.
func (s shared) Reached(at, end relay.Position) bool {
	current, wanted := headOf(at), headOf(end)
	if current.Kind == wanted.Kind {
		return s.typeOf(wanted.Kind).Reached(at, end)
	}
	if current.Kind == tablequeue.Kind {
		current.Old = current.Listed
	}
	done, err := outbox.ParseSnapshot(current.Old)
	last, endErr := outbox.ParseSnapshot(wanted.Old)
	return err == nil && endErr == nil && done.Covers(last)
}

// storedKind returns the kind of a route's checkpoint, or "" if it has none.
func (s shared) storedKind(ctx context.Context, route string) (kind string, err error) {
	db := pgdb.New(s.types.Poll.Connection)
	defer db.Close()
	err = db.Do(ctx, s.timeout(), func(ctx context.Context, conn *pgx.Conn) error {
		var prepared bool
		if err := conn.QueryRow(ctx, "SELECT to_regclass('relay.routes') IS NOT NULL").Scan(&prepared); err != nil || !prepared {
			return err
		}
		return conn.QueryRow(ctx, "SELECT coalesce((SELECT position->>'kind' FROM relay.routes WHERE route = $1), '')", route).Scan(&kind)
	})
	return kind, err
}

func (s shared) timeout() time.Duration { return s.types.Poll.Limits.Timeout }

// openTable opens a checkpoint that was made by polling, with any progress. The reader has no end.
func (s shared) openTable(ctx context.Context, options relay.ReadOptions) (*tableReader, error) {
	options.Until = ""
	if kindOf(options.From) == poll.Kind {
		reader, err := s.types.Poll.Open(ctx, options)
		return &tableReader{Reader: reader, cutOf: poll.CutOf}, explain("polling", err)
	}
	settings, err := tablequeue.SettingsOf(options.From)
	if err != nil {
		return nil, err
	}
	source, err := s.types.Pending(settings)
	if err != nil {
		return nil, err
	}
	reader, err := source.Open(ctx, options)
	return &tableReader{Reader: reader, cutOf: tablequeue.CutOf}, explain("`"+source.ConsumedBy()+"`", err)
}

// explain says why a route needs what its config no longer names. A gap means the same under either config.
func explain(oldType string, err error) error {
	if err == nil || errors.Is(err, relay.ErrGap) {
		return err
	}
	return fmt.Errorf("the route has to catch up with %s before it can switch: %w", oldType, err)
}

// tableReader polls for a route that is about to switch.
type tableReader struct {
	relay.Reader
	cutOf func(relay.Position) (outbox.Cut, error)
	// sent is the cut after the last batch. It is the zero value unless that batch had caught up.
	sent outbox.Cut
}

// Next implements relay.Reader.
func (r *tableReader) Next(ctx context.Context) (relay.Batch, error) {
	batch, err := r.Reader.Next(ctx)
	if r.sent = (outbox.Cut{}); err == nil && batch.CaughtUp {
		r.sent, err = r.cutOf(batch.Position)
	}
	return batch, err
}

// featuresWith returns the features of the table's reader, with a Switcher added.
func (r *tableReader) featuresWith(switcher relay.Switcher) relay.ReaderFeatures {
	features := r.Reader.Features()
	features.Switcher = switcher
	return features
}
