package main

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"syscall"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/hooktest"
)

// failingType is the type of one aggregate in a hundred. The others are of healthyType.
const failingType, healthyType = "seat", "flight"

// mixedBacklog is the usual backlog, with some aggregates of failingType.
type mixedBacklog struct {
	url              string
	healthy, failing int
}

func (r *rig) newMixedBacklog(events int) (b mixedBacklog, err error) {
	if b.url, err = r.newBacklog(backlog{events: events}); err != nil {
		return b, err
	}
	// These are the aggregates 0, 100, 200 and so on, so every hundredth event fails, beginning with the first.
	b.failing = (events + 99) / 100
	b.healthy = events - b.failing
	return b, cmp.Or(
		testbed.Exec(b.url, fmt.Sprintf("UPDATE outbox SET aggregate_type = '%s' WHERE aggregate_id ~ '(-|0)0$'", failingType)),
		testbed.Exec(b.url, "VACUUM (FREEZE, ANALYZE) outbox"),
		testbed.Exec(b.url, "CHECKPOINT"))
}

// condition is one way for the sink to treat failingType. Its run returns the healthy events per second.
type condition struct {
	name string
	run  func() (float64, error)
}

// compareHealthyRates has the conditions take turns, after a run that warms the caches.
func (r *rig) compareHealthyRates(runs int, calm condition, faults ...condition) error {
	if _, err := calm.run(); err != nil {
		return fmt.Errorf("%s: %w", calm.name, err)
	}
	conditions := append([]condition{calm}, faults...)
	rates := make([]spread, len(conditions))
	for range runs {
		for i, c := range conditions {
			rate, err := c.run()
			if err != nil {
				return fmt.Errorf("%s: %w", c.name, err)
			}
			rates[i] = append(rates[i], rate)
		}
	}
	for i, c := range conditions {
		fmt.Printf("%-28s %s healthy events/s\n", c.name, rates[i].show(0))
	}
	for i, fault := range faults {
		kept := rates[i+1].median() / rates[0].median()
		r.target(kept >= 0.9, "%s: the other aggregates keep %.1f%% of their rate (at least 90%%)", fault.name, 100*kept)
	}
	return nil
}

// failingAggregatesAtAWebhook has more events than a checkpoint can list ahead of a failing one, at the default size.
func (r *rig) failingAggregatesAtAWebhook() error {
	b, err := r.newMixedBacklog(r.events * 3 / 20)
	if err != nil {
		return err
	}
	routes := 0
	answering := func(name string, status int) condition {
		return condition{name, func() (float64, error) {
			routes++
			return r.healthyWebhookRate(b, fmt.Sprint("hook", routes), status)
		}}
	}
	return r.compareHealthyRates(r.runs, answering("nothing fails", http.StatusNoContent),
		answering("1% get 500", http.StatusInternalServerError), answering("1% get 504", http.StatusGatewayTimeout))
}

func (r *rig) healthyWebhookRate(b mixedBacklog, route string, status int) (float64, error) {
	hook := startReceiver(status)
	defer hook.Close()
	s, err := r.newSetup(sourceAt(polling, b.url), fmt.Sprintf(`%[1]s: {type: webhook, url: "%[2]s/%[1]s", secret: %[3]q}`, route, hook.URL, hooktest.Secret))
	if err != nil {
		return 0, err
	}
	relay, err := s.daemon()
	if err != nil {
		return 0, err
	}
	defer relay.Stop(syscall.SIGKILL)
	err = relay.awaitRise(b.healthy, "the healthy events", func() int {
		healthy, _ := hook.counts()
		return healthy
	})
	if err != nil {
		return 0, err
	}
	if _, failures := hook.counts(); status != http.StatusNoContent {
		if failures == 0 {
			return 0, errors.New("no call failed")
		}
		fmt.Printf("%d calls got %d; %.0f events are deferred and %.0f parked\n", failures, status, relay.metric(deferredMetric), relay.metric(parkedMetric))
	}
	elapsed, err := hook.audit(b.healthy)
	return float64(b.healthy) / elapsed.Seconds(), err
}

func (r *rig) failingAggregatesInKafka() error {
	b, err := r.newMixedBacklog(r.events)
	if err != nil {
		return err
	}
	// Runs scatter by more than the margin that is asked for, so this takes three times as many.
	return r.compareHealthyRates(3*r.runs,
		condition{"nothing fails", func() (float64, error) { return r.healthyKafkaRate(b, false) }},
		condition{"1% have no topic", func() (float64, error) { return r.healthyKafkaRate(b, true) }})
}

func (r *rig) healthyKafkaRate(b mixedBacklog, failing bool) (float64, error) {
	prefix := r.newTopicName()
	topics := []string{prefix + "." + healthyType}
	if !failing {
		topics = append(topics, prefix+"."+failingType)
	}
	for _, topic := range topics {
		if err := r.createTopic(topic); err != nil {
			return 0, err
		}
	}
	s, err := r.newSetup(sourceAt(polling, b.url), r.kafkaSink(prefix, fmt.Sprintf(`"%s.{aggregate_type}"`, prefix)))
	if err != nil {
		return 0, err
	}
	relay, err := s.daemon()
	if err != nil {
		return 0, err
	}
	defer relay.stop()
	if err = r.awaitRecords(relay.program, topics[0], b.healthy); err == nil && failing {
		err = relay.awaitParked(b.failing)
	}
	if relay.stop(); err != nil {
		return 0, err
	}
	elapsed, err := r.audit(topics[0], b.healthy)
	for _, topic := range topics {
		err = cmp.Or(err, r.deleteTopic(topic))
	}
	return float64(b.healthy) / elapsed.Seconds(), err
}
