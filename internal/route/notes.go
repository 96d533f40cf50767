package route

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/state"
)

var (
	errPaused  = errors.New("paused by an operator")
	errResumed = errors.New("resumed")
	errYielded = errors.New("handed over to an instance with fewer routes")
)

// heedNotes acts on those that the last renewal has brought.
func (p *pump) heedNotes() {
	before := p.heeded
	p.heeded = *p.keeper.notes.Load()
	switch now := p.heeded[state.Breaker]; {
	case now == state.Paused:
		p.stop(errPaused)
	case now != before[state.Breaker]:
		p.governor.breaker.Close()
		p.endRests()
	}
	if p.heeded[state.Retry] != p.heededRetry {
		p.lot.doubtful = true
		p.retryParked()
	}
	if bid := p.heeded[state.Bid]; bid != before[state.Bid] && p.ending == nil && !p.draining && p.accepts(p.heeded) {
		p.stop(errYielded)
	}
}

// sitOut keeps the lease, and the lag true, while the route is paused. It never touches the sink.
func (s *session) sitOut(ctx context.Context) error {
	s.becomePaused()
	if s.draining {
		return errPaused
	}
	if _, err := s.loadLot(ctx); err != nil {
		return err
	}
	if err := s.openReader(ctx); err != nil {
		return err
	}
	for s.keeper.note(state.Breaker) == state.Paused {
		s.peekAtLag(ctx)
		select {
		case <-s.keeper.written:
		case err := <-s.readerFailed:
			return err
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	s.governor.quietUntil = time.Time{}
	return errResumed
}

// Routes spread over the instances like this. A leader notes how many routes its
// instance is running. A standby whose own instance runs at least two fewer bids,
// and the leader stops cleanly and stands back for a moment.
const (
	bidEvery = time.Second
	// yieldEvery lets the bids catch up with each handover, and standBack is well over a standby's pause.
	yieldEvery, standBack = 2 * time.Second, time.Second
	// A route that has come back from an instance is not given to it again so soon.
	yieldAgainAfter = 10 * time.Minute
)

func (s *session) postLoad() {
	load := ""
	if running := s.host.running.Load(); running > 1 && !s.draining {
		load = strconv.FormatInt(running, 10)
	}
	if s.keeper.note(state.Load) != load {
		s.note(state.Load, load)
	}
}

func (r *Route) bid(ctx context.Context, notes relay.Notes) {
	theirs, _ := strconv.ParseInt(notes[state.Load], 10, 64)
	// Only a leader with the same config may hand the route over.
	leader := identity.In(r.config.Key, notes)
	if leader.Name != r.config.Name || leader.Known() != r.config.Identity.Known() || r.rival != nil {
		return
	}
	if ours := r.host.running.Load(); theirs >= ours+2 && r.due("bid", bidEvery) {
		bid := fmt.Sprintf("%d %q %s %s", ours, r.host.Holder, rand.Text(), identity.Hash(notes[state.Identity]))
		_ = r.config.Store.Note(ctx, state.Bid, bid) // It is made again in a moment.
	}
}

// accepts refuses a bid from a standby that has not compared its config with this leader's.
func (r *Route) accepts(notes relay.Notes) bool {
	var theirs int64
	var bidder, nonce, compared string
	if _, err := fmt.Sscanf(notes[state.Bid], "%d %q %s %s", &theirs, &bidder, &nonce, &compared); err != nil || compared != identity.Hash(notes[state.Identity]) {
		return false
	}
	r.host.mutex.Lock()
	defer r.host.mutex.Unlock()
	if r.host.running.Load() < theirs+2 || time.Since(r.host.yielded) < yieldEvery || !r.due("yield "+bidder, yieldAgainAfter) {
		return false
	}
	r.host.yielded = time.Now()
	return true
}
