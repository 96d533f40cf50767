package admin

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/spec"
)

// A compacted topic keeps the last record that was written for each key. If a route writes that topic, a replay
// leaves the right records only if it ends with the last event that the route has sent of each aggregate.
// So the route must stay paused at one checkpoint until the replay has finished, and the replay must reach that checkpoint.

// otherRoute is a route of the config other than the one that is replayed.
type otherRoute struct {
	config route.Config
	// sameSource is set if both routes may read the same events.
	sameSource bool
}

func (c *Client) otherRoutes(owner spec.Pipeline, replayed route.Config) []otherRoute {
	var others []otherRoute
	for _, pipeline := range c.config.Pipelines {
		for _, other := range pipeline.Routes {
			if other.Name != replayed.Name {
				sameReads := pipeline.StoreID == owner.StoreID && other.Identity.Reads == replayed.Identity.Reads
				sameSource := sameReads || pipeline.SourceUnknown
				others = append(others, otherRoute{config: other, sameSource: sameSource})
			}
		}
	}
	return others
}

// routeWrites reports whether a route with a Compaction may send the event's aggregate to the topic.
// It ignores the filter's other conditions, since the route may send other events of the same aggregate.
func routeWrites(settings route.Config, sink relay.Compaction, topic string, event *relay.Event) bool {
	types := settings.Filter.AggregateTypes
	return (len(types) == 0 || slices.Contains(types, event.AggregateType)) && sink.TopicOf(event) == topic
}

// compactionCheck checks one replay, before it sends anything.
type compactionCheck struct {
	replay *replay
	// sink and policies are those of the replay's destination.
	sink     relay.Compaction
	policies relay.TopicPolicies
	// own is the replayed route's sink if that may write one of the replay's compacted topics. others are the other routes that may.
	own    relay.Compaction
	others []topicWriter
	pause  RequiredPause
}

type topicWriter struct {
	route otherRoute
	sink  relay.Compaction
}

// checkCompaction refuses a replay that could leave an old record as a key's last, and otherwise returns the pause that it needs.
// It reads the replay's events only if a route may write one of the compacted topics that the replay may write.
func (p *replay) checkCompaction(ctx context.Context) (RequiredPause, error) {
	if p.pin.Pause.isSet() {
		return p.pin.Pause, p.checkStillPaused(p.route.record)
	}
	check := &compactionCheck{replay: p, sink: p.into.sink.Features().Compaction}
	if check.sink == nil {
		return RequiredPause{}, nil
	}
	if err := check.findWriters(ctx); err != nil {
		return RequiredPause{}, err
	}
	if check.own == nil && len(check.others) == 0 {
		return RequiredPause{}, nil
	}
	err := p.visitEvents(ctx, check.checkBatch)
	if err == nil && p.resumed && check.pause.isSet() {
		// Nothing shows that the route has stayed where it was when this replay began.
		err = p.routeMoved(check.pause.Topic)
	}
	return check.pause, err
}

func (c *compactionCheck) findWriters(ctx context.Context) (err error) {
	if c.own, err = c.sharingSink(ctx, c.replay.route.config); err != nil {
		return err
	}
	for _, other := range c.replay.others {
		sink, err := c.sharingSink(ctx, other.config)
		if err != nil {
			return err
		}
		if sink != nil {
			c.others = append(c.others, topicWriter{route: other, sink: sink})
		}
	}
	return nil
}

// sharingSink returns the route's sink if that may write one of the replay's compacted topics, and otherwise nil.
func (c *compactionCheck) sharingSink(ctx context.Context, candidate route.Config) (_ relay.Compaction, err error) {
	sink := candidate.Sink.Features().Compaction
	if sink == nil {
		return nil, nil
	}
	timeout := c.replay.into.tuning.Timeout
	if c.policies.Existing == nil {
		if c.policies, err = c.sink.Policies(ctx, timeout); err != nil {
			return nil, fmt.Errorf("cannot tell whether the replay's topic is compacted: %w", err)
		}
	}
	shares := c.policies.New == relay.Compacted
	var unreadable string
	for topic, policy := range c.policies.Existing {
		if policy == relay.Compacted && sink.MayWrite(topic) {
			shares = true
		}
		if policy == relay.PolicyUnreadable && sink.MayWrite(topic) {
			unreadable = topic
		}
	}
	// DescribeConfigs is optional, so a refusal would stop replays into ordinary topics.
	if unreadable != "" {
		c.replay.route.log.Warn("relay may not read whether the topic is compacted; "+
			"if it is, a replay beside the route can replace a key's newest record with an older one; allow DescribeConfigs on the topic",
			"topic", unreadable, "route", candidate.Name)
	}
	if !shares || !sameCluster(ctx, c.sink, sink, timeout) {
		return nil, nil
	}
	return sink, nil
}

