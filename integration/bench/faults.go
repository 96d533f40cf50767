package main

import (
	"cmp"
	"fmt"
	"net/http"
	"sync"
	"syscall"
	"time"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakesqs"
)

// throttling has a queue take 2,000 events a second, and save up one second's worth.
func (r *rig) throttling() error {
	const limit, events = 2000, 80_000
	var mutex sync.Mutex
	var first, last time.Time
	tokens, throttled := float64(limit), 0
	queue, err := fakesqs.Start("events.fifo", fakesqs.Behaviour{OnRequest: func(_ *http.Request, entries []fakesqs.Entry) fakesqs.Fault {
		mutex.Lock()
		defer mutex.Unlock()
		first = cmp.Or(first, time.Now())
		if tokens, last = min(limit, tokens+limit*time.Since(cmp.Or(last, first)).Seconds()), time.Now(); tokens < float64(len(entries)) {
			throttled++
			return fakesqs.Fault{Code: "RequestThrottled", Status: 400}
		}
		tokens -= float64(len(entries))
		return fakesqs.Fault{}
	}})
	if err != nil {
		return err
	}
	defer queue.Close()
	url, err := r.newBacklog(backlog{events: events})
	if err != nil {
		return err
	}
	s, err := r.newSetup(sourceAt(polling, url), queueSink("queue", queue, ""))
	if err == nil {
		err = s.do("run", "--drain", "--listen=off")
	}
	if err = cmp.Or(err, auditQueue(queue, events)); err != nil {
		return err
	}
	reached, share := (events-limit)/last.Sub(first).Seconds()/limit, float64(throttled)/float64(queue.Requests())
	r.target(reached >= 0.8, "relay sends at %.0f%% of the sink's rate (at least 80%%)", 100*reached)
	r.target(share < 0.1, "%.1f%% of its calls are throttled, counting from the first (under 10%%)", 100*share)
	return nil
}

// onePoisonEvent makes the tenth event of one aggregate too large for the topic.
func (r *rig) onePoisonEvent() error {
	url, err := r.newBacklog(backlog{events: r.events})
	topic, topicErr := r.newTopic()
	if err = cmp.Or(err, topicErr); err != nil {
		return err
	}
	held := float64(r.events/usualAggregates - 9)
	err = testbed.Exec(url, `UPDATE outbox SET payload = payload || jsonb_build_object('note', repeat('x', 2000000)) WHERE aggregate_id = 'flight-7' AND payload->>'v' = '9'`)
	s, setupErr := r.newSetup(sourceAt(polling, url), r.kafkaSink("events", topic))
	if err = cmp.Or(err, setupErr); err != nil {
		return err
	}
	first, err := s.daemon()
	if err != nil {
		return err
	}
	_, err = first.await(float64(r.events/3), deliveredMetric)
	if first.stop(); err != nil {
		return err
	}
	second, err := s.daemon()
	if err != nil {
		return err
	}
	defer second.stop()
	_, err = second.await(held, parkedMetric)
	if err = cmp.Or(err, s.do("run", "--drain", "--listen=off")); err != nil {
		return err
	}
	if _, err := r.audit(topic, r.events-int(held)); err != nil {
		return err
	}
	parked := second.metric(parkedMetric)

	if err := cmp.Or(r.kafka.SetMessageLimit(topic, 4_000_000), s.do("parked", "retry", "bench/events")); err != nil {
		return err
	}
	err = second.Await(func() error {
		if left := second.metric(parkedMetric); left > 0 {
			return fmt.Errorf("%.0f events are still parked", left)
		}
		return nil
	})
	if err == nil {
		_, err = r.audit(topic, r.events)
	}
	r.target(err == nil && parked == held, "of %d events, the %.0f of one aggregate were parked across a restart, and a retry released them in order", r.events, parked)
	return err
}

func (r *rig) takeovers() error {
	for _, kind := range []string{polling, streaming} {
		for _, fault := range []struct {
			name   string
			signal syscall.Signal
			most   float64
		}{{"death", syscall.SIGKILL, 5}, {"freeze", syscall.SIGSTOP, 5}, {"clean stop", syscall.SIGTERM, 1}} {
			slowest, err := r.takeover(kind, fault.signal)
			if err = cmp.Or(err, r.dropDatabases()); err != nil {
				return err
			}
			r.target(slowest.Seconds() <= fault.most, "%s: a standby delivers at most %.2f s after the leader's %s (at most %.0f)", kind, slowest.Seconds(), fault.name, fault.most)
		}
	}
	return nil
}

// takeover returns the slowest of the runs.
func (r *rig) takeover(kind string, signal syscall.Signal) (slowest time.Duration, err error) {
	url, err := r.newOutbox()
	topic, topicErr := r.newTopic()
	s, setupErr := r.newSetup(sourceAt(kind, url), r.kafkaSink("events", topic))
	if err = cmp.Or(err, topicErr, setupErr); err != nil {
		return 0, err
	}
	app := writeSteadily(url)
	defer func() {
		_, failure := app.stop()
		err = cmp.Or(err, failure)
	}()
	leader, err := s.daemon()
	for run := 0; run < r.runs && err == nil; run++ {
		var standby daemon
		if _, err = leader.await(1, deliveredMetric); err == nil {
			standby, err = s.daemon()
		}
		if err != nil {
			break
		}
		time.Sleep(time.Second + time.Duration(run)*70*time.Millisecond)
		leader.Signal(signal)
		var took time.Duration
		took, err = standby.await(1, deliveredMetric)
		leader.Stop(syscall.SIGKILL)
		slowest, leader = max(slowest, took), standby
	}
	if leader.Process != nil {
		leader.stop()
	}
	return slowest, err
}
