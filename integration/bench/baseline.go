package main

import (
	"cmp"

	"github.com/relay/relay/integration/testbed"
)

// sameRate is the share of the baseline's rate that counts as no worse, given how runs scatter.
const sameRate = 0.95

// rateAgainstBaseline has this build and the build of an earlier commit read the same backlog.
func (r *rig) rateAgainstBaseline() error {
	baseline, err := testbed.BuildRelease(r.baseline)
	if err != nil {
		return err
	}
	url, err := r.newOutbox()
	if err != nil {
		return err
	}
	newWAL, newErr := r.drainingWAL(relayStreaming, url, r.events)
	oldWAL, oldErr := r.drainingWAL("baseline, WAL", url, r.events)
	if err := cmp.Or(newErr, oldErr, backlog{events: r.events}.fill(url)); err != nil {
		return err
	}
	newPoll := r.draining(relayPolling, sourceAt(polling, url), r.events)
	oldPoll := r.draining("baseline, polling", sourceAt(polling, url), r.events)
	measured, err := r.compare(newPoll, r.withBinary(baseline, oldPoll), newWAL, r.withBinary(baseline, oldWAL))
	if err != nil {
		return err
	}
	for i := 0; i < len(measured); i += 2 {
		now, before := measured[i], measured[i+1]
		rate := now.rate.median() / before.rate.median()
		memory := now.peakMiB.median() / before.peakMiB.median()
		r.target(rate >= sameRate, "%s: %.2f times the baseline's rate (at least %.2f)", now.name, rate, sameRate)
		r.target(memory <= memoryScatter, "%s: %.2f times its memory (at most %.2f)", now.name, memory, memoryScatter)
	}
	return nil
}

// withBinary makes a contender start another build of relay.
func (r *rig) withBinary(binary string, c contender) contender {
	start := c.start
	c.start = func(topic string) (program, error) {
		usual := r.relay
		r.relay = binary
		defer func() { r.relay = usual }()
		return start(topic)
	}
	return c
}