// sameCluster reports false if either cluster cannot be reached, unless the two sinks list a common broker.
func sameCluster(ctx context.Context, a, b relay.Compaction, timeout time.Duration) bool {
	if slices.ContainsFunc(a.Brokers(), func(broker string) bool { return slices.Contains(b.Brokers(), broker) }) {
		return true
	}
	id := a.ClusterID(ctx, timeout)
	return id != "" && id == b.ClusterID(ctx, timeout)
}

func (c *compactionCheck) checkBatch(batch relay.Batch) error {
	for _, event := range batch.Events {
		topic := c.sink.TopicOf(event)
		if topic == "" || c.policies.Of(topic) != relay.Compacted {
			continue
		}
		ownTopic := c.own != nil && routeWrites(c.replay.route.config, c.own, topic, event)
		if err := c.checkOtherRoutes(topic, event, ownTopic); err != nil {
			return err
		}
		if !ownTopic {
			continue
		}
		if err := c.checkOwnRoute(topic, event); err != nil {
			return err
		}
		if !c.pause.isSet() {
			c.pause = RequiredPause{Topic: topic, Checkpoint: checkpointHash(c.replay.route.record)}
		}
		if len(c.others) == 0 && len(c.replay.request.Only.EventTypes) == 0 {
			return errStopReading // Every further event would pass too.
		}
	}
	return nil
}

func (c *compactionCheck) checkOtherRoutes(topic string, event *relay.Event, ownTopic bool) error {
	for _, other := range c.others {
		name := other.route.config.Name
		if !routeWrites(other.route.config, other.sink, topic, event) {
			continue
		}
		if !ownTopic {
			return compactionRefusal(topic, name, "Replay "+name+" itself while it is paused, or replay --into a target with a topic of its own")
		}
		// Routes with different sources that share a topic have no order between them, so each must have keys of its own.
		if other.route.sameSource {
			return compactionRefusal(topic, name, "Two routes send these aggregates to that topic; replay --into a target with a topic of its own")
		}
	}
	return nil
}

// checkOwnRoute checks a replay to a compacted topic that only the replayed route writes.
func (c *compactionCheck) checkOwnRoute(topic string, event *relay.Event) error {
	request := c.replay.request
	live := c.replay.route.record
	toLatest := request.To == string(relay.Latest)
	var advice string
	switch {
	case len(request.Only.EventTypes) > 0 && !c.topicDependsOnType(topic, event):
		advice = "Leave out --event-type, which omits an aggregate's later events of other types; --aggregate is safe"
	case !toLatest && request.To != string(relay.AtCheckpoint):
		advice = "Leave out --to, so that the replay ends at the route's checkpoint"
	case isPaused(live) && !toLatest && (len(live.Settled) > 0 || live.Pending != nil):
		advice = "The route has sent some events beyond its checkpoint; add --to latest, so that the replay includes them"
	}
	if !isPaused(live) {
		steps := fmt.Sprintf("run `relay pause %s`, then the replay, and when that has finished `relay resume %[1]s`", request.Route)
		advice = cmp.Or(advice, "The route must not send meanwhile") + ". To replay safely, " + steps
	}
	if advice == "" {
		return nil
	}
	return compactionRefusal(topic, request.Route, advice)
}

// topicDependsOnType reports whether each event type has a topic of its own. A choice of types then leaves out nothing of a chosen topic.
func (c *compactionCheck) topicDependsOnType(topic string, event *relay.Event) bool {
	other := *event
	other.Type += "x"
	return c.own.TopicOf(&other) != topic
}

func compactionRefusal(topic, routeName, advice string) error {
	return fmt.Errorf("topic %s is compacted, and route %s writes it, "+
		"so this replay could replace a key's newest record with an older one; nothing was sent\n%s", topic, routeName, advice)
}
