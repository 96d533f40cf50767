package admin

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/relay/relay"
)

// rerun makes an excerpt look like a source, whose end only its reader knows.
type rerun struct {
	relay.History
	live relay.Source
	only Selection
	// mark is every event's Replay.
	mark string

	stored   atomic.Pointer[relay.Position]
	gap      atomic.Pointer[error]
	yielding atomic.Bool
}

// newRerun alone decides which events a replay has, for its dry run and its real one.
func (v View) newRerun(request Replay) (*rerun, error) {
	past, err := v.archive()
	return &rerun{History: past, live: v.Source, only: v.within(request.Only)}, err
}

// Features passes on those of the live source that parked events need.
func (s *rerun) Features() relay.SourceFeatures {
	live := s.live.Features()
	return relay.SourceFeatures{Fetch: s.fetch, Redact: live.Redact, HidesColumns: live.HidesColumns}
}

// Store implements relay.Source.
func (s *rerun) Store(route string) relay.Store { return s.live.Store(route) }

// Start implements relay.Source. A route asks for a start only if its checkpoint has gone.
func (*rerun) Start(context.Context, string, relay.Point) (relay.Position, error) {
	return "", errDropped
}

// End implements relay.Source.
func (*rerun) End(context.Context) (relay.Position, error) { return "{}", nil }

// Reached implements relay.Source.
func (*rerun) Reached(_, _ relay.Position) bool { return false }

// Open implements relay.Source.
func (s *rerun) Open(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	fail := options.Fail
	options.Until, options.Fail = "", func(err error) { fail(s.withoutGap(err)) }
	s.stored.Store(&options.From)
	reader, err := s.Read(ctx, options)
	if err != nil {
		return nil, s.withoutGap(err)
	}
	return &rerunReader{reader, s}, nil
}

// withoutGap keeps a route from offering a reset, which a replay cannot have.
func (s *rerun) withoutGap(err error) error {
	if errors.Is(err, relay.ErrGap) {
		s.gap.Store(&err)
		return relay.Misconfigured.Wrap(errors.New(err.Error()))
	}
	return err
}

func (s *rerun) fetch(ctx context.Context, stub *relay.Event) (*relay.Event, error) {
	fetch := s.live.Features().Fetch
	if fetch == nil {
		return stub, nil
	}
	event, err := fetch(ctx, stub)
	if err == nil {
		event.Replay = s.mark
	}
	return event, err
}

func (s *rerun) progress(sent int64) Progress {
	progress := Progress{Events: sent, Yielding: s.yielding.Load()}
	if stored := s.stored.Load(); stored != nil {
		progress.Fraction = s.Progress(*stored)
	}
	return progress
}

type rerunReader struct {
	relay.Reader
	source *rerun
}

// Next implements relay.Reader.
func (r *rerunReader) Next(ctx context.Context) (relay.Batch, error) {
	batch, err := r.Reader.Next(ctx)
	batch.Events = r.source.only.apply(batch.Events)
	for _, event := range batch.Events {
		event.Replay = r.source.mark
	}
	return batch, r.source.withoutGap(err)
}

// Commit implements relay.Reader.
func (r *rerunReader) Commit(committed relay.Committed) {
	r.source.stored.Store(&committed.Position)
	r.Reader.Commit(committed)
}
