package nats_test

import (
	"bytes"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/relay/relay/format"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/sink/nats"
)

func TestRereadFindsOneSubjectInEveryFormat(t *testing.T) {
	for _, config := range []nats.Config{{}, {Keys: format.Keys{Format: "envelope"}}, {Keys: format.Keys{Format: "cloudevents"}}, {Keys: format.Keys{Format: "cloudevents", CloudEvents: format.CloudEvents{Mode: "structured"}}}} {
		config.Subject = "events.{event_type}"
		server, stream, driver := connect(t, config, jetstream.StreamConfig{})
		events := sinkdriver.Events("a", "b", "c", "d")
		events[0].ID, events[1].Type, events[2].Replay, events[3].Type = " e1%", "Other", "r1", "Unsent"
		for _, event := range events[:3] {
			driver.Expect("accepted", event)
		}
		testkit.Must(server.Client().Publish(t.Context(), "events.Booked", []byte("not relay's")))(t)
		receipts, coverage, err := driver.Reread(events[0])
		if got := sinkdriver.ReceiptIDs(receipts); err != nil || got != " e1% e3* ?" || len(coverage.Since) > 0 || coverage.Compacted != "" {
			t.Fatalf("%+v: %q, %+v, %v", config, got, coverage, err)
		}
		if got := receipts[1]; !got.Written.Equal(events[2].Time) || got.Log != "events.Booked" || got.Offset != "3" {
			t.Errorf("%+v", got)
		}
		if receipts, _, err := driver.Reread(events[3]); len(receipts) > 0 || err != nil {
			t.Error(receipts, err)
		}
		if state := testkit.Must(stream.Info(t.Context()))(t).State; state.Msgs != 4 || state.Consumers != 0 {
			t.Errorf("rereading left %+v", state)
		}
	}
}

func TestRereadEndsWhereTheStreamDidAtItsStart(t *testing.T) {
	_, _, driver := connect(t, nats.Config{Keys: format.Keys{Format: "envelope"}}, jetstream.StreamConfig{})
	const stored = 40 // More than one fetch holds.
	events := sinkdriver.Events(make([]string, 2*stored)...)
	for _, event := range events[:stored] {
		event.Payload = fmt.Appendf(nil, "%q", bytes.Repeat([]byte("x"), 300_000))
		driver.Expect("accepted", event)
	}
	visited, rereader := 0, driver.Features()
	_, err := rereader.Reread(t.Context(), "events.all", func(receipt relay.Receipt) error {
		if receipt.ID != events[visited].ID {
			return fmt.Errorf("%s came in place of %s", receipt.ID, events[visited].ID)
		}
		driver.Expect("accepted", events[stored+visited])
		visited++
		return nil
	})
	if err != nil || visited != stored {
		t.Error(visited, err)
	}
	enough := errors.New("enough")
	if _, err := rereader.Reread(t.Context(), "events.all", func(relay.Receipt) error { return enough }); !errors.Is(err, enough) {
		t.Error(err)
	}
}

func TestRereadExcusesOnlyTheStreamsOwnLimits(t *testing.T) {
	events, lane := sinkdriver.Events("a", "b", "c"), relay.Lane{Destination: "events.all"}
	reread := func(settings jetstream.StreamConfig, purge bool) (string, relay.Coverage, jetstream.StreamState) {
		_, stream, driver := connect(t, nats.Config{}, settings)
		for _, event := range events {
			driver.Expect("accepted", event)
		}
		if purge {
			testkit.Check(t, stream.Purge(t.Context(), jetstream.WithPurgeKeep(2)))
		}
		receipts, coverage, err := driver.Reread(events[0])
		testkit.Check(t, err)
		return sinkdriver.ReceiptIDs(receipts), coverage, testkit.Must(stream.Info(t.Context()))(t).State
	}
	if got, coverage, state := reread(jetstream.StreamConfig{MaxMsgs: 2}, false); got != "e2 e3" || !coverage.Since[lane].Equal(state.FirstTime) {
		t.Error("by count:", got, coverage)
	}
	if got, coverage, _ := reread(jetstream.StreamConfig{MaxMsgsPerSubject: 1}, false); got != "e3" || coverage.Compacted == "" {
		t.Error("by subject:", got, coverage)
	}
	if got, coverage, _ := reread(jetstream.StreamConfig{MaxAge: time.Hour}, true); got != "e2 e3" || time.Since(coverage.Since[lane]).Round(10*time.Minute) != time.Hour {
		t.Error("by age:", got, coverage)
	}
	for _, settings := range []jetstream.StreamConfig{{}, {MaxMsgs: 100, MaxBytes: 1 << 30}} {
		if got, coverage, _ := reread(settings, true); got != "e2 e3" || len(coverage.Since) > 0 {
			t.Error("purged:", got, coverage)
		}
	}
}

func TestRereadTakesNothingFromAWorkQueue(t *testing.T) {
	server, _, driver := connect(t, nats.Config{}, jetstream.StreamConfig{Retention: jetstream.WorkQueuePolicy})
	events := sinkdriver.Events("a")
	driver.Expect("accepted", events...)
	_, _, err := driver.Reread(events[0])
	if sinkdriver.ExpectError(t, err, relay.Retry, "cannot be audited"); len(testkit.Must(server.Read())(t)) != 1 {
		t.Error("the message is gone")
	}
}
