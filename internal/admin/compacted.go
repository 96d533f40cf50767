package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/state"
)

// A compacted topic keeps the last record that was written for each key. If a route writes that topic, a replay
// leaves the right records only if it ends with the last event that the route has sent of each aggregate.
// So the route must stay paused at one checkpoint until the replay has finished, and the replay must reach that checkpoint.

// pauseCheckEvery is how often a running replay checks that its route is still paused.
const pauseCheckEvery = 100 * time.Millisecond

// OtherRoute is a route of the config other than the one that is replayed.
type OtherRoute struct {
	route.Config
	// SameSource is set if both routes read the same events.
	SameSource bool
}

// Pause says that a replay needs its route to stay paused. It is zero for a replay that does not.
type Pause struct {
	// Topic is a compacted topic that both the replay and the route write.
	Topic string `json:"topic"`
	// Checkpoint is a hash of the route's checkpoint when the replay began.
	Checkpoint string `json:"checkpoint"`
}

func checkpointHash(record relay.RouteRecord) string {
	return identity.Hash(string(record.Position), fmt.Sprint(record.Settled), record.Scope, string(record.Pending))
}

func isPaused(record relay.RouteRecord) bool { return record.Notes[state.Breaker] == state.Paused }

// topicWriter is a route that may write a compacted topic of the replay's.
type topicWriter struct {
	OtherRoute
	sink relay.Compaction
}

// writes ignores the filter's other conditions, since the route may send other events of the same aggregate.
func (w topicWriter) writes(topic string, event *relay.Event) bool {
	types := w.Filter.AggregateTypes
	return (len(types) == 0 || slices.Contains(types, event.AggregateType)) && w.sink.TopicOf(event) == topic
}

// compactionCheck judges one replay, before it sends anything.
type compactionCheck struct {
	View
	request  Replay
	sink     relay.Compaction
	policies relay.TopicPolicies
	// own has the replayed route, if it is such a writer.
	own, others []topicWriter
	pause       Pause
}

// checkCompaction refuses a replay that could leave an old record as a key's last, and otherwise returns the pause that it needs.
// It reads the replay's events only if a route may write one of the compacted topics that the replay may write.
func (v View) checkCompaction(ctx context.Context, request Replay) (Pause, error) {
	kept, resumed := v.unfinished(request)
	if resumed && kept.Pause != (Pause{}) {
		return kept.Pause, v.checkStillPaused(kept, v.Record)
	}
	sink := request.Sink.Features().Compaction
	if sink == nil {
		return Pause{}, nil
	}
	if !resumed {
		// A mistake in the flags is reported first.
		if _, err := request.Find(); err != nil {
			return Pause{}, err
		}
	}
	check := &compactionCheck{View: v, request: request, sink: sink}
	err := check.findWriters(ctx)
	if err != nil || len(check.own)+len(check.others) == 0 {
		return Pause{}, err
	}
	request.Show = func(Progress) {}
	_, err = v.readReplay(ctx, request, check.judge)
	if err == nil && resumed && check.pause != (Pause{}) {
		// Nothing shows that the route has stayed where it was when this replay began.
		kept.Pause = check.pause
		err = v.routeMoved(kept)
	}
	return check.pause, err
}

func (c *compactionCheck) findWriters(ctx context.Context) (err error) {
	for i, candidate := range slices.Concat([]OtherRoute{{c.Config, true}}, c.request.Others) {
		sink := candidate.Sink.Features().Compaction
		if sink == nil {
			continue
		}
		if c.policies.Existing == nil {
			if c.policies, err = c.sink.Policies(ctx, c.request.Timeout); err != nil {
				return fmt.Errorf("cannot tell whether the replay's topic is compacted: %w", err)
			}
		}
		shares, unreadable := c.policies.New == relay.Compacted, ""
		for topic, policy := range c.policies.Existing {
			shares = shares || policy == relay.Compacted && sink.MayWrite(topic)
			if unreadable == "" && policy == relay.PolicyUnreadable && sink.MayWrite(topic) {
				unreadable = topic
			}
		}
		// DescribeConfigs is optional, so a refusal would stop replays into ordinary topics.
		if unreadable != "" {
			c.Log.Warn("relay may not read whether the topic is compacted; if it is, a replay beside the route can replace a key's newest record with an older one; "+
				"allow DescribeConfigs on the topic", "topic", unreadable, "route", candidate.Name)
		}
		switch {
		case !shares || !sameCluster(ctx, c.sink, sink, c.request.Timeout):
		case i == 0:
			c.own = append(c.own, topicWriter{candidate, sink})
		default:
			c.others = append(c.others, topicWriter{candidate, sink})
		}
	}
	return nil
}

func (c *compactionCheck) judge(events []*relay.Event) error {
	for _, event := range events {
		topic := c.sink.TopicOf(event)
		if topic == "" || c.policies.Of(topic) != relay.Compacted {
			continue
		}
		own := len(c.own) > 0 && c.own[0].writes(topic, event)
		for _, other := range c.others {
			// Routes with different sources that share a topic have no order between them, so each must have keys of its own.
			if other.writes(topic, event) && (other.SameSource || !own) {
				return refuseForOther(topic, other.Name, own)
			}
		}
		if !own {
			continue
		}
		if err := c.checkOwn(topic, event); err != nil {
			return err
		}
		if c.pause == (Pause{}) {
			c.pause = Pause{Topic: topic, Checkpoint: checkpointHash(c.Record)}
		}
		if len(c.others) == 0 && !c.request.ByEventType {
			return ErrEnough // Every further event would pass too.
		}
	}
	return nil
}

