package producer

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/testkit"
)

// connected is a writer of the topic "events", which has two partitions.
type connected struct {
	*writer
	t        *testing.T
	broker   *stubBroker
	warnings sync.Map
}

func connect(t *testing.T, options relay.WriteOptions) *connected {
	c := &connected{t: t, broker: startStubBroker(t, 2)}
	sink := &Sink{
		Seeds:  []string{c.broker.address.String()},
		Topic:  testkit.Must(format.ParseTemplate("events"))(t),
		Format: testkit.Must(format.New(format.Keys{}, format.Kafka))(t),
		Codec:  kgo.NoCompression(),
		TLS:    func() (*tls.Config, error) { return nil, nil },
		SASL:   func(context.Context) ([]sasl.Mechanism, error) { return nil, nil },
	}
	options.Timeout = 20 * time.Second
	options.Warn = func(kind, message string) { c.warnings.Store(kind, message) }
	c.writer, _ = testkit.Must(sink.Connect(t.Context(), options))(t).(*writer)
	t.Cleanup(c.Close)
	return c
}

func (c *connected) warned(kind string) bool {
	_, warned := c.warnings.Load(kind)
	return warned
}

func (c *connected) send(event *relay.Event) error {
	ctx, cancel := context.WithTimeout(c.t.Context(), testkit.Patience)
	defer cancel()
	lane, err := c.Lane(ctx, event)
	if err != nil {
		return err
	}
	return c.Publish(ctx, lane, []*relay.Event{event})[0].Err
}

func eventsOf(aggregates ...string) (events []*relay.Event) {
	for i, aggregate := range aggregates {
		events = append(events, &relay.Event{ID: fmt.Sprint("e", i+1), AggregateID: aggregate})
	}
	return events
}

func TestChangedPartitionCountIsReported(t *testing.T) {
	w, event := connect(t, relay.WriteOptions{}), eventsOf("a")[0]
	w.topics["events"].stale.Store(true)
	testkit.Check(t, w.send(event))

	w.broker.partitions.Add(1)
	w.topics["events"].stale.Store(true)
	if _, err := w.Lane(t.Context(), event); relay.ResultOf(err).Outcome != relay.Broken || !w.warned("partitions_changed") {
		t.Errorf("got %v; warned: %v", err, w.warned("partitions_changed"))
	}
}

type notes map[string]string

func (n notes) Get(key string) string { return n[key] }

func (n notes) Set(_ context.Context, key, value string) error {
	n[key] = value
	return nil
}

func TestRunningRouteKeepsItsPartitionCount(t *testing.T) {
	w := connect(t, relay.WriteOptions{Notes: notes{}})
	lanes := func() (lanes []relay.Lane) {
		for _, event := range eventsOf("a", "b", "c", "d", "e", "f") {
			lanes = append(lanes, testkit.Must(w.Lane(t.Context(), event))(t))
		}
		return lanes
	}
	before := lanes()
	w.broker.partitions.Add(5)
	w.topics["events"].stale.Store(true)
	if after := lanes(); !slices.Equal(before, after) || !w.warned("partitions_unused") {
		t.Errorf("%v became %v; warned: %v", before, after, w.warned("partitions_unused"))
	}
}

func TestNothingIsProducedOnceTheLeaseMayHaveEnded(t *testing.T) {
	var deposed atomic.Bool
	var refused atomic.Int64
	w := connect(t, relay.WriteOptions{Leading: func() bool { return !deposed.Load() || refused.Add(1) < 0 }})
	events := eventsOf("a", "a")
	testkit.Check(t, w.send(events[0]))
	deposed.Store(true)
	result := make(chan error)
	go func() { result <- w.send(events[1]) }()
	testkit.Eventually(t, "the client has tried twice", func() bool { return refused.Load() >= 2 })
	if got := w.broker.stored(); got != "e1" {
		t.Errorf("the topic has %s", got)
	}
	// The lease was only renewed late.
	deposed.Store(false)
	testkit.Check(t, <-result)
}

func TestPartitionCountGoesStale(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var route topicState
		route.markFresh()
		if time.Sleep(partitionsMaxAge + time.Second); !route.stale.Load() {
			t.Error("it is trusted for ever")
		}
	})
}

func TestNothingIsSentOncePartOfACallFailsInTheClient(t *testing.T) {
	w, events := connect(t, relay.WriteOptions{}), eventsOf("a", "a", "a")
	testkit.Check(t, w.send(events[0]))
	records := testkit.Must(new(recordSpace).build(t.Context(), relay.Lane{Destination: "events"}, events[1:], w.encoder))(t)
	records[0].Partition = 99
	if _, err := w.queue(t.Context(), records); relay.ResultOf(err).Outcome != relay.Broken {
		t.Fatal(err)
	}
	if _, err := (gatedConn{gate: &w.gate}).Write(nil); err != net.ErrClosed { //nolint:errorlint // The gate's own error.
		t.Fatalf("a write gave %v", err)
	}
	w.Close()
	if got := w.broker.stored(); got != "e1" {
		t.Errorf("the topic has %s", got)
	}
}
