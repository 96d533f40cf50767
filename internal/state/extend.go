package state

import (
	"context"
	"errors"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/panics"
)

// RenewalPause is the time between two renewals. Its limit keeps a long lease from making an operator's note slow to arrive.
func RenewalPause(l relay.Lease) time.Duration { return min(l.TTL/4, time.Second) }

// LargeCheckpoint is the size, in bytes, past which a checkpoint may take longer to transfer than a renewal can wait.
const LargeCheckpoint = 16 << 10

// slowestLink is the rate, in bytes a second, at which data still arrives within its TransferTime.
const slowestLink = 25_000

// TransferTime lengthens a timeout for a request or a reply that carries so many bytes.
func TransferTime(timeout time.Duration, bytes int) time.Duration {
	return timeout + time.Duration(bytes/slowestLink)*time.Second
}

// Extension keeps a term alive during a call to the store that may take longer than the lease.
type Extension struct {
	Store relay.Store
	Lease relay.Lease
	// Renewed is when the term's last successful write was requested.
	Renewed time.Time
	// Extended, if it is set, is called after each extension, with the time at which that was requested.
	Extended func(asked time.Time, notes relay.Notes)
}

// During runs work, and extends the term once a renewal is overdue. If the term is
// found to be over, it cancels the work and returns ErrLeaseLost.
func (e Extension) During(ctx context.Context, work func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	done := make(chan struct{})
	go func() {
		defer close(done)
		cancel(panics.Catch(func() error { return e.extend(ctx) }))
	}()
	defer func() {
		cancel(nil)
		<-done
	}()
	err := work(ctx)
	if cause := context.Cause(ctx); err != nil && cause != nil {
		return cause
	}
	return err
}

// extend returns when the context or the term ends. It retries any other failure, which the work will report if it lasts.
func (e Extension) extend(ctx context.Context) error {
	usual := RenewalPause(e.Lease)
	// Extending may take a connection of its own, so the first extension waits until the renewal is overdue.
	pause := max(time.Until(e.Renewed.Add(usual*4/3)), usual/3)
	for backoff.Sleep(ctx, pause) {
		asked := time.Now()
		notes, err := e.Store.Extend(ctx, e.Lease)
		if errors.Is(err, relay.ErrLeaseLost) {
			return err
		}
		if err != nil {
			pause = usual * 2 / 5
			continue
		}
		pause = time.Until(asked.Add(usual))
		if e.Extended != nil {
			e.Extended(asked, notes)
		}
	}
	return nil
}
