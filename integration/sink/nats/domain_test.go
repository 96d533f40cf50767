package nats_test

import (
	"net/url"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/natstest"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/sink/nats"
)

// hubAndLeaf are two JetStream domains. The stream is on the hub.
func hubAndLeaf(t *testing.T) (hub, leaf *natstest.Server) {
	port := testbed.FreePort()
	hub = natstest.Start(t, func(options *server.Options) {
		options.ServerName, options.JetStreamDomain = "hub", "hub"
		options.LeafNode = server.LeafNodeOpts{Host: "127.0.0.1", Port: port, AuthTimeout: 60}
	})
	hub.NewStream(jetstream.StreamConfig{})
	leaf = natstest.Start(t, func(options *server.Options) {
		options.ServerName, options.JetStreamDomain = "leaf", "leaf"
		options.LeafNode.Remotes = []*server.RemoteLeafOpts{{URLs: []*url.URL{{Scheme: "nats-leaf", Host: testbed.Loopback(port)}}}}
	})
	testkit.Eventually(t, "the leaf reaches the hub's stream", func() bool { return leaf.Reaches("events.all") && leaf.Reaches("$JS.hub.API.INFO") })
	return hub, leaf
}

func TestStreamInAnotherDomain(t *testing.T) {
	hub, leaf := hubAndLeaf(t)
	sinkdriver.ExpectNoConnection(t, newSink(t, leaf.URL, nats.Config{}), relay.Misconfigured, "set domain")
	sinkdriver.Connect(t, newSink(t, leaf.URL, nats.Config{Domain: "hub"})).Expect("accepted", sinkdriver.Events("a")...)
	if got := sinkdriver.IDs(testkit.Must(hub.Read())(t)); got != "e1" {
		t.Errorf("the hub has %q", got)
	}
}

func TestOutageOfTheStreamsDomainRejectsNothing(t *testing.T) {
	hub, leaf := hubAndLeaf(t)
	driver := sinkdriver.Connect(t, newSink(t, leaf.URL, nats.Config{Subject: "events.{event_type}", Domain: "hub"}))
	driver.Expect("accepted", sinkdriver.Events("a")...)
	hub.Stop()
	testkit.Eventually(t, "the leaf has lost the hub", func() bool { return !leaf.Reaches("events.all") })
	driver.Expect("retry", sinkdriver.Events("a")...)
}

func TestDomainIsOneToken(t *testing.T) {
	for _, domain := range []string{"a.b", "a b", "*", ">"} {
		if _, err := nats.New(nats.Config{URL: []string{"nats://127.0.0.1"}, Subject: "s", Domain: domain}); err == nil || !strings.HasPrefix(err.Error(), "domain: ") {
			t.Errorf("%q gave %v", domain, err)
		}
	}
}
