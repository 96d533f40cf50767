package timeline

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/archive"
	"github.com/relay/relay/internal/custody"
)

// rerun makes an excerpt look like a source, whose end only its reader knows.
type rerun struct {
	archive.Archive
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
	return &rerun{Archive: past, live: v.Source, only: v.within(request.Only)}, err
}

// Selects implements route.Selector.
func (s *rerun) Selects(event *relay.Event) bool { return s.only.keeps(event) }

// Redact implements custody.Redactor.
func (s *rerun) Redact(ctx context.Context, events []*relay.Event) ([]*relay.Event, error) {
	if redactor, redacts := s.live.(custody.Redactor); redacts {
		return redactor.Redact(ctx, events)
	}
	return slices.Clone(events), nil
}

// HidesColumns implements custody.Redactor.
func (s *rerun) HidesColumns() bool {
	redactor, redacts := s.live.(custody.Redactor)
	return redacts && redactor.HidesColumns()
}

// Locate implements relay.Source. A route asks for a start only if its checkpoint has gone.
func (*rerun) Locate(_ context.Context, point relay.Point) (relay.Position, error) {
	if point != relay.Latest {
		return "", errDropped
	}
	return "{}", nil
}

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

// Reload implements custody.Reloader.
func (s *rerun) Reload(ctx context.Context, stub *relay.Event) (*relay.Event, error) {
	reloader, reloads := s.live.(custody.Reloader)
	if !reloads {
		return stub, nil
	}
	event, err := reloader.Reload(ctx, stub)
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

// Confirm implements custody.Confirmer.
func (r *rerunReader) Confirm(at relay.Position) {
	r.source.stored.Store(&at)
	if confirmer, confirms := r.Reader.(custody.Confirmer); confirms {
		confirmer.Confirm(at)
	}
}