func compactionRefusal(topic, writer, advice string) error {
	return fmt.Errorf("topic %s is compacted, and route %s writes it, so this replay could replace a key's newest record with an older one; nothing was sent\n%s",
		topic, writer, advice)
}

func refuseForOther(topic, other string, own bool) error {
	if own {
		return compactionRefusal(topic, other, "Two routes send these aggregates to that topic; replay --into a target with a topic of its own")
	}
	return compactionRefusal(topic, other, fmt.Sprintf("Replay %s itself while it is paused, or replay --into a target with a topic of its own", other))
}

// checkOwn checks a replay to a compacted topic that only the replayed route writes.
func (c *compactionCheck) checkOwn(topic string, event *relay.Event) error {
	toLatest := c.request.To == string(relay.Latest)
	var advice string
	switch {
	case c.request.ByEventType && !c.topicDependsOnType(topic, event):
		advice = "Leave out --event-type, which omits an aggregate's later events of other types; --aggregate is safe"
	case !toLatest && c.request.To != string(relay.AtCheckpoint):
		advice = "Leave out --to, so that the replay ends at the route's checkpoint"
	case isPaused(c.Record) && !toLatest && (len(c.Record.Settled) > 0 || c.Record.Pending != nil):
		advice = "The route has sent some events beyond its checkpoint; add --to latest, so that the replay includes them"
	}
	if !isPaused(c.Record) {
		steps := fmt.Sprintf("run `relay pause %s`, then the replay, and when that has finished `relay resume %[1]s`", c.Name)
		advice = cmp.Or(advice, "The route must not send meanwhile") + ". To replay safely, " + steps
	}
	if advice == "" {
		return nil
	}
	return compactionRefusal(topic, c.Name, advice)
}

// topicDependsOnType reports whether each event type has a topic of its own. A choice of types then leaves out nothing of a chosen topic.
func (c *compactionCheck) topicDependsOnType(topic string, event *relay.Event) bool {
	other := *event
	other.Type += "x"
	return c.own[0].sink.TopicOf(&other) != topic
}

// checkStillPaused takes the record of the route that a replay needs to stay paused.
func (t Timeline) checkStillPaused(kept Kept, live relay.RouteRecord) error {
	if checkpointHash(live) != kept.Pause.Checkpoint {
		return t.routeMoved(kept)
	}
	if !isPaused(live) {
		return pauseError{fmt.Errorf("route %s was resumed before the replay had finished, so compacted topic %s may have an old record as a key's last\n"+
			"Run `relay pause %[1]s`, and then the same command again", t.Name, kept.Pause.Topic)}
	}
	return nil
}

func (t Timeline) routeMoved(kept Kept) error {
	return pauseError{fmt.Errorf("route %s has not stayed paused at one checkpoint since the replay began at %s, so compacted topic %s may have an old record as a key's last\n"+
		"Run `relay pause %[1]s` and `relay checkpoint drop %[1]s %[4]s`. Then replay again from the same point or an earlier one, and when that has finished run `relay resume %[1]s`",
		t.Name, kept.Created.Format(time.RFC3339), kept.Pause.Topic, kept.Name)}
}

// pauseError ends a replay whose route has not stayed paused. It has its own advice.
type pauseError struct{ error }

// watchPause returns nil when the context ends, and an error as soon as the route may send again.
func (t Timeline) watchPause(ctx context.Context, kept Kept) error {
	store := t.Stores(t.Key)
	defer store.Close()
	for backoff.Sleep(ctx, pauseCheckEvery) {
		// A failed read is not fatal, because the replay checks once more at its end.
		if live, err := store.Load(ctx); err == nil {
			if err := t.checkStillPaused(kept, live); err != nil {
				return err
			}
		}
	}
	return nil
}

// checkPauseHeld is for a replay that has sent all its events.
func (t Timeline) checkPauseHeld(ctx context.Context, kept Kept) error {
	if kept.Pause == (Pause{}) {
		return nil
	}
	live, err := t.load(ctx, t.Key)
	if err != nil {
		return err
	}
	return t.checkStillPaused(kept, live)
}

func isPauseError(err error) bool {
	_, is := errors.AsType[pauseError](err)
	return is
}

// CheckResume refuses to end a pause that an unfinished replay needs.
func CheckResume(ctx context.Context, settings route.Config) error {
	record, err := settings.Store.Load(ctx)
	if err != nil || !isPaused(record) {
		return err
	}
	for _, kept := range KeptIn(settings.Key, record.Notes) {
		if kept.Pause != (Pause{}) {
			return fmt.Errorf("%s stays paused: its replay to compacted topic %s has not finished, so some keys there may have an old record as their last\n"+
				"Let the replay finish, or run it again if it was interrupted: %s\nTo leave those records as they are instead, give the replay up with: relay checkpoint drop %[1]s %[4]s",
				settings.Name, kept.Pause.Topic, Timeline{Config: settings}.withName(kept.Command), kept.Name)
		}
	}
	return nil
}
