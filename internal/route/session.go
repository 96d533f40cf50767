package route

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/delivery"
	"github.com/relay/relay/internal/lease"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/parking"
	"github.com/relay/relay/internal/routestats"
)

const (
	// A stop waits callGrace for the open calls, and stopTimeout in all for those and
	// the last writes. That leaves time to release the lease within 30 seconds.
	callGrace   = 15 * time.Second
	stopTimeout = 25 * time.Second
	// largestBatch keeps a large buffer from making each read slow.
	largestBatch = 4 << 20
)

// session is one term of the lease.
type session struct {
	route  *Route
	config *Config
	lease  *lease.Writer
	// stored is the checkpoint at which the reader opens.
	stored   relay.Checkpoint
	draining bool
	until    relay.Position
	// batchBytes is fixed, since the reader is told it once.
	batchBytes int
	// identityNote is set once the session has stored the route's identity.
	identityNote atomic.Pointer[string]
	records      records

	// reportedAt is when the lease writer's goroutine last wrote the report.
	reportedAt time.Time

	// reader is nil unless it is open, and readerFailed carries its ReadOptions.Fail.
	reader       relay.Reader
	readerFailed chan error
	// writer is nil unless the sink is connected.
	writer relay.Writer
}

func newSession(s *supervisor, writer *lease.Writer, stored relay.Checkpoint) *session {
	r := s.route
	r.notes.Store(new(writer.Notes()))
	return &session{
		route: r, config: &r.config, lease: writer, stored: stored, draining: s.draining, until: s.until,
		batchBytes: min(r.tuning.Load().Buffer/4, largestBatch),
	}
}

// run keeps the lease while the session relays, and then stores what is left. It ends as drained only if all of that is stored.
func (s *session) run(ctx context.Context) ending {
	r := s.route
	r.status.showLeading(ReportIn(s.lease.Notes()))
	defer r.stats.Update(func(stats *routestats.Stats) { stats.Leading = false })
	s.reportFailedRenewals()
	defer s.closeReader() // After a panic too, or the reader would keep its slot from the next session.
	defer s.openRecords()()

	// There may be many events to park, so only a stop puts a limit on the last writes together.
	writing, giveUp := context.WithCancel(context.Background())
	defer giveUp()
	cancelTimeout := context.AfterFunc(ctx, func() {
		backoff.Sleep(writing, stopTimeout)
		giveUp()
	})
	defer cancelTimeout()

	term, endTerm := context.WithCancelCause(ctx)
	defer endTerm(nil)
	stopRenewing := make(chan struct{})
	var renewing sync.WaitGroup
	renewing.Go(func() {
		if err := panics.Catch(func() error { return s.lease.Run(writing, stopRenewing, s.afterRenewal) }); err != nil {
			endTerm(deposedError{err})
		}
	})

	var end ending
	if err := panics.Catch(func() error { end = s.relay(term); return nil }); err != nil {
		end = endedBy(err)
	}
	if term.Err() != nil && end.reason != drained && end.reason != halted {
		end = endedBy(context.Cause(term))
	}
	if gap := storedGap(end.err); gap != "" {
		last := s.lease.LastOffered()
		last.Gap = gap
		s.lease.Offer(relay.StoreWrite{Checkpoint: &last}, false)
	}
	close(stopRenewing)
	renewing.Wait()
	s.reportEnd(ctx, end)

	err := s.lease.Finish(writing)
	// The reader may hold something that the next leader needs, so it is closed before the lease is given up.
	s.closeReader()
	if err == nil {
		r.candidate.TermEnded(s.lease)
		return end
	}
	if ctx.Err() != nil {
		r.log.Warn("stopping without a last checkpoint, so some events may be sent again", "reason", err)
	}
	if end.reason == drained {
		return endedBy(err)
	}
	return end
}

// relay opens the source, connects the sink and runs the loop.
func (s *session) relay(ctx context.Context) ending {
	if err := s.prepareCheckpoint(ctx); err != nil {
		return endedBy(err)
	}
	if s.lease.Control().Paused() {
		return s.waitWhilePaused(ctx)
	}
	s.route.status.showNotPaused()

	defer s.closeWriter()
	connect := sync.OnceValue(func() error { return s.connectSink(ctx) })
	// The source is opened even if the sink is down, since a gap matters more.
	if s.stored.Pending != nil && connect() == nil {
		if err := s.resolvePending(ctx); err != nil {
			return endedBy(err)
		}
	}
	parked, err := s.openSource(ctx)
	if err != nil {
		return endedBy(err)
	}
	if err := connect(); err != nil {
		s.peekAtLag(ctx)
		return endedBy(err)
	}
	if switcher := s.reader.Features().Switcher; switcher != nil {
		return s.relayAndSwitch(ctx, parked, switcher)
	}
	return newLoop(s, parked).run(ctx)
}

