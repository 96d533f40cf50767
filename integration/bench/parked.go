package main

import (
	"cmp"
	"fmt"
	"time"

	"github.com/relay/relay/integration/testbed"
)

// manyParkedEvents parks a backlog of one aggregate, whose first event is too large for the topic.
func (r *rig) manyParkedEvents() error {
	const healthyEvents = 2
	url, err := r.newOutbox()
	topic, topicErr := r.newTopic()
	if err = cmp.Or(err, topicErr); err != nil {
		return err
	}
	s, err := r.newSetup(sourceAt(polling, url), r.kafkaSink("events", topic))
	if err != nil {
		return err
	}
	empty, emptyStart, err := s.startWithHealthyEvent(url, "before")
	if err != nil {
		return err
	}
	emptyMiB := peakMiB(empty.PID())
	empty.stop()

	err = cmp.Or(backlog{events: r.events, aggregates: 1}.fill(url),
		testbed.Exec(url, `UPDATE outbox SET payload = payload || jsonb_build_object('note', repeat('x', 2000000)) WHERE aggregate_id = 'flight-0' AND payload->>'v' = '0'`))
	if err != nil {
		return err
	}
	parkingTook, parkingMiB, err := s.parkAll(r.events)
	if err != nil {
		return err
	}

	relay, start, err := s.startWithHealthyEvent(url, "after")
	if err != nil {
		return err
	}
	defer relay.stop()
	if err := relay.awaitParked(r.events); err != nil {
		return err
	}
	restartedMiB := peakMiB(relay.PID())

	if err := r.kafka.SetMessageLimit(topic, 4_000_000); err != nil {
		return err
	}
	repaired := time.Now()
	if err := s.do("parked", "retry", "bench/events"); err != nil {
		return err
	}
	if err := r.awaitRecords(relay.program, topic, r.events+healthyEvents); err != nil {
		return err
	}
	deliveryTook, deliveryMiB := time.Since(repaired), peakMiB(relay.PID())
	if _, err := r.audit(topic, r.events+healthyEvents); err != nil {
		return err
	}

	fmt.Printf("with nothing parked: the first event %.2f s after the start, %.0f MiB peak\n", emptyStart.Seconds(), emptyMiB)
	fmt.Printf("parking %d events: %.1f s, %.0f MiB peak\n", r.events, parkingTook.Seconds(), parkingMiB)
	fmt.Printf("after a restart: the first healthy event %.2f s after the start, %.0f MiB peak\n", start.Seconds(), restartedMiB)
	fmt.Printf("after the repair: all in order in %.1f s, %.0f MiB peak\n", deliveryTook.Seconds(), deliveryMiB)
	most := max(parkingMiB, deliveryMiB)
	r.target(most <= memoryTarget, "relay parks and delivers %d events in %.0f MiB (at most %d)", r.events, most, memoryTarget)
	return nil
}

// startWithHealthyEvent commits the first event of an aggregate, and returns how long a new daemon takes to deliver it.
func (s setup) startWithHealthyEvent(url, aggregate string) (daemon, time.Duration, error) {
	err := testbed.Exec(url, fmt.Sprintf(`INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
		VALUES ('flight', '%s', 'FlightBooked', '{"v": 0, "note": ""}')`, aggregate))
	if err != nil {
		return daemon{}, 0, err
	}
	began := time.Now()
	relay, err := s.daemon()
	if err != nil {
		return daemon{}, 0, err
	}
	if _, err = relay.await(1, deliveredMetric); err != nil {
		relay.stop()
	}
	return relay, time.Since(began), err
}

// parkAll runs a daemon until it has parked so many events.
func (s setup) parkAll(events int) (took time.Duration, mostMiB float64, err error) {
	began := time.Now()
	relay, err := s.daemon()
	if err != nil {
		return 0, 0, err
	}
	defer relay.stop()
	err = relay.awaitParked(events)
	return time.Since(began), peakMiB(relay.PID()), err
}
