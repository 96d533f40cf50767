package nats_test

import (
	"strings"
	"testing"

	natsserver "github.com/nats-io/nats-server/v2/server"
	client "github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/natstest"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/sink/nats"
)

func addConsumer(t *testing.T, stream jetstream.Stream, name string, filters ...string) {
	t.Helper()
	testkit.Must(stream.CreateOrUpdateConsumer(t.Context(), jetstream.ConsumerConfig{Durable: name, FilterSubjects: filters}))(t)
}

func expectKept(t *testing.T, stream jetstream.Stream, want uint64) {
	t.Helper()
	if got := testkit.Must(stream.Info(t.Context()))(t).State.Msgs; got != want {
		t.Fatalf("the stream has %d messages, want %d", got, want)
	}
}

func TestInterestStreamGetsNoEventThatItWouldDrop(t *testing.T) {
	for name, test := range map[string]struct {
		subject, filter string
		transform       *jetstream.SubjectTransformConfig
		outcome         relay.Outcome
	}{
		"fixed":     {"events.all", "events.all", nil, relay.Misconfigured},
		"templated": {"events.{event_type}", "*.Booked", nil, relay.Rejected},
		"transform": {"events.all", "kept.all", &jetstream.SubjectTransformConfig{Source: "events.*", Destination: "kept.{{wildcard(1)}}"}, relay.Misconfigured},
	} {
		t.Run(name, func(t *testing.T) {
			_, stream, driver := connect(t, nats.Config{Subject: test.subject}, jetstream.StreamConfig{Retention: jetstream.InterestPolicy, SubjectTransform: test.transform})
			events := sinkdriver.Events("a", "b", "c")
			expectWait := func(event *relay.Event) {
				t.Helper()
				sinkdriver.ExpectError(t, driver.Call(event)[0].Err, test.outcome, "no consumer for this subject")
			}
			expectWait(events[0])
			addConsumer(t, stream, "other", "events.other", "kept.other")
			expectWait(events[0])
			addConsumer(t, stream, "reader", test.filter)
			driver.Expect("accepted", events[0])
			driver.Expect("accepted", events[1])
			expectKept(t, stream, 2)

			testkit.Check(t, stream.DeleteConsumer(t.Context(), "reader"))
			expectWait(events[2])
			testkit.Check(t, stream.Purge(t.Context()))
			testkit.Must(stream.CreatePushConsumer(t.Context(), jetstream.ConsumerConfig{Durable: "pushed", DeliverSubject: "pushed", FilterSubject: test.filter}))(t)
			driver.Expect("accepted", events[2])
			driver.Expect("accepted", events[2])
			expectKept(t, stream, 1)
		})
	}
}

func TestUserWhoMayNotReadConsumersWaitsForTheFirstOne(t *testing.T) {
	allowed := &natsserver.SubjectPermission{Allow: []string{"events.>", "$JS.API.INFO", "$JS.API.STREAM.NAMES", "$JS.API.STREAM.INFO.*"}}
	server := natstest.Start(t, func(options *natsserver.Options) {
		options.Users = []*natsserver.User{{Username: "admin", Password: "p"}, {Username: "narrow", Password: "p", Permissions: &natsserver.Permissions{Publish: allowed}}}
	})
	stream := server.NewStream(jetstream.StreamConfig{Retention: jetstream.InterestPolicy}, client.UserInfo("admin", "p"))
	driver, events := sinkdriver.Connect(t, newSink(t, "nats://narrow:p@"+testbed.Loopback(server.Port), nats.Config{})), sinkdriver.Events("a")
	driver.Expect("misconfigured", events...)
	addConsumer(t, stream, "reader")
	driver.Expect("accepted", events...)
	expectKept(t, stream, 1)
	if !driver.Warned("unknown_stream_settings") {
		t.Error("no warning")
	}
}

func TestRereadNamesEachMissingPermission(t *testing.T) {
	for _, denied := range []string{"$JS.API.STREAM.INFO.events", "$JS.API.CONSUMER.CREATE.events.>", "$JS.API.CONSUMER.MSG.NEXT.events.>"} {
		permissions := &natsserver.Permissions{Publish: &natsserver.SubjectPermission{Deny: []string{denied}}}
		server := natstest.Start(t, func(options *natsserver.Options) {
			options.Users = []*natsserver.User{{Username: "admin", Password: "p"}, {Username: "narrow", Password: "p", Permissions: permissions}}
		})
		server.NewStream(jetstream.StreamConfig{}, client.UserInfo("admin", "p"))
		driver := sinkdriver.Connect(t, newSink(t, "nats://narrow:p@"+testbed.Loopback(server.Port), nats.Config{}))
		events := sinkdriver.Events("a")
		driver.Expect("accepted", events...)
		_, _, err := driver.Reread(events[0])
		sinkdriver.ExpectError(t, err, relay.Misconfigured, "API at "+strings.TrimSuffix(denied, ">"))
	}
}
