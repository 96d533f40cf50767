package main

import (
	"cmp"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/relay/relay/integration/testbed/fakesqs"
)

const distance = 20 * time.Millisecond

// otherShapes changes one thing at a time from the usual polled backlog.
func (r *rig) otherShapes() error {
	usual, err := r.newBacklog(backlog{events: r.events})
	hot, hotErr := r.newBacklog(backlog{events: r.events, aggregates: 1})
	distinct, distinctErr := r.newBacklog(backlog{events: r.events, aggregates: r.events})
	if err := cmp.Or(err, hotErr, distinctErr); err != nil {
		return err
	}
	r.kafka.Proxy.SetDelay(distance / 2)
	defer r.kafka.Proxy.SetDelay(0)
	measured, err := r.compare(
		r.draining("the usual", sourceAt(polling, usual), r.events),
		r.draining("one aggregate", sourceAt(polling, hot), r.events),
		r.draining("each its own aggregate", sourceAt(polling, distinct), r.events),
		r.draining("exactly_once", sourceAt(polling, usual), r.events, "exactly_once: true"),
		contender{name: "a distant broker", events: r.events, start: func(topic string) (program, error) {
			return r.drain(sourceAt(polling, usual), fmt.Sprintf("%[1]s: {type: kafka, brokers: [%[2]q], topic: %[1]s}", topic, r.kafka.ProxiedAddress))
		}})
	if err != nil {
		return err
	}
	keeps := func(variant samples, percent float64) {
		share := 100 * variant.rate.median() / measured[0].rate.median()
		r.target(share >= percent, "%s: %.0f%% of the usual rate (at least %.0f%%)", variant.name, share, percent)
	}
	keeps(measured[1], 50)
	keeps(measured[3], 70)
	keeps(measured[4], 50)
	memory := measured[2].peakMiB.median() / measured[0].peakMiB.median()
	r.target(memory <= memoryScatter, "%s: %.2f times the usual memory (at most %.2f)", measured[2].name, memory, memoryScatter)
	return nil
}

func (r *rig) largePayloads() error {
	const size = 16 << 10
	events := r.events / 25
	url, err := r.newBacklog(backlog{events: events, payloadBytes: size})
	if err != nil {
		return err
	}
	measured, err := r.compare(r.draining(relayPolling, sourceAt(polling, url), events), r.pumping(pumpPolling, url, events))
	if err != nil {
		return err
	}
	relay, pump := measured[0].rate.median(), measured[1].rate.median()
	r.target(relay >= 0.75*pump, "at 16 KiB relay moves %.0f MiB a second, %.0f%% of the pump's (at least 75%%)", relay*size/(1<<20), 100*relay/pump)
	return nil
}

// slowQueue takes a fixed time over each call.
func (r *rig) slowQueue() error {
	const fullBatch = 10
	events := r.events / 20
	url, err := r.newBacklog(backlog{events: events})
	var rates spread
	for run := 0; run < r.runs && err == nil; run++ {
		var elapsed time.Duration
		elapsed, err = r.fillSlowQueue(url, fmt.Sprint("queue", run), events)
		rates = append(rates, float64(events)/elapsed.Seconds())
	}
	if err != nil {
		return err
	}
	share := 100 * rates.median() / (defaultInFlight * fullBatch / distance.Seconds())
	r.target(share >= 90, "%s events/s, %.0f%% of what %d full batches at a time allow (at least 90%%)", rates.show(0), share, defaultInFlight)
	return nil
}

func (r *rig) fillSlowQueue(url, route string, events int) (time.Duration, error) {
	var mutex sync.Mutex
	var first, last time.Time
	queue, err := fakesqs.Start("events.fifo", fakesqs.Behaviour{Latency: distance, OnRequest: func(*http.Request, []fakesqs.Entry) fakesqs.Fault {
		mutex.Lock()
		defer mutex.Unlock()
		first, last = cmp.Or(first, time.Now()), time.Now().Add(distance)
		return fakesqs.Fault{}
	}})
	if err != nil {
		return 0, err
	}
	defer queue.Close()
	s, err := r.newSetup(sourceAt(polling, url), queueSink(route, queue, ""))
	if err == nil {
		err = s.do("run", "--drain", "--listen=off")
	}
	return last.Sub(first), cmp.Or(err, auditQueue(queue, events))
}

func (r *rig) longBacklog() error {
	short, err := r.newBacklog(backlog{events: r.events})
	long, longErr := r.newBacklog(backlog{events: 10 * r.events})
	if err := cmp.Or(err, longErr); err != nil {
		return err
	}
	usual, err := r.compare(r.draining("the usual", sourceAt(polling, short), r.events))
	var once samples
	if err = cmp.Or(err, r.measure(r.draining("ten times as many", sourceAt(polling, long), 10*r.events), &once)); err != nil {
		return err
	}
	once.print()
	rate, memory := once.rate[0]/usual[0].rate.median(), once.peakMiB[0]/usual[0].peakMiB.median()
	r.target(rate >= 0.9, "ten times the backlog goes at %.2f times the rate (at least 0.90)", rate)
	r.target(memory <= memoryScatter, "it takes %.2f times the memory (at most %.2f)", memory, memoryScatter)
	return nil
}

func (r *rig) oneLargeTransaction() error {
	events := 5 * r.events
	url, err := r.newOutbox()
	if err != nil {
		return err
	}
	relay, err := r.drainingWAL(relayStreaming, url, events)
	var measured samples
	if err = cmp.Or(err, backlog{events: events, perTransaction: events}.fill(url), r.measure(relay, &measured)); err != nil {
		return err
	}
	measured.print()
	r.target(measured.peakMiB[0] <= memoryTarget, "one transaction of %d rows peaks at %.0f MiB (at most %d)", events, measured.peakMiB[0], memoryTarget)
	return nil
}
