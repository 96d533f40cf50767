package main

import (
	"cmp"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/relay/relay/integration/testbed/fakesqs"
)

const defaultInFlight = 16

// trio is a Kafka sink beside two queues, of which one can be made to hang and the other to answer 503.
type trio struct {
	daemon
	setup         setup
	topic         string
	hanging, dead *fakesqs.Queue

	mutex          sync.Mutex
	open, mostOpen int
}

func queueSink(name string, queue *fakesqs.Queue, keys string) string {
	return fmt.Sprintf("%s: {type: sqs, queue_url: %q, endpoint: %q%s}", name, queue.URL, queue.Endpoint, keys)
}

// newTrio gives each route a name of its own, so that all start from the beginning.
func (r *rig) newTrio(url, queueKeys string) (t *trio, err error) {
	t = &trio{}
	if t.topic, err = r.newTopic(); err != nil {
		return nil, err
	}
	if t.hanging, err = fakesqs.Start("hanging.fifo", fakesqs.Behaviour{}); err != nil {
		return nil, err
	}
	if t.dead, err = fakesqs.Start("dead.fifo", fakesqs.Behaviour{}); err != nil {
		return nil, err
	}
	t.setup, err = r.newSetup(sourceAt(polling, url), r.kafkaSink("healthy"+t.topic, t.topic), queueSink("hanging"+t.topic, t.hanging, queueKeys), queueSink("dead"+t.topic, t.dead, queueKeys))
	return t, err
}

func (t *trio) sicken() {
	t.dead.Behave(fakesqs.Behaviour{OnRequest: fakesqs.Unavailable})
	t.hanging.Behave(fakesqs.Behaviour{OnRequest: func(request *http.Request, entries []fakesqs.Entry) fakesqs.Fault {
		count := func(change int) {
			t.mutex.Lock()
			defer t.mutex.Unlock()
			t.open += change
			t.mostOpen = max(t.mostOpen, t.open)
		}
		count(1)
		defer count(-1)
		return fakesqs.Hang(request, entries)
	}})
}

func (t *trio) close() {
	if t.Process != nil {
		t.Stop(syscall.SIGKILL)
	}
	t.hanging.Close()
	t.dead.Close()
}

func (r *rig) bulkheads() error { return cmp.Or(r.rateBesideSickSinks(), r.latencyBesideSickSinks()) }

func (r *rig) rateBesideSickSinks() error {
	url, err := r.newBacklog(backlog{events: r.events})
	var rates [2]spread
	// Runs scatter by more than the margin that is asked for, so this takes three times as many.
	for run := 0; err == nil && run < 2*(3*r.runs+1); run++ {
		var rate float64
		if rate, err = r.healthyRate(url, run%2 == 1); run >= 2 {
			rates[run%2] = append(rates[run%2], rate)
		}
	}
	if err != nil {
		return err
	}
	fmt.Printf("events/s with the other two paused %s, and sick %s\n", rates[0].show(0), rates[1].show(0))
	kept := rates[1].median() / rates[0].median()
	r.target(kept >= 0.9, "the healthy sink keeps %.1f%% of its rate (at least 90%%)", 100*kept)
	return nil
}

// healthyRate lets the healthy route loose on the backlog once the others have filled their buffers, or are paused.
func (r *rig) healthyRate(url string, sick bool) (float64, error) {
	t, err := r.newTrio(url, "")
	if err != nil {
		return 0, err
	}
	defer t.close()
	t.sicken()
	for _, route := range []string{"healthy", "hanging", "dead"} {
		if route == "healthy" || !sick {
			err = cmp.Or(err, t.setup.do("pause", "bench/"+route+t.topic))
		}
	}
	if err == nil {
		t.daemon, err = t.setup.daemon()
	}
	if err == nil && sick {
		_, err = t.await(2, "relay_limit_hits_total", `"buffer"`)
	}
	if err == nil {
		err = t.setup.do("resume", "bench/healthy"+t.topic)
	}
	if err == nil {
		_, err = t.await(float64(r.events), deliveredMetric, "healthy")
	}
	if err != nil {
		return 0, err
	}
	elapsed, err := r.audit(t.topic, r.events)
	return float64(r.events) / elapsed.Seconds(), cmp.Or(err, r.deleteTopic(t.topic))
}

