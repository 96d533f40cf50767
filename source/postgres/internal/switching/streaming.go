package switching

import (
	"context"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/poll"
	"github.com/relay/relay/source/postgres/internal/tablequeue"
	"github.com/relay/relay/source/postgres/internal/wal"
)

// Streaming is the source "postgres-wal" with capture outbox.
type Streaming struct {
	shared
	walMethods
}

// walMethods is one level deeper than shared, whose methods therefore take precedence.
type walMethods struct{ *wal.Source }

// NewStreaming returns the source whose config is types.WAL.
func NewStreaming(types Types) *Streaming {
	return &Streaming{shared{types, wal.Kind}, walMethods{types.WAL}}
}

func polls(kind string) bool { return kind == poll.Kind || kind == tablequeue.Kind }

// Open implements relay.Source.
func (s *Streaming) Open(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	if !polls(kindOf(options.From)) {
		return s.Source.Open(ctx, options)
	}
	table, err := s.openTable(ctx, options)
	if err != nil {
		return nil, err
	}
	if options.Route == "" {
		return table.Reader, nil
	}
	preparing, stop := context.WithCancel(context.WithoutCancel(ctx))
	r := &toWAL{tableReader: table, wal: s.Source, options: options, stop: stop}
	r.preparing.Go(func() {
		if err := panics.Catch(func() error { return r.prepare(preparing) }); err != nil {
			options.Fail(err)
		}
	})
	options.Log.Info("switching from polling to the WAL; the route polls until it has a slot and has caught up")
	return r, nil
}

// Setup replaces what is left of an earlier slot of a route that polls now, if that slot cannot be read.
func (s *Streaming) Setup(ctx context.Context, routes []string) ([]string, error) {
	for _, route := range routes {
		kind, err := s.storedKind(ctx, route)
		if err == nil && polls(kind) {
			err = s.ReclaimSlot(ctx, route)
		}
		if err != nil {
			return nil, err
		}
	}
	return s.Source.Setup(ctx, routes)
}

// ExamineRoute is part of the adapter's features.
func (s *Streaming) ExamineRoute(ctx context.Context, report *relay.Report, route string, at relay.Position) {
	if polls(kindOf(at)) {
		report.Warn("switch", "its checkpoint was made by polling; `relay run` with this config switches it to the WAL")
		return
	}
	s.Source.ExamineRoute(ctx, report, route, at)
}

// toWAL polls while the slot is made, which has to wait for every open transaction.
type toWAL struct {
	*tableReader
	wal     *wal.Source
	options relay.ReadOptions

	stop      context.CancelFunc
	preparing sync.WaitGroup
	// beforeSlot sees all that the slot will not give. It is nil until there is a slot, and delayed is set if that has taken longer than the timeout.
	beforeSlot atomic.Pointer[outbox.Snapshot]
	delayed    atomic.Bool
	ready      bool
}

// prepare returns an error only if no further attempt could succeed.
func (r *toWAL) prepare(ctx context.Context) error {
	for began, failures := time.Now(), 1; ; failures++ {
		snapshot, err := r.wal.PrepareSwitch(ctx, r.options.Route)
		switch {
		case err == nil:
			r.beforeSlot.Store(&snapshot)
			return nil
		case ctx.Err() != nil:
			return nil //nolint:nilerr // The reader was closed, which is no failure.
		case relay.ResultOf(err).Outcome == relay.Misconfigured:
			return err
		}
		r.options.Log.Warn("cannot switch to the WAL yet, so the route still polls", "reason", err)
		r.delayed.Store(time.Since(began) >= r.wal.Timeout)
		if !backoff.Sleep(ctx, backoff.Policy{Base: 100 * time.Millisecond, Max: 30 * time.Second}.Delay(failures)) {
			return nil
		}
	}
}

// Next implements relay.Reader.
func (r *toWAL) Next(ctx context.Context) (relay.Batch, error) {
	// A drain has done its work by polling, and leaves the switch to the next run.
	if r.options.Until != "" && r.sent.Old != "" && r.delayed.Load() && r.beforeSlot.Load() == nil {
		return relay.Batch{}, io.EOF
	}
	batch, err := r.tableReader.Next(ctx)
	sent, notCaughtUp := outbox.ParseSnapshot(r.sent.Old)
	before := r.beforeSlot.Load()
	r.ready = notCaughtUp == nil && before != nil && sent.Covers(*before)
	return batch, err
}

// CanSwitch is part of the adapter's features.
func (r *toWAL) CanSwitch() bool { return r.ready }

// Switch is part of the adapter's features.
func (r *toWAL) Switch(ctx context.Context) (relay.Position, error) {
	return r.wal.PositionAfter(ctx, r.options.Route, r.sent)
}

// Close implements relay.Reader.
func (r *toWAL) Close() {
	r.stop()
	r.preparing.Wait()
	r.tableReader.Close()
}

// Features implements relay.Reader.
func (r *toWAL) Features() relay.ReaderFeatures { return r.featuresWith(r) }
