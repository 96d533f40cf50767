package admin

import (
	"context"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/identity"
)

// RequiredPause says that a replay needs its route to stay paused. It is zero for a replay that does not.
type RequiredPause struct {
	// Topic is a compacted topic that both the replay and the route write.
	Topic string `json:"topic"`
	// Checkpoint is a hash of the route's checkpoint when the replay began.
	Checkpoint string `json:"checkpoint"`
}

func (p RequiredPause) isSet() bool { return p != RequiredPause{} }

func checkpointHash(record relay.RouteRecord) string {
	return identity.Hash(string(record.Position), fmt.Sprint(record.Settled), record.Scope, string(record.Pending))
}

// pauseEndedError ends a replay whose route has not stayed paused. Its text says what to do.
type pauseEndedError struct{ error }

// checkStillPaused takes the record of the replayed route.
func (p *replay) checkStillPaused(live relay.RouteRecord) error {
	pause := p.pin.Pause
	if checkpointHash(live) != pause.Checkpoint {
		return p.routeMoved(pause.Topic)
	}
	if !isPaused(live) {
		return pauseEndedError{fmt.Errorf("route %s was resumed before the replay had finished, "+
			"so compacted topic %s may have an old record as a key's last\n"+
			"Run `relay pause %[1]s`, and then the same command again", p.request.Route, pause.Topic)}
	}
	return nil
}

func (p *replay) routeMoved(topic string) error {
	return pauseEndedError{fmt.Errorf("route %s has not stayed paused at one checkpoint since the replay began at %s, "+
		"so compacted topic %s may have an old record as a key's last\n"+
		"Run `relay pause %[1]s` and %[4]s. "+
		"Then replay again from the same point or an earlier one, and when that has finished run `relay resume %[1]s`",
		p.request.Route, p.pin.Created.Format(time.RFC3339), topic, p.dropCommand())}
}

// watchPause returns nil when the context ends, and an error as soon as the replayed route may send again.
func (p *replay) watchPause(ctx context.Context) error {
	return p.route.withStore(p.route.config.Key, func(store relay.Store) error {
		for backoff.Sleep(ctx, pollEvery) {
			live, err := store.Load(ctx)
			if err != nil {
				continue // The replay checks once more at its end.
			}
			if err := p.checkStillPaused(live); err != nil {
				return err
			}
		}
		return nil
	})
}

// checkPauseHeld checks a required pause once.
func (p *replay) checkPauseHeld(ctx context.Context) error {
	if !p.pin.Pause.isSet() {
		return nil
	}
	live, err := p.route.loadRecord(ctx, p.route.config.Key)
	if err != nil {
		return err
	}
	return p.checkStillPaused(live)
}

// checkMayResume refuses to end a pause that an unfinished replay needs.
func (r *storedRoute) checkMayResume(ctx context.Context) error {
	record, err := r.loadRecord(ctx, r.config.Key)
	if err != nil || !isPaused(record) {
		return err
	}
	for _, pin := range PinsIn(r.config.Key, record.Notes) {
		if pin.Pause.isSet() {
			return fmt.Errorf("%s stays paused: its replay to compacted topic %s has not finished, "+
				"so some keys there may have an old record as their last\n"+
				"Let the replay finish, or run it again if it was interrupted: %s\n"+
				"To leave those records as they are instead, give the replay up with: relay checkpoint drop %[1]s %[4]s",
				r.config.Name, pin.Pause.Topic, commandWithName(pin.Command, r.config.Name), pin.Name)
		}
	}
	return nil
}
