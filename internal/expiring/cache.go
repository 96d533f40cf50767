// Package expiring caches a credential, and renews it before it expires.
package expiring

import (
	"context"
	"sync"
	"time"

	"github.com/relay/relay/internal/panics"
)

const (
	// A credential is renewed this long before it expires, or halfway through its life if that is later.
	renewBefore = 5 * time.Minute
	// A credential is not used in its last 30 seconds, or in the last quarter of a short life. It could
	// expire on its way to the server, whose clock may also be ahead.
	unusedEnd = 30 * time.Second
	// renewalWait is how long callers wait for a renewal while the old credential still works.
	renewalWait = time.Second
	// retryPause separates failed renewals while the old credential still works.
	retryPause = 5 * time.Second
)

// Cache holds one credential. Its methods may be called concurrently.
type Cache[T any] struct {
	fetch func(context.Context) (T, time.Time, error)

	mutex                sync.Mutex
	value                T
	permanent            bool
	renewAt, usableUntil time.Time
	pending              *renewal[T]
}

// renewal is one call of fetch, which all callers share.
type renewal[T any] struct {
	began time.Time
	done  chan struct{}
	value T
	err   error
}

// New takes a function that returns a new credential and its expiry, which is zero if it has none.
// The function must limit its own time, since its context is never cancelled. Its calls do not overlap.
func New[T any](fetch func(context.Context) (T, time.Time, error)) *Cache[T] {
	return &Cache[T]{fetch: fetch}
}

// Get returns a credential. It fails only if a renewal fails and the old credential is no longer usable.
func (c *Cache[T]) Get(ctx context.Context) (T, error) {
	value, pending := c.current(ctx)
	if pending == nil {
		return value, nil
	}
	slow := time.After(time.Until(pending.began.Add(renewalWait)))
	for {
		select {
		case <-pending.done:
			if old, usable := c.usable(); pending.err != nil && usable {
				return old, nil
			}
			return pending.value, pending.err
		case <-slow:
			if old, usable := c.usable(); usable {
				return old, nil
			}
		case <-ctx.Done():
			var none T
			return none, ctx.Err()
		}
	}
}

// current returns the credential, and a renewal if one is due.
func (c *Cache[T]) current(ctx context.Context) (T, *renewal[T]) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.permanent || time.Now().Before(c.renewAt) {
		return c.value, nil
	}
	if c.pending == nil {
		c.pending = &renewal[T]{began: time.Now(), done: make(chan struct{})}
		go c.renew(context.WithoutCancel(ctx), c.pending)
	}
	return c.value, c.pending
}

func (c *Cache[T]) usable() (T, bool) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.value, time.Now().Before(c.usableUntil)
}

func (c *Cache[T]) renew(ctx context.Context, r *renewal[T]) {
	defer close(r.done)
	var expires time.Time
	r.err = panics.Catch(func() (err error) {
		r.value, expires, err = c.fetch(ctx)
		return err
	})
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.pending = nil
	if r.err != nil {
		c.renewAt = time.Now().Add(min(retryPause, time.Until(c.usableUntil)))
		return
	}
	// The monotonic clock stops while a machine is suspended, so Round drops its reading.
	expires = expires.Round(0)
	life := max(time.Until(expires), 0)
	c.value = r.value
	c.permanent = expires.IsZero()
	c.renewAt = expires.Add(-min(renewBefore, life/2))
	c.usableUntil = expires.Add(-min(unusedEnd, life/4))
}
