package awssink

import (
	"context"
	"sync"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/awsx"
)

// Recheck reads a destination's settings again now and then, because the reply to a write does not show them.
// For example, a parked event can then pass once an operator has raised the size limit.
type Recheck struct {
	read func(context.Context) error

	mutex sync.Mutex
	due   time.Time
	// err is the misconfiguration that the last answer showed.
	err error
}

// NewRecheck takes a function that has just succeeded.
func NewRecheck(read func(context.Context) error) *Recheck {
	return &Recheck{read: read, due: time.Now().Add(awsx.RecheckEvery)}
}

// check reads the settings if that is due, and returns any misconfiguration. A read that
// fails in another way changes nothing, and leaves the write most of its time. A nil Recheck does nothing.
func (r *Recheck) check(ctx context.Context) error {
	if r == nil {
		return nil
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if time.Now().Before(r.due) {
		return r.err
	}
	timeout := awsx.RecheckEvery
	if deadline, bounded := ctx.Deadline(); bounded {
		timeout = time.Until(deadline) / 4
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if err := r.read(ctx); err == nil || relay.ResultOf(err).Outcome == relay.Misconfigured {
		r.err = err
	}
	r.due = time.Now().Add(awsx.RecheckEvery)
	return r.err
}

// WatchSizeLimit reads the size limit of a queue or a topic for the first time. If that is denied, it warns and returns nil.
func (d *Destination) WatchSizeLimit(
	ctx context.Context, options relay.WriteOptions, read func(context.Context) error, warning string,
) (*Recheck, error) {
	err := read(ctx)
	if awsx.Denied(err) {
		options.Warn("unknown_size_limit", warning)
		return nil, nil
	}
	if err != nil {
		return nil, d.Explain(awsx.Outcome(err), err)
	}
	return NewRecheck(read), nil
}