// prepareCheckpoint makes sure that the route has a checkpoint from which it may read.
func (s *session) prepareCheckpoint(ctx context.Context) error {
	if err := s.noteCoverage(ctx); err != nil {
		return err
	}
	if err := s.storeIdentity(ctx); err != nil {
		return err
	}
	if err := s.stored.StoredGap(); err != nil {
		return err
	}
	if s.stored.Position == "" {
		return s.storeFirstCheckpoint(ctx)
	}
	return nil
}

// store waits for a write whose checkpoint replaces the one at which the reader opens.
func (s *session) store(ctx context.Context, write relay.StoreWrite) error {
	s.stored = *write.Checkpoint
	return s.lease.Flush(ctx, write)
}

func (s *session) connectSink(ctx context.Context) (err error) {
	r := s.route
	tuning := r.tuning.Load()
	s.writer, err = connect(ctx, s.config.Sink, relay.WriteOptions{
		Route: s.config.Key, Scope: s.stored.Scope, Calls: tuning.InFlight, Timeout: tuning.Timeout,
		Warn: r.status.warn, Leading: s.lease.MaySend, Notes: newSinkNotes(s.lease.Notes(), s.lease),
	})
	r.admission.Tune(tuning.deliverySettings())
	r.admission.Connected(time.Now(), err)
	return err
}

func (s *session) closeWriter() {
	if s.writer != nil {
		s.writer.Close()
	}
}

// resolvePending settles the transaction that an earlier session was committing.
func (s *session) resolvePending(ctx context.Context) error {
	asking, cancel := context.WithTimeout(ctx, s.route.tuning.Load().Timeout)
	defer cancel()
	write, err := delivery.ResolvePending(asking, s.writer.Features().Transactor, s.stored)
	if err != nil {
		return err
	}
	return s.store(ctx, write)
}

// openSource loads the index of the parked events, and opens the reader.
func (s *session) openSource(ctx context.Context) (*parking.Index, error) {
	parked, stubs, err := s.loadParked(ctx)
	if err != nil {
		return nil, err
	}
	if err := s.openReader(ctx, stubs); err != nil {
		return nil, err
	}
	if err := s.config.checkFilter(ctx); err != nil {
		return nil, err
	}
	return parked, s.showLoaded(ctx, parked)
}

// openReader takes the ordinals of the parked stubs.
func (s *session) openReader(ctx context.Context, stubs []uint64) error {
	committer, err := s.lease.NewCommitter(ctx, s.stored, stubs)
	if err != nil {
		return err
	}
	failures := make(chan error, 1)
	reader, err := s.config.Source.Open(ctx, relay.ReadOptions{
		Route:      s.config.Key,
		From:       s.stored.Position,
		Settled:    s.stored.Settled,
		Parked:     committer.Stubs(),
		Start:      s.config.Start,
		Until:      s.until,
		Generation: s.stored.Generation,
		BatchBytes: s.batchBytes,
		Lease:      s.config.LeaseTTL,
		Log:        s.route.log,
		Report:     s.route.stats.ReportSource,
		Fail: func(err error) {
			select {
			case failures <- err:
			default:
			}
		},
	})
	if err != nil {
		return err
	}
	s.reader = reader
	s.readerFailed = failures
	s.lease.Attach(committer, reader)
	return nil
}

func (s *session) closeReader() {
	if reader := s.reader; reader != nil {
		s.reader = nil
		reader.Close()
	}
}

// waitWhilePaused keeps the lease, and keeps the lag true, while the route is paused. It never touches the sink.
func (s *session) waitWhilePaused(ctx context.Context) ending {
	r := s.route
	r.admission.CloseBreaker()
	r.status.showPaused(s.config.Name)
	if s.draining {
		return ending{reason: paused}
	}
	parked, stubs, err := s.loadParked(ctx)
	if err != nil {
		return endedBy(err)
	}
	if err := s.showLoaded(ctx, parked); err != nil {
		return endedBy(err)
	}
	if err := s.openReader(ctx, stubs); err != nil {
		return endedBy(err)
	}
	for s.lease.Control().Paused() {
		s.peekAtLag(ctx)
		select {
		case <-s.lease.Renewed():
		case err := <-s.readerFailed:
			return endedBy(err)
		case <-ctx.Done():
			return endedBy(context.Cause(ctx))
		}
	}
	return ending{reason: resumed}
}
