package main

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/relay/relay/integration/testbed"
)

// setup is a config file for the pipeline "bench", on which `relay init` has run.
type setup struct {
	*rig
	path string
}

// newSetup takes each sink as "name: {keys}".
func (r *rig) newSetup(source string, sinks ...string) (setup, error) {
	file, err := os.CreateTemp(r.dir, "*.yaml")
	if err != nil {
		return setup{}, err
	}
	config := fmt.Sprintf("pipelines:\n  bench:\n    source: %s\n    sinks:\n", source)
	for _, sink := range sinks {
		config += "      " + sink + "\n"
	}
	_, err = file.WriteString(config)
	s := setup{r, file.Name()}
	if err = errors.Join(err, file.Close()); err != nil {
		return s, err
	}
	return s, s.do("init")
}

func (r *rig) kafkaSink(name, topic string, keys ...string) string {
	return fmt.Sprintf("%s: {type: kafka, brokers: [%q], topic: %s}", name, r.kafka.Address, strings.Join(append([]string{topic}, keys...), ", "))
}

func (s setup) start(arguments ...string) (program, error) {
	return s.launch(append([]string{s.relay, "-c", s.path}, arguments...)...)
}

// do runs a command to its end.
func (s setup) do(arguments ...string) error {
	process, err := s.start(arguments...)
	if err == nil && process.Wait() != 0 {
		return errors.New(process.Log())
	}
	return err
}

// daemon is a running relay that serves its metrics.
type daemon struct {
	program
	port int
}

func (s setup) daemon() (daemon, error) {
	port := testbed.FreePort()
	process, err := s.start("run", "--listen", testbed.Loopback(port))
	return daemon{process, port}, err
}

// metric is 0 until it is served.
func (d daemon) metric(name string, labels ...string) float64 {
	value, _ := testbed.Metric(d.port, name, labels...)
	return value
}

// await returns how long a metric took to reach a value.
func (d daemon) await(least float64, name string, labels ...string) (time.Duration, error) {
	began := time.Now()
	err := d.Await(func() error {
		if value := d.metric(name, labels...); value < least {
			return fmt.Errorf("%s %v is %.0f, not %.0f", name, labels, value, least)
		}
		return nil
	})
	return time.Since(began), err
}

// awaitRise returns once a count has reached a value. It bears any wait while the count rises.
func (d daemon) awaitRise(least int, what string, count func() int) (err error) {
	for now := count(); err == nil && now < least; {
		before := now
		err = d.Await(func() error {
			time.Sleep(100 * time.Millisecond) // Asking must cost relay little.
			if now = count(); now <= before {
				return fmt.Errorf("%s stay at %d of %d", what, now, least)
			}
			return nil
		})
	}
	return err
}

func (d daemon) awaitParked(events int) error {
	return d.awaitRise(events, "the parked events", func() int { return int(d.metric(parkedMetric)) })
}

const (
	deliveredMetric = "relay_events_delivered_total"
	parkedMetric    = "relay_parked_events"
	deferredMetric  = "relay_deferred_events"
)