func (r *rig) latencyBesideSickSinks() error {
	const warmUp, phase = 5 * time.Second, 20 * time.Second
	url, err := r.newOutbox()
	if err != nil {
		return err
	}
	t, err := r.newTrio(url, ", limits: {buffer: 4MiB}")
	if err != nil {
		return err
	}
	defer t.close()
	if t.daemon, err = t.setup.daemon(); err != nil {
		return err
	}
	app := writeSteadily(url)
	time.Sleep(warmUp)
	calm := time.Now()
	time.Sleep(phase)
	sick, requests := time.Now(), t.dead.Requests()
	t.sicken()
	time.Sleep(warmUp)
	early := t.dead.Requests() - requests
	time.Sleep(phase - warmUp)
	filled := peakMiB(t.PID())
	time.Sleep(2 * phase)
	healed, grown, calls := time.Now(), peakMiB(t.PID()), t.dead.Requests()-requests

	var recovered time.Duration
	before := map[string]float64{"hanging": t.metric(deliveredMetric, "hanging"), "dead": t.metric(deliveredMetric, "dead")}
	t.hanging.Behave(fakesqs.Behaviour{})
	t.dead.Behave(fakesqs.Behaviour{})
	for route, count := range before {
		_, failure := t.await(count+1, deliveredMetric, route)
		recovered, err = time.Since(healed), cmp.Or(err, failure)
	}
	written, failure := app.stop()
	if err = cmp.Or(err, failure, t.setup.do("run", "--drain", "--listen=off")); err != nil {
		return err
	}
	caughtUp := time.Since(healed)
	_, err = r.audit(t.topic, written)
	calmDelays, calmErr := r.delays(t.topic, calm, sick)
	sickDelays, sickErr := r.delays(t.topic, sick, healed)
	if err := cmp.Or(err, calmErr, sickErr, auditQueue(t.hanging, written), auditQueue(t.dead, written)); err != nil {
		return err
	}
	calmP99, sickP99 := calmDelays.percentile(99), sickDelays.percentile(99)
	pace := float64(calls) / healed.Sub(sick).Seconds()
	r.target(sickP99 <= 2*calmP99, "its p99 is %.1f ms, and %.1f ms when all are well (at most twice that)", sickP99, calmP99)
	r.target(t.mostOpen <= defaultInFlight, "the hanging sink has at most %d calls open (its limit is %d)", t.mostOpen, defaultInFlight)
	r.target(pace <= 2, "the dead sink gets %.2f calls a second (at most 2), %d of the %d in the first %s", pace, early, calls, warmUp)
	r.target(grown <= filled*memoryScatter, "peak memory goes from %.0f to %.0f MiB once the buffers are full (at most %.2f times)", filled, grown, memoryScatter)
	r.target(recovered <= 30*time.Second, "both deliver %.1f s after recovering (at most 30), and have all %d events in order after %.1f s", recovered.Seconds(), written, caughtUp.Seconds())
	return nil
}

// auditQueue is audit for a FIFO queue.
func auditQueue(queue *fakesqs.Queue, events int) error {
	next, stored := map[string]int{}, queue.Stored()
	for _, entry := range stored {
		if !strings.HasPrefix(entry.Body, fmt.Sprintf(`{"v": %d,`, next[entry.Group])) {
			return fmt.Errorf("%s has %.12s out of place in group %s", queue.URL, entry.Body, entry.Group)
		}
		next[entry.Group]++
	}
	if len(stored) != events {
		return fmt.Errorf("%s has %d of %d events", queue.URL, len(stored), events)
	}
	return nil
}
