package main

import (
	"fmt"
	"time"
)

// samples are the audited runs of one contender on a backlog.
type samples struct {
	name          string
	rate          spread // events per second, from the broker's first append to its last
	cpuPerMillion spread // seconds
	peakMiB       spread
	// lifetime is in seconds, from the start of the process to its exit.
	lifetime spread
}

func (s *samples) print() {
	fmt.Printf("%-28s %s events/s  %s CPU s/million  %s MiB peak\n", s.name, s.rate.show(0), s.cpuPerMillion.show(2), s.peakMiB.show(0))
}

// contender moves a backlog into a topic.
type contender struct {
	name   string
	events int
	start  func(topic string) (program, error)
	// endless is for Debezium, which is stopped once the topic is full. The CPU
	// that it uses before its first append is not held against it.
	endless bool
}

// compare has the contenders take turns, after a run of each that warms the caches and the broker.
func (r *rig) compare(contenders ...contender) ([]samples, error) {
	measured := make([]samples, len(contenders))
	for round := range r.runs + 1 {
		for i, c := range contenders {
			into := &measured[i]
			if round == 0 && c.endless {
				continue // It reads what the others have read, in a new JVM each time.
			} else if round == 0 {
				into = &samples{}
			}
			if err := r.measure(c, into); err != nil {
				return nil, fmt.Errorf("%s: %w", c.name, err)
			}
		}
	}
	for i := range measured {
		measured[i].print()
	}
	return measured, nil
}

// measure adds one run to the samples.
func (r *rig) measure(c contender, into *samples) error {
	topic, err := r.newTopic()
	if err != nil {
		return err
	}
	running, err := c.start(topic)
	if err != nil {
		return err
	}
	defer running.stop()
	began := time.Now()
	var used usage
	if c.endless {
		used, err = r.untilFull(running, topic, c.events)
	} else {
		used, err = untilExit(running)
	}
	if err != nil {
		return err
	}
	lifetime := time.Since(began)
	elapsed, err := r.audit(topic, c.events)
	if err != nil {
		return err
	}
	into.name = c.name
	into.rate = append(into.rate, float64(c.events)/elapsed.Seconds())
	into.cpuPerMillion = append(into.cpuPerMillion, used.cpuSeconds*1e6/float64(c.events))
	into.peakMiB = append(into.peakMiB, used.peakMiB)
	into.lifetime = append(into.lifetime, lifetime.Seconds())
	return r.deleteTopic(topic)
}

type usage struct{ cpuSeconds, peakMiB float64 }

func untilExit(running program) (used usage, err error) {
	for ; !running.Exited(); time.Sleep(20 * time.Millisecond) {
		used.peakMiB = max(used.peakMiB, peakMiB(running.PID()))
	}
	if status := running.Wait(); status != 0 || used.peakMiB == 0 {
		return used, fmt.Errorf("exit status %d, peak memory %.0f MiB (read from Linux's /proc)\n%s", status, used.peakMiB, running.Log())
	}
	used.cpuSeconds = running.CPU().Seconds()
	return used, nil
}

func (r *rig) untilFull(running program, topic string, events int) (usage, error) {
	if err := r.awaitRecords(running, topic, 1); err != nil {
		return usage{}, err
	}
	startUp := cpuSeconds(running.PID())
	err := r.awaitRecords(running, topic, events)
	used := usage{cpuSeconds(running.PID()) - startUp, peakMiB(running.PID())}
	running.stop()
	return used, err
}
