package route

import (
	"context"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
)

// transactionLength is how long calls may join a transaction. It adds to the latency of those that come first.
const transactionLength = 100 * time.Millisecond

// transaction is the state of a sink whose results are provisional until it commits.
//
// The store stays the one authority. The next checkpoint is stored as pending
// under the sink's token, the sink commits the token with the events, and only
// then does the pending checkpoint become the real one. After a crash in
// between, the sink is asked whether it has the token.
type transaction struct {
	writer relay.Transactor // nil for any other sink

	open, committing bool
	// spoiled is set once the transaction can no longer be committed.
	spoiled  bool
	began    time.Time
	accepted int
}

func (t *transaction) join(now time.Time) {
	if t.writer != nil && !t.open {
		t.open, t.began = true, now
	}
}

// closing reports that no more calls may join.
func (t *transaction) closing(now time.Time) bool {
	return t.open && (t.committing || now.Sub(t.began) >= transactionLength)
}

func (t *transaction) spoil() { t.spoiled = true }

func (t *transaction) unfinished() bool { return t.open && !t.spoiled }

func (p *pump) commitIfDue(now time.Time) {
	t := &p.transaction
	if !t.unfinished() || t.committing {
		return
	}
	if !t.closing(now) && !p.stopping && (p.ending == nil || !p.window.Idle()) {
		p.wakeBy(t.began.Add(transactionLength))
		return
	}
	if p.window.Calls() > 0 {
		return
	}
	t.committing = true
	next, timeout := p.nextWrite(), p.tuning.Timeout
	p.spawn(func() func() {
		err := p.commit(next, timeout)
		return func() {
			if err != nil {
				t.spoil()
				p.stop(fmt.Errorf("cannot commit the transaction: %w", err))
				return
			}
			p.lot.offered(next.Park, p.keeper.offer(relay.StoreWrite{Checkpoint: next.Checkpoint, Unpark: next.Unpark}, true))
			p.metrics.delivered.Add(float64(t.accepted))
			t.open, t.committing, t.accepted = false, false, 0
		}
	})
}

// commit runs on a goroutine of its own, while nothing else offers a checkpoint.
func (p *pump) commit(next relay.StoreWrite, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(p.calls, timeout+writeTimeout)
	defer cancel()
	token, err := p.transaction.writer.Prepare(ctx)
	if err != nil {
		return err
	}
	standing := p.keeper.lastOffered()
	standing.Pending = state.EncodePending(token, *next.Checkpoint, next.Unpark)
	// The write names the epoch, so a deposed leader gets no further than this.
	if err := p.keeper.flush(ctx, relay.StoreWrite{Park: next.Park, Checkpoint: &standing}); err != nil {
		return err
	}
	return p.transaction.writer.Commit(ctx)
}

// resolvePending settles what an earlier session was committing. Connecting the writer has ended its transaction.
func (s *session) resolvePending(ctx context.Context, writer relay.Writer) error {
	token, next, unpark, err := state.DecodePending(s.stored)
	if err != nil {
		return err
	}
	committed := false
	// With exactly_once turned off since, repeating the transaction's events is in order.
	if transactor := writer.Features().Transactor; transactor != nil {
		asking, cancel := context.WithTimeout(ctx, s.tuned.Load().Timeout)
		defer cancel()
		if committed, err = transactor.Committed(asking, token); err != nil {
			return fmt.Errorf("cannot tell yet whether the last transaction was committed: %w", err)
		}
	}
	if s.stored.Pending = nil; committed {
		s.stored = next
	} else {
		unpark = nil
	}
	return s.keeper.flush(ctx, relay.StoreWrite{Checkpoint: new(s.stored), Unpark: unpark})
}
