package admin

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/access"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/state"
)

// These bound the wait for a leader to read a note. A leader renews its lease at least once a second.
const (
	leaderTimeout = 5 * time.Second
	// pauseTimeout is longer, because the command fails when it ends.
	pauseTimeout = 15 * time.Second
)

// Pause stops the calls to a route's sink, on every instance and across restarts. It returns once the leader has seen that.
func (c *Client) Pause(ctx context.Context, routeName string) error {
	return c.request(ctx, routeName, RequestPause)
}

// Resume ends a pause and closes the route's breaker, unless an unfinished replay needs the pause.
func (c *Client) Resume(ctx context.Context, routeName string) error {
	ctx = access.AcceptReadOnly(ctx)
	r, err := c.findRouteOrReplay(ctx, routeName)
	if err != nil {
		return err
	}
	if err := r.checkMayResume(ctx); err != nil {
		return err
	}
	return r.withStore(r.config.Key, func(store relay.Store) error { return RequestResume(ctx, store) })
}

// RetryParked makes the route try its parked events again: now if it has a leader, and otherwise when it next runs.
func (c *Client) RetryParked(ctx context.Context, routeName string) error {
	return c.request(ctx, routeName, RequestRetry)
}

func (c *Client) request(ctx context.Context, routeName string, send func(context.Context, relay.Store) error) error {
	ctx = access.AcceptReadOnly(ctx)
	r, err := c.findRouteOrReplay(ctx, routeName)
	if err != nil {
		return err
	}
	return r.withStore(r.config.Key, func(store relay.Store) error { return send(ctx, store) })
}

func isPaused(record relay.RouteRecord) bool { return record.Notes[state.Breaker] == state.Paused }

// RequestPause forces a route's breaker open. It returns an error unless the leader, if there is one, has seen that.
func RequestPause(ctx context.Context, store relay.Store) error {
	if err := store.Note(ctx, state.Breaker, state.Paused); err != nil {
		return err
	}
	if err := awaitLeader(ctx, store, pauseTimeout); err != nil {
		return fmt.Errorf("the pause is stored, but the route's leader has not confirmed it and may still be sending: %w; "+
			"check that instance, and run the command again", err)
	}
	return nil
}

// RequestResume ends a pause, and closes the breaker whatever opened it.
func RequestResume(ctx context.Context, store relay.Store) error {
	return tellLeader(ctx, store, state.Breaker)
}

// RequestRetry makes the leader, or else the next one, try every parked aggregate again.
func RequestRetry(ctx context.Context, store relay.Store) error {
	return tellLeader(ctx, store, state.Retry)
}

// tellLeader gives a note a new value, and gives the leader some time to read it.
func tellLeader(ctx context.Context, store relay.Store, key relay.NoteKey) error {
	if err := store.Note(ctx, key, rand.Text()); err != nil {
		return err
	}
	_ = awaitLeader(ctx, store, leaderTimeout) // The note is stored, so a slow leader or the next one will read it.
	return nil
}

// awaitLeader waits for two renewals of the lease, unless the route has no leader. The first
// renewal brings a new note to the leader, so by the second the leader has read it.
func awaitLeader(ctx context.Context, store relay.Store, timeout time.Duration) error {
	waiting, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	renewals := map[string]bool{}
	for len(renewals) < 3 {
		record, err := store.Load(waiting)
		// A checkpoint that cannot be decoded leaves the lease readable.
		if err != nil && record.Renewal == "" {
			return err
		}
		if !hasActiveLeader(record) {
			return nil
		}
		if !backoff.Sleep(waiting, 25*time.Millisecond) {
			return cmp.Or(ctx.Err(), fmt.Errorf("%s did not answer in %s", record.Holder, timeout))
		}
		renewals[record.Renewal] = true
	}
	return nil
}

// hasActiveLeader reports whether a leader is renewing the lease, and is not between two attempts.
func hasActiveLeader(record relay.RouteRecord) bool {
	report := route.ReportIn(record.Notes)
	return record.Holder != "" && (report.Holder != record.Holder || report.At.IsZero())
}
