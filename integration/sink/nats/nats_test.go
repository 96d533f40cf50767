package nats_test

import (
	"cmp"
	"fmt"
	"strings"
	"testing"

	"github.com/relay/relay/format"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/cloudtest"
	"github.com/relay/relay/integration/testbed/natstest"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/sink/nats"
	"github.com/relay/relay/sink/sinktest"
)

func newSink(t *testing.T, url string, config nats.Config) relay.Sink {
	config.URL, config.Subject = []string{url}, cmp.Or(config.Subject, "events.all")
	return testkit.Must(nats.New(config))(t)
}

func connect(t *testing.T, config nats.Config, settings jetstream.StreamConfig) (*natstest.Server, jetstream.Stream, *sinkdriver.Driver) {
	server := natstest.Start(t, nil)
	stream := server.NewStream(settings)
	return server, stream, sinkdriver.Connect(t, newSink(t, server.URL, config))
}

func subject(t *testing.T) sinktest.Subject {
	server := natstest.Start(t, nil)
	server.NewStream(jetstream.StreamConfig{})
	proxy := testbed.Own(testbed.StartProxy(server.Port))(t)
	return sinktest.Subject{Sink: newSink(t, "nats://"+testbed.Loopback(proxy.Port), nats.Config{}), Read: sinkdriver.Reader(server.Read), Hang: proxy.Hang, TooLarge: 1 << 20, Deduplicates: true}
}

func TestConformance(t *testing.T) { sinkdriver.Conformance(t, subject) }

func TestDeduplicationDropsRetriesButNotReplays(t *testing.T) {
	sinkdriver.ExpectScopedDeduplication(t, subject(t))
}

func TestWritersHeadersCommandNothing(t *testing.T) {
	server, _, driver := connect(t, nats.Config{}, jetstream.StreamConfig{AllowRollup: true})
	events := sinkdriver.Events("a", "b", "c")
	for _, event := range events {
		event.Headers = []relay.Header{
			{Name: "Nats-Msg-Id", Value: "same"}, {Name: "Nats-Rollup", Value: "all"}, {Name: "Nats-Expected-Stream", Value: "other"}, {Name: "Status", Value: "404"},
			{Name: "note", Value: "x\r\nNats-Rollup: all"}, {Name: "memo", Value: "Nats-Msg-Id: same"}, {Name: "traceparent", Value: "00-ab-cd-01"},
		}
		driver.Expect("accepted", event)
		driver.Expect("accepted", event)
	}
	messages, first := testkit.Must(server.Read())(t), testkit.Must(server.Stored())(t)[0].Header
	if sinkdriver.IDs(messages) != "e1 e2 e3" || messages[0].Headers["Nats-Rollup"] != "all" || first.Get("Status") != "" || first.Get("traceparent") != "00-ab-cd-01" {
		t.Errorf("%q arrived, the first with %q", sinkdriver.IDs(messages), first)
	}
}

func TestEventsChooseOnlyPlainSubjects(t *testing.T) {
	server, _, driver := connect(t, nats.Config{Subject: "{aggregate_type}.{event_type}"}, jetstream.StreamConfig{})
	event := func(first, rest string) *relay.Event {
		return &relay.Event{ID: rest, AggregateType: first, Type: rest}
	}
	driver.Expect("accepted", event("events", "order.créé"))
	if got := testkit.Must(server.Stored())(t)[0].Subject; got != "events.order.créé" {
		t.Error(got)
	}
	bad := []*relay.Event{event("$JS", "API.STREAM.PURGE.events"), event("_INBOX", "x"), event("", "x")}
	for _, rest := range []string{"", "*", ">", "a..b", "a b", "a\r\nPUB", "\xff", strings.Repeat("x", 1024)} {
		bad = append(bad, event("events", rest))
	}
	for _, each := range bad {
		_, err := driver.Lane(t.Context(), each)
		sinkdriver.ExpectError(t, err, relay.Rejected, "its subject would be")
	}
	sinkdriver.ExpectError(t, driver.Call(event("other", "x"))[0].Err, relay.Rejected, "no stream listens")
}

func TestSubjectsPastTheLimitShareALane(t *testing.T) {
	server, _, driver := connect(t, nats.Config{Subject: "{aggregate_type}.{event_type}"}, jetstream.StreamConfig{})
	lanes := map[relay.Lane]bool{}
	for i := range 10_100 {
		lanes[testkit.Must(driver.Lane(t.Context(), &relay.Event{AggregateType: "events", Type: fmt.Sprint(i)}))(t)] = true
	}
	events := sinkdriver.Events("a", "b", "c")
	events[0].AggregateType, events[2].AggregateType, events[2].Type = "events", "events", "Cancelled"
	driver.Expect("accepted rejected accepted", events...)
	subjects := map[string]string{}
	for _, stored := range testkit.Must(server.Stored())(t) {
		subjects[stored.Header.Get("id")] = stored.Subject
	}
	if got := fmt.Sprint(subjects); len(lanes) != 10_001 || got != "map[e1:events.Booked e3:events.Cancelled]" {
		t.Errorf("%d lanes; stored %s", len(lanes), got)
	}
	_, _, err := driver.Reread(events[0])
	sinkdriver.ExpectError(t, err, relay.Misconfigured, "over 10000 subjects")
}

func TestCloudEventsAreReadByTheSDK(t *testing.T) {
	for _, mode := range []string{"", "structured"} {
		server, _, driver := connect(t, nats.Config{Keys: format.Keys{Format: "cloudevents", CloudEvents: format.CloudEvents{Mode: mode}}}, jetstream.StreamConfig{})
		cases := cloudtest.Cases()
		for _, each := range cases {
			driver.Expect("accepted", each.Event)
		}
		stored := testkit.Must(server.Stored())(t)
		for i, each := range cases {
			// This binding has an attribute for what HTTP's reader takes from content-type.
			message := cloudtest.PercentDecoded(t, stored[i].Header, stored[i].Data)
			if mode == "" {
				message.Headers["content-type"] = message.Headers["ce-datacontenttype"]
				delete(message.Headers, "ce-datacontenttype")
			}
			each.Check(t, cmp.Or(mode, "binary"), "ce-", message)
		}
	}
}

func TestBadSettings(t *testing.T) {
	const secret = sinkdriver.Secret
	local := []string{"nats://127.0.0.1"}
	urls := []nats.Config{{Subject: "s"}, {Subject: "s", URL: []string{local[0], "ws://127.0.0.1"}}}
	for _, bad := range []string{secret, "http://" + secret + "@127.0.0.1", "nats://u:" + secret + "/x@127.0.0.1", "nats://u:1/" + secret + "@127.0.0.1", "nats://u:%" + secret + "@127.0.0.1", "nats://127.0.0.1:99999"} {
		urls = append(urls, nats.Config{Subject: "s", URL: []string{bad}})
	}
	sinkdriver.ExpectBadKeys(t, nats.New, map[string][]nats.Config{
		"url":              urls,
		"subject":          {{URL: local}, {URL: local, Subject: "events.>"}, {URL: local, Subject: "{event_type}."}, {URL: local, Subject: "{type}"}, {URL: local, Subject: "$JS.{event_type}"}},
		"credentials_file": {{URL: local, Subject: "s", CredentialsFile: secret}},
		"tls.cert_file":    {{URL: local, Subject: "s", TLS: &nats.TLS{CertFile: secret}}},
		"format":           {{URL: local, Subject: "s", Keys: format.Keys{Format: "xml"}}},
	})
}
