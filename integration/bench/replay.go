package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/relay/relay/integration/testbed"
)

// replayBesideLiveTraffic replays a backlog into the live route's own topic, and then audits that.
func (r *rig) replayBesideLiveTraffic() error {
	url, err := r.newBacklog(backlog{events: r.events})
	topic, topicErr := r.newTopic()
	s, setupErr := r.newSetup(sourceAt(polling, url), r.kafkaSink("events", topic))
	if err = cmp.Or(err, topicErr, setupErr); err == nil {
		err = s.do("run", "--drain", "--listen=off")
	}
	if err != nil {
		return err
	}
	live, err := s.daemon()
	if err != nil {
		return err
	}
	defer live.stop()
	history := time.Now().Format(time.RFC3339Nano)
	app := writeSteadily(url)
	time.Sleep(2 * time.Second)
	calm := time.Now()
	time.Sleep(8 * time.Second)
	began, before := time.Now(), live.metric(deliveredMetric)
	err = s.do("replay", "bench/events", "--from", "earliest", "--to", history)
	ended, during := time.Now(), live.metric(deliveredMetric)-before
	written, failure := app.stop()
	if err = cmp.Or(err, failure, s.do("run", "--drain", "--listen=off")); err != nil {
		return err
	}
	replayed := 0
	err = r.kafka.Scan(topic, func(record *kgo.Record) {
		if testbed.KafkaMessage(record).Headers["replay"] != "" {
			replayed++
		}
	})
	calmDelays, calmErr := r.delays(topic, calm, began)
	busyDelays, busyErr := r.delays(topic, began, ended)
	if err := cmp.Or(err, calmErr, busyErr); err != nil {
		return err
	}
	seconds := ended.Sub(began).Seconds()
	r.target(replayed == r.events, "%d events were replayed at %.0f a second", replayed, float64(replayed)/seconds)
	r.target(during/seconds >= 0.95*steadyRate, "the live route delivers %.0f of %d events a second meanwhile; its p99 is %.1f ms, and %.1f ms before",
		during/seconds, steadyRate, busyDelays.percentile(99), calmDelays.percentile(99))
	return cmp.Or(r.verify(s, r.events+written), r.deleteTopic(topic))
}

func (r *rig) verify(s setup, events int) error {
	began := time.Now()
	process, err := testbed.StartCommand(r.dir, r.relay, "-c", s.path, "verify", "bench/events", "--json")
	if err != nil {
		return err
	}
	used, err := untilExit(program{Process: process.Process})
	var verdict struct{ Expected, Messages int }
	if err != nil || json.Unmarshal([]byte(process.Output()), &verdict) != nil || verdict.Expected != events {
		return fmt.Errorf("verify: %s%s", process.Output(), process.Log())
	}
	r.target(used.peakMiB <= memoryTarget, "verify audits %d events and %d messages in %.0f s and %.0f MiB (at most %d)",
		verdict.Expected, verdict.Messages, time.Since(began).Seconds(), used.peakMiB, memoryTarget)
	return nil
}
