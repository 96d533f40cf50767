package delivery

import (
	"context"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
)

// transactionLength is how long calls may join a transaction. It adds to the latency of those that come first.
const transactionLength = 100 * time.Millisecond

// CheckpointStore is what a Transaction needs of a lease.Writer.
type CheckpointStore interface {
	LastOffered() relay.Checkpoint
	Flush(ctx context.Context, write relay.StoreWrite) error
}

type transactionPhase uint8

const (
	noTransaction transactionPhase = iota
	acceptingCalls
	committing
)

// Transaction follows the transactions of a sink whose results are provisional until it commits.
//
// The store stays the one authority. The next checkpoint is stored as pending under the sink's token. The sink commits the
// token with the events, and only then does the pending checkpoint become the real one. After a crash in between,
// ResolvePending asks the sink whether it has the token.
type Transaction struct {
	// Sink is nil for a sink with no transactions. None is then ever open.
	Sink relay.Transactor

	phase    transactionPhase
	aborted  bool
	began    time.Time
	accepted int
}

// Join takes the start of a call, which opens a transaction if none is open.
func (t *Transaction) Join(now time.Time) {
	if t.Sink != nil && t.phase == noTransaction {
		t.phase = acceptingCalls
		t.began = now
	}
}

// CloseNow lets no more calls join the open transaction.
func (t *Transaction) CloseNow(now time.Time) { t.began = now.Add(-transactionLength) }

// CountAccepted adds to the events that the open transaction will commit.
func (t *Transaction) CountAccepted(events int) { t.accepted += events }

// Open reports whether there are provisional results. No checkpoint may be offered while there are.
func (t *Transaction) Open() bool { return t.phase != noTransaction }

// Closing reports that no more calls may join the open transaction.
func (t *Transaction) Closing(now time.Time) bool {
	return t.phase == committing || t.phase == acceptingCalls && !now.Before(t.ClosesAt())
}

// ClosesAt is when the open transaction is to be committed.
func (t *Transaction) ClosesAt() time.Time { return t.began.Add(transactionLength) }

// Abort keeps this transaction and any later one from being committed. The next writer to connect aborts it in the sink.
func (t *Transaction) Abort() { t.aborted = true }

// Unfinished reports that a transaction is open and may yet be committed.
func (t *Transaction) Unfinished() bool { return t.Open() && !t.aborted }

// AwaitsCommit reports that a transaction is Unfinished and that its commit has not begun.
func (t *Transaction) AwaitsCommit() bool { return t.phase == acceptingCalls && !t.aborted }

// BeginCommit must be called with no call open. The caller then runs Commit on another goroutine.
func (t *Transaction) BeginCommit() { t.phase = committing }

// Commit stores the next write as pending, and commits the transaction. Nothing else may offer a checkpoint meanwhile.
func (t *Transaction) Commit(ctx context.Context, store CheckpointStore, next relay.StoreWrite) error {
	token, err := t.Sink.Prepare(ctx)
	if err != nil {
		return err
	}
	standing := store.LastOffered()
	standing.Pending = state.EncodePending(token, *next.Checkpoint, next.Unpark)
	// The write names the epoch, so a deposed leader gets no further than this.
	if err := store.Flush(ctx, relay.StoreWrite{Park: next.Park, Checkpoint: &standing}); err != nil {
		return err
	}
	return t.Sink.Commit(ctx)
}

// EndCommit follows a Commit that succeeded, and returns how many events it delivered.
// The caller must offer the write's Checkpoint and Unpark.
func (t *Transaction) EndCommit() (delivered int) {
	delivered = t.accepted
	t.accepted = 0
	t.phase = noTransaction
	return delivered
}

// ResolvePending takes a checkpoint that has something Pending, and returns the write that settles it. The sink must be
// connected, which has ended the transaction in question. It is nil if exactly_once has been turned off since; then the events are sent again.
func ResolvePending(ctx context.Context, sink relay.Transactor, stored relay.Checkpoint) (relay.StoreWrite, error) {
	token, next, unpark, err := state.DecodePending(stored)
	if err != nil {
		return relay.StoreWrite{}, err
	}
	if sink != nil {
		committed, err := sink.Committed(ctx, token)
		if err != nil {
			return relay.StoreWrite{}, fmt.Errorf("cannot tell yet whether the last transaction was committed: %w", err)
		}
		if committed {
			return relay.StoreWrite{Checkpoint: &next, Unpark: unpark}, nil
		}
	}
	stored.Pending = nil
	return relay.StoreWrite{Checkpoint: &stored}, nil
}
