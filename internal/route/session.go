package route

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/state"
)

// A stop waits for the open calls, and then for its last state writes, within 30 seconds in all.
const (
	callGrace      = 15 * time.Second
	stopTimeout    = 25 * time.Second
	writeTimeout   = 5 * time.Second
	releaseTimeout = 4 * time.Second
)

// largestBatch keeps a large buffer from making each read slow.
const largestBatch = 4 << 20

// session is one term of the lease.
type session struct {
	*Route
	keeper *keeper
	stored relay.Checkpoint
	until  relay.Position
	// identityNote is set once the session has stored the route's identity.
	identityNote atomic.Pointer[string]
	// batchBytes is fixed, since the reader is told it once.
	batchBytes int
	// reader is nil unless it is open, and readerFailed carries its ReadOptions.Fail.
	reader       relay.Reader
	readerFailed chan error
}

// run returns nil only if it has reached s.until and checkpointed.
func (s *session) run(ctx context.Context) error {
	s.metrics.leader.Set(1)
	defer s.metrics.leader.Set(0)

	term, endTerm := context.WithCancelCause(ctx)
	defer endTerm(nil)
	// There may be many events to park, so only a stop puts a limit on the last writes together.
	finishing, giveUp := context.WithCancel(context.Background())
	defer giveUp()
	defer context.AfterFunc(ctx, func() {
		backoff.Sleep(finishing, stopTimeout)
		giveUp()
	})()
	stopKeeper, keeperDone := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(keeperDone)
		if err := panics.Catch(func() error { return s.keeper.run(finishing, stopKeeper, s.renewed) }); err != nil {
			endTerm(deposedError{err})
		}
	}()

	err := panics.Catch(func() error { return s.relay(term) })
	if err != nil && term.Err() != nil && !isHalt(err) {
		err = context.Cause(term)
	}
	if relay.GapOf(err).Sticky {
		last := s.keeper.lastOffered()
		last.Gap = fadingGap(err)
		s.keeper.offer(relay.StoreWrite{Checkpoint: &last}, false)
	}
	close(stopKeeper)
	<-keeperDone
	s.reportEnd(ctx, err)
	finishErr := s.keeper.finish(finishing)
	// The reader may hold something that the next leader needs, so it is closed before the lease is given up.
	if s.closeReader(); finishErr != nil {
		if ctx.Err() != nil {
			s.log.Warn("stopping without a last checkpoint, so some events may be sent again", "reason", finishErr)
		}
		return cmp.Or(err, finishErr)
	}
	s.ended = &s.keeper.lease
	return err
}

// deposedError ends a term that could not be renewed.
type deposedError struct{ error }

func (e deposedError) Unwrap() error { return e.error }

func (s *session) relay(ctx context.Context) error {
	if err := s.storeIdentity(ctx); err != nil {
		return err
	}
	if err := s.stored.StoredGap(); err != nil {
		return err
	}
	if s.stored.Position == "" {
		if err := s.begin(ctx); err != nil {
			return err
		}
	}
	if s.keeper.note(state.Breaker) == state.Paused {
		return s.sitOut(ctx)
	}
	s.endPause()
	var writer relay.Writer
	defer func() {
		if writer != nil {
			writer.Close()
		}
	}()
	connect := sync.OnceValue(func() (err error) {
		tuning := s.tuned.Load()
		writer, err = Connect(ctx, s.config.Key, leaderSink{s.config.Sink, s.keeper}, tuning, s.stored.Scope, s.warn)
		s.governor.breaker.Settings = tuning.Breaker
		s.governor.connected(time.Now(), err)
		return err
	})
	// The source is opened even if the sink is down, since a gap matters more.
	if s.stored.Pending != nil && connect() == nil {
		if err := s.resolvePending(ctx, writer); err != nil {
			return err
		}
	}
	if err := s.openReader(ctx); err != nil {
		return err
	}
	if err := s.config.checkFilter(ctx); err != nil {
		return err
	}
	parked, err := s.loadLot(ctx)
	if err != nil {
		return err
	}
	if err := connect(); err != nil {
		s.peekAtLag(ctx)
		return err
	}
	return s.deliver(ctx, writer, parked)
}

// begin stores the first checkpoint before anything else can fail, so that "latest" is resolved once.
func (s *session) begin(ctx context.Context) error {
	position, err := FirstCheckpoint(ctx, s.config, s.keeper.note(state.Earliest))
	if err == nil {
		err = s.raiseGeneration(ctx)
	}
	if err != nil {
		return err
	}
	if s.config.Start == relay.Latest {
		s.note(state.Began, time.Now().UTC().Format(time.RFC3339Nano))
	}
	fresh := freshCheckpoint(position, s.stored.Generation)
	fresh.LastParked = s.stored.LastParked
	s.stored = fresh
	if err = s.keeper.flush(ctx, relay.StoreWrite{Checkpoint: &fresh}); err == nil && s.keeper.note(state.Earliest) != "" {
		s.note(state.Earliest, "")
	}
	return err
}

func (s *session) openReader(ctx context.Context) error {
	committer, err := s.keeper.newCommitter(ctx, s.stored)
	if err != nil {
		return err
	}
	s.readerFailed = make(chan error, 1)
	reader, err := s.config.Source.Open(ctx, relay.ReadOptions{
		Route:      s.config.Key,
		From:       s.stored.Position,
		Settled:    s.stored.Settled,
		Parked:     committer.list(),
		Start:      s.config.Start,
		Until:      s.until,
		Generation: s.stored.Generation,
		BatchBytes: s.batchBytes,
		Lease:      s.config.LeaseTTL,
		Log:        s.log,
		Report:     s.metrics.source.report,
		Fail: func(err error) {
			select {
			case s.readerFailed <- err:
			default:
			}
		},
	})
	if err != nil {
		return err
	}
	s.reader = reader
	committer.reader = reader
	s.keeper.committer.Store(committer)
	return nil
}

func (s *session) closeReader() {
	if reader := s.reader; reader != nil {
		s.reader = nil
		reader.Close()
	}
}

// Connect connects a sink within its timeout.
func Connect(ctx context.Context, route string, sink relay.Sink, config *Tuning, scope string, warn func(kind, message string)) (relay.Writer, error) {
	connecting, cancel := context.WithTimeout(ctx, config.Timeout)
	defer cancel()
	writer, err := sink.Connect(connecting, relay.WriteOptions{Route: route, Scope: scope, Calls: config.InFlight, Timeout: config.Timeout, Warn: warn})
	if err != nil && connecting.Err() != nil {
		err = fmt.Errorf("no answer from the sink within %s: %w", config.Timeout, err)
	}
	if err != nil {
		return nil, err
	}
	return writer, nil
}

// peekAtLag keeps the age of the oldest pending event true while there is no sink to read for.
func (s *session) peekAtLag(ctx context.Context) {
	for s.metrics.oldest.Load() == 0 {
		batch, err := s.reader.Next(ctx)
		if first := slices.IndexFunc(batch.Events, s.config.Filter.Keeps); first >= 0 {
			s.metrics.setOldest(batch.Events[first])
			return
		}
		if err != nil || batch.CaughtUp {
			return
		}
	}
}
