package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakesqs"
	"github.com/relay/relay/integration/testbed/flights"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/testkit"
)

const (
	changesTopic  = "flights.changes"
	refusedFlight = "RL107"
)

const showConfig = `listen: %[1]s
pipelines:
  bookings:
    source: {type: postgres-poll, url: %[2]q, table: outbox, retention: 5m}
    sinks:
      events: {type: kafka, brokers: [%[3]q], topic: %[4]s}
      payments: {type: sqs, queue_url: %[6]q, endpoint: %[7]q, limits: {buffer: 4MiB}, backoff: {max: 1s}}
      loyalty: {type: sqs, queue_url: %[8]q, endpoint: %[9]q, limits: {in_flight: 8}, parked: {retry_every: %[10]s}}
  inventory:
    source: {type: postgres-wal, url: %[2]q, capture: changes, tables: [flights]}
    sinks:
      search: {type: kafka, brokers: [%[3]q], topic: %[5]s}
`

// show keeps relay running, and breaks and heals its sinks in turn.
type show struct {
	beat time.Duration
	port int

	database          string
	broker            *testbed.Kafka
	payments, loyalty *fakesqs.Queue
}

// run returns when ctx ends, or on a failure.
func (s *show) run(ctx context.Context, d *demo, server *testbed.Postgres, broker *testbed.Kafka) error {
	testkit.IsolateAWS()
	// In the audit's database, that route would keep the outbox from being pruned.
	name, err := server.CreateDatabase()
	if err != nil {
		return err
	}
	s.database, s.broker = server.URL(name), broker
	if s.payments, err = fakesqs.Start("payments.fifo", healthy); err != nil {
		return err
	}
	defer s.payments.Close()
	if s.loyalty, err = fakesqs.Start("loyalty.fifo", healthy); err != nil {
		return err
	}
	defer s.loyalty.Close()
	if err := s.prepare(d); err != nil {
		return err
	}
	relay, err := testbed.StartCommand(d.dir, d.binary, "run")
	if err != nil {
		return err
	}
	defer relay.Stop(syscall.SIGKILL) // Its database is about to go too.
	if err := relay.Await(func() error { _, _, err := testbed.Get(s.port, "/healthz"); return err }); err != nil {
		return err
	}
	app, err := flights.Start(s.database, 60*time.Millisecond)
	if err != nil {
		return err
	}
	defer app.Close()
	app.Skewed.Store(true)
	step("The status page is at http://%s/ until Ctrl-C", testbed.Loopback(s.port))
	fmt.Printf("    To run the commands that it gives, open another terminal and run: . %s\n\n", filepath.Join(d.dir, "env"))
	for s.play(ctx) {
		if relay.Exited() {
			return errors.New("relay has stopped:\n" + relay.Log())
		}
		if err := s.forget(); err != nil {
			return err
		}
	}
	return nil
}

// prepare writes a config, and what a shell needs to use it.
func (s *show) prepare(d *demo) error {
	if listener, err := net.Listen("tcp", testbed.Loopback(s.port)); err == nil {
		_ = listener.Close()
	} else {
		s.port = testbed.FreePort()
	}
	config := fmt.Sprintf(showConfig, testbed.Loopback(s.port), s.database, s.broker.Address, topic, changesTopic,
		s.payments.URL, s.payments.Endpoint, s.loyalty.URL, s.loyalty.Endpoint, s.beat)
	shell := fmt.Sprintf("cd %q\nexport PATH=%q:\"$PATH\"\n", d.dir, filepath.Dir(d.binary))
	for _, variable := range os.Environ() {
		if strings.HasPrefix(variable, "AWS_") { // Only the testbed's dummies are left.
			shell += "export " + variable + "\n"
		}
	}
	err := errors.Join(
		os.WriteFile(filepath.Join(d.dir, "relay.yaml"), []byte(config), 0o600), os.WriteFile(filepath.Join(d.dir, "env"), []byte(shell), 0o600),
		s.broker.CreateTopic(changesTopic, 3), flights.CreateTables(s.database))
	if err != nil {
		return err
	}
	d.flags = nil
	return d.relayToEnd("init")
}

// healthy takes about as long over a call as SQS does.
var healthy = fakesqs.Behaviour{OnRequest: func(r *http.Request, _ []fakesqs.Entry) fakesqs.Fault {
	backoff.Sleep(r.Context(), 5*time.Millisecond+rand.N(15*time.Millisecond))
	return fakesqs.Fault{}
}}

var refusing = fakesqs.Behaviour{OnRequest: healthy.OnRequest, OnEntry: func(entry fakesqs.Entry) fakesqs.Fault {
	if entry.Group == refusedFlight {
		return fakesqs.Fault{Code: "InvalidMessageContents", Message: "The message has characters that are not allowed.", Status: http.StatusBadRequest}
	}
	return fakesqs.Fault{}
}}

// play goes through the faults once, and reports false if ctx ends first.
func (s *show) play(ctx context.Context) bool {
	for _, scene := range []struct {
		after     time.Duration // in beats
		queue     *fakesqs.Queue
		behaviour fakesqs.Behaviour
		caption   string
	}{
		{2, s.loyalty, refusing, "The loyalty queue refuses flight " + refusedFlight + ", so its events are parked. Other flights go on."},
		{2, s.payments, fakesqs.Behaviour{OnRequest: fakesqs.Unavailable}, "The payments queue goes down, so its breaker opens. Other routes go on."},
		{4, s.payments, healthy, "The payments queue is back, and its route catches up."},
		{2, s.loyalty, healthy, "The loyalty queue takes " + refusedFlight + " again, and the next retry delivers its events in order."},
	} {
		if !backoff.Sleep(ctx, scene.after*s.beat) {
			return false
		}
		scene.queue.Behave(scene.behaviour)
		fmt.Printf("    %s  %s\n", time.Now().Format(time.TimeOnly), scene.caption)
	}
	return backoff.Sleep(ctx, 2*s.beat)
}

// forget empties the sinks, which are in this process's memory, so that the show can be left running.
func (s *show) forget() error {
	s.payments.Purge()
	s.loyalty.Purge()
	return errors.Join(testbed.Exec(s.database, "DELETE FROM bookings"), s.broker.Admin(func(ctx context.Context, admin *kadm.Client) error {
		ends, err := admin.ListEndOffsets(ctx, topic, changesTopic)
		if err == nil {
			_, err = admin.DeleteRecords(ctx, ends.Offsets())
		}
		return err
	}))
}
