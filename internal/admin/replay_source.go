package admin

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/relay/relay"
)

// replaySource is a relay.Source over a range of history, so that an ordinary route can send a replay.
// The position says where the range ends, and the reader returns io.EOF there.
type replaySource struct {
	history relay.History
	live    relay.Source
	keeps   func(*relay.Event) bool
	// replayID is every event's Replay.
	replayID string

	committed atomic.Pointer[relay.Position]
	// gap is the gap that a reader has met, if one has.
	gap atomic.Pointer[error]
}

// Features passes on those of the live source that parked events need.
func (s *replaySource) Features() relay.SourceFeatures {
	live := s.live.Features()
	return relay.SourceFeatures{Fetch: s.fetch, Redact: live.Redact, HidesColumns: live.HidesColumns}
}

func (s *replaySource) Store(key string) relay.Store { return s.live.Store(key) }

// Start fails, because a replay's route asks for a start only if its checkpoint has gone.
func (*replaySource) Start(context.Context, string, relay.Point) (relay.Position, error) {
	return "", relay.Misconfigured.Wrap(errors.New("the replay was dropped"))
}

// End returns a position that is never Reached, so a drain lasts until the reader's io.EOF.
func (*replaySource) End(context.Context) (relay.Position, error) { return "{}", nil }

func (*replaySource) Reached(_, _ relay.Position) bool { return false }

func (s *replaySource) Open(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	fail := options.Fail
	options.Fail = func(err error) { fail(s.hideGap(err)) }
	options.Until = ""
	s.committed.Store(&options.From)
	reader, err := s.history.Read(ctx, options)
	if err != nil {
		return nil, s.hideGap(err)
	}
	return &replayReader{Reader: reader, source: s}, nil
}

// hideGap remembers a gap and returns a plain error for it. The route would otherwise advise a reset, which a replay cannot have.
func (s *replaySource) hideGap(err error) error {
	if errors.Is(err, relay.ErrGap) {
		s.gap.Store(&err)
		return relay.Misconfigured.Wrap(errors.New(err.Error()))
	}
	return err
}

func (s *replaySource) fetch(ctx context.Context, stub *relay.Event) (*relay.Event, error) {
	fetch := s.live.Features().Fetch
	if fetch == nil {
		return stub, nil
	}
	event, err := fetch(ctx, stub)
	if err == nil {
		event.Replay = s.replayID
	}
	return event, err
}

// fractionDone says how much of the range the stored checkpoint has passed.
func (s *replaySource) fractionDone() float64 {
	if committed := s.committed.Load(); committed != nil {
		return s.history.Progress(*committed)
	}
	return 0
}

type replayReader struct {
	relay.Reader
	source *replaySource
}

func (r *replayReader) Next(ctx context.Context) (relay.Batch, error) {
	batch, err := r.Reader.Next(ctx)
	batch.Events = keepEvents(batch.Events, r.source.keeps)
	for _, event := range batch.Events {
		event.Replay = r.source.replayID
	}
	return batch, r.source.hideGap(err)
}

func (r *replayReader) Commit(committed relay.Committed) {
	r.source.committed.Store(&committed.Position)
	r.Reader.Commit(committed)
}
