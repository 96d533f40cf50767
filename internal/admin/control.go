package admin

import (
	"context"
	"crypto/rand"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/access"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/state"
)

// leaderTimeout bounds the wait for a leader to read a note. A leader renews its lease at least once a second.
const leaderTimeout = 5 * time.Second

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

// RequestPause forces a route's breaker open. It returns once the leader, if there is one, has seen that.
func RequestPause(ctx context.Context, store relay.Store) error {
	return tellLeader(ctx, store, state.Breaker, state.Paused)
}

// RequestResume ends a pause, and closes the breaker whatever opened it.
func RequestResume(ctx context.Context, store relay.Store) error {
	return tellLeader(ctx, store, state.Breaker, rand.Text())
}

// RequestRetry makes the leader, or else the next one, try every parked aggregate again.
func RequestRetry(ctx context.Context, store relay.Store) error {
	return tellLeader(ctx, store, state.Retry, rand.Text())
}

// tellLeader stores a note, and waits for two renewals of the lease.
// The first renewal brings the note to the leader, so by the second the leader has read it.
func tellLeader(ctx context.Context, store relay.Store, key relay.NoteKey, value string) error {
	if err := store.Note(ctx, key, value); err != nil {
		return err
	}
	waiting, cancel := context.WithTimeout(ctx, leaderTimeout)
	defer cancel()
	renewals := map[string]bool{}
	for len(renewals) < 3 {
		record, err := store.Load(waiting)
		if err != nil || !hasActiveLeader(record) || !backoff.Sleep(waiting, 25*time.Millisecond) {
			break // The note is stored, so the next leader will read it.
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
