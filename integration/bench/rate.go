package main

import (
	"cmp"
	"path/filepath"
	"strconv"
)

const (
	relayPolling, relayStreaming = "relay, polling", "relay, WAL"
	pumpPolling, pumpStreaming   = "bare pump, polling", "bare pump, WAL"
)

func (r *rig) startPump(url, topic string, flags ...string) (program, error) {
	return r.launch(append([]string{filepath.Join(r.bin, "pump"), "-url", url, "-broker", r.kafka.Address, "-topic", topic}, flags...)...)
}

func (r *rig) pumping(name, url string, events int, flags ...string) contender {
	return contender{name: name, events: events, start: func(topic string) (program, error) {
		return r.startPump(url, topic, append(flags, "-events", strconv.Itoa(events))...)
	}}
}

// rateAgainstRivals has everyone read the same backlog.
func (r *rig) rateAgainstRivals() error {
	url, err := r.newOutbox()
	if err != nil {
		return err
	}
	fromWAL, err := r.drainingWAL(relayStreaming, url, r.events)
	if err = cmp.Or(err, publish(url), backlog{events: r.events}.fill(url)); err != nil {
		return err
	}
	contenders := []contender{
		r.draining(relayPolling, sourceAt(polling, url), r.events), fromWAL,
		r.pumping(pumpPolling, url, r.events), r.pumping(pumpStreaming, url, r.events, "-slot", "bench"),
	}
	for _, d := range []debezium{debeziumForRate, debeziumDefaults} {
		contenders = append(contenders, contender{name: d.name, events: r.events, endless: true, start: func(topic string) (program, error) {
			return r.startDebezium(d, url, topic)
		}})
	}
	if r.rates, err = r.compare(contenders...); err != nil {
		return err
	}
	tuned := r.rates[4]
	for i, lead := range []float64{5, 2.5} {
		relay, pump := r.rates[i], r.rates[i+2]
		rate, cpu, memory := relay.rate.median(), relay.cpuPerMillion.median(), relay.peakMiB.median()
		r.target(rate >= lead*tuned.rate.median(), "%s: %.1f times tuned Debezium's rate (at least %.1f)", relay.name, rate/tuned.rate.median(), lead)
		r.target(6*cpu <= tuned.cpuPerMillion.median(), "%s: 1/%.1f of its CPU (at most 1/6)", relay.name, tuned.cpuPerMillion.median()/cpu)
		r.target(10*memory <= tuned.peakMiB.median() && memory <= memoryTarget,
			"%s: 1/%.1f of its memory (at most 1/10, and %d MiB)", relay.name, tuned.peakMiB.median()/memory, memoryTarget)
		r.target(rate >= 0.6*pump.rate.median(), "%s: %.0f%% of the pump's rate (at least 60%%)", relay.name, 100*rate/pump.rate.median())
	}
	return nil
}
