package main

import (
	"cmp"
	"fmt"
	"time"
)

// follower is a contender that waits for events, on an outbox that starts empty.
type follower struct {
	name string
	// warmUp follows the first delivery. A JVM needs long to compile itself.
	warmUp time.Duration
	start  func(url, topic string) (program, error)
}

// goWarmUp is for the broker's sake, which is still busy with the run before.
const goWarmUp = 8 * time.Second

func (r *rig) relayFollower(name, kind string) follower {
	return follower{name, goWarmUp, func(url, topic string) (program, error) {
		s, err := r.newSetup(sourceAt(kind, url), r.kafkaSink("events", topic))
		if err != nil {
			return program{}, err
		}
		return s.start("run", "--listen=off")
	}}
}

func (r *rig) pumpFollower(name string, flags ...string) follower {
	return follower{name, goWarmUp, func(url, topic string) (program, error) {
		if err := publish(url); err != nil {
			return program{}, err
		}
		return r.startPump(url, topic, flags...)
	}}
}

func (r *rig) debeziumFollower(d debezium, warmUp time.Duration) follower {
	return follower{d.name, warmUp, func(url, topic string) (program, error) {
		if err := publish(url); err != nil {
			return program{}, err
		}
		return r.startDebezium(d, url, topic)
	}}
}

// period is what happened between the warm-up and the end of the writing.
type period struct {
	delays                delays
	commitsPerSecond, cpu float64
}

// follow measures and audits one run beside an application.
func (r *rig) follow(f follower, length time.Duration, writer func(url string) *application) (measured period, err error) {
	url, err := r.newOutbox()
	topic, topicErr := r.newTopic()
	if err = cmp.Or(err, topicErr); err != nil {
		return measured, err
	}
	running, err := f.start(url, topic)
	if err != nil {
		return measured, err
	}
	defer running.stop()
	app := writer(url)
	defer app.cancel()
	if err := r.awaitRecords(running, topic, 1); err != nil {
		return measured, err
	}
	time.Sleep(f.warmUp)
	from, before, used := time.Now(), app.written.Load(), cpuSeconds(running.PID())
	time.Sleep(length)
	to := time.Now()
	measured.commitsPerSecond = float64(app.written.Load()-before) / to.Sub(from).Seconds()
	measured.cpu = (cpuSeconds(running.PID()) - used) / to.Sub(from).Seconds()
	written, err := app.stop()
	if err = cmp.Or(err, r.awaitRecords(running, topic, written)); err != nil {
		return measured, err
	}
	running.stop()
	if _, err = r.audit(topic, written); err == nil {
		measured.delays, err = r.delays(topic, from, to)
	}
	return measured, cmp.Or(err, r.deleteTopic(topic), r.dropDatabases())
}

// latencies are the runs of one follower.
type latencies struct {
	name          string
	p50, p99, cpu spread
}

func (r *rig) latencyAgainstRivals() error {
	followers := []follower{
		r.relayFollower(relayPolling, polling), r.relayFollower(relayStreaming, streaming),
		r.pumpFollower(pumpPolling), r.pumpFollower(pumpStreaming, "-slot", "bench"),
		r.debeziumFollower(debeziumForLatency, 25*time.Second), r.debeziumFollower(debeziumDefaults, 5*time.Second),
	}
	// The broker is a JVM too. Until it has compiled the path of small requests, it adds tens of milliseconds to whoever goes first.
	if _, err := r.follow(followers[3], 45*time.Second, writeSteadily); err != nil {
		return err
	}
	r.latencies = make([]latencies, len(followers))
	for range r.runs {
		for i, f := range followers {
			measured, err := r.follow(f, 10*time.Second, writeSteadily)
			if err != nil {
				return fmt.Errorf("%s: %w", f.name, err)
			}
			l := &r.latencies[i]
			*l = latencies{f.name, append(l.p50, measured.delays.percentile(50)), append(l.p99, measured.delays.percentile(99)), append(l.cpu, 100*measured.cpu)}
		}
	}
	for _, l := range r.latencies {
		fmt.Printf("%-28s p50 %s ms  p99 %s ms  %s %% of a core\n", l.name, l.p50.show(2), l.p99.show(1), l.cpu.show(0))
	}
	tuned := r.latencies[4]
	for i, most := range []float64{1, 0.5} {
		relay := r.latencies[i]
		p50, p99 := relay.p50.median()/tuned.p50.median(), relay.p99.median()/tuned.p99.median()
		r.target(p50 <= most, "%s: %.2f of tuned Debezium's p50 (at most %.1f)", relay.name, p50, most)
		r.target(p99 <= 1, "%s: %.2f of its p99 (at most 1.0)", relay.name, p99)
	}
	return nil
}

// costToApplication has four connections commit as fast as they can.
func (r *rig) costToApplication() error {
	const length = 5 * time.Second
	flatOut := func(url string) *application { return write(url, 4, 0) }
	followers := []follower{r.relayFollower(relayPolling, polling), r.relayFollower(relayStreaming, streaming), r.debeziumFollower(debeziumForRate, 15*time.Second)}
	var alone spread
	beside := make([]spread, len(followers))
	for range r.runs {
		url, err := r.newOutbox()
		if err != nil {
			return err
		}
		app := flatOut(url)
		time.Sleep(length)
		written, err := app.stop()
		if alone = append(alone, float64(written)/length.Seconds()); err != nil {
			return err
		}
		for i, f := range followers {
			measured, err := r.follow(f, length, flatOut)
			if err != nil {
				return fmt.Errorf("%s: %w", f.name, err)
			}
			beside[i] = append(beside[i], measured.commitsPerSecond)
		}
	}
	fmt.Printf("%-28s %s commits/s\n", "nothing attached", alone.show(0))
	for i, f := range followers {
		fmt.Printf("%-28s %s commits/s, %.0f%%\n", f.name, beside[i].show(0), 100*beside[i].median()/alone.median())
	}
	return nil
}
