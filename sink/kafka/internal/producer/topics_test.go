package producer

import (
	"context"
	"crypto/tls"
	"net"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/sink/sinktest"
)

// withOptions changes what a route would tell the sink.
type withOptions struct {
	relay.Sink
	change []func(*relay.WriteOptions)
}

func (s withOptions) Connect(ctx context.Context, options relay.WriteOptions) (relay.Writer, error) {
	for _, change := range s.change {
		change(&options)
	}
	return s.Sink.Connect(ctx, options)
}

func connect(t *testing.T, change ...func(*relay.WriteOptions)) (*testbed.Kafka, *sinktest.Driver, *writer) {
	broker := testbed.Own(testbed.StartFakeKafka())(t)
	testkit.Check(t, broker.CreateTopic("events", 2))
	driver := sinktest.Connect(t, withOptions{&Sink{
		Brokers: []string{broker.Address}, Topic: testkit.Must(format.ParseTemplate("events"))(t), Format: testkit.Must(format.New(format.Keys{}, format.Kafka))(t), Codec: kgo.NoCompression(),
		TLS:  func() (*tls.Config, error) { return nil, nil },
		SASL: func(context.Context) ([]sasl.Mechanism, error) { return nil, nil },
	}, change})
	w, _ := driver.Writer.(*writer)
	return broker, driver, w
}

func TestChangedPartitionCountIsReported(t *testing.T) {
	broker, driver, w := connect(t)
	event := sinktest.Events("a")[0]
	w.routes["events"].stale.Store(true)
	driver.Expect("accepted", event)

	testkit.Check(t, broker.Admin(func(ctx context.Context, admin *kadm.Client) error {
		_, err := admin.CreatePartitions(ctx, 1, "events")
		return err
	}))
	w.routes["events"].stale.Store(true)
	if _, err := driver.Lane(t.Context(), event); relay.ResultOf(err).Outcome != relay.Broken || !driver.Warned("partitions_changed") {
		t.Errorf("got %v; warned: %v", err, driver.Warned("partitions_changed"))
	}
}

type notes map[string]string

func (n notes) Get(key string) string { return n[key] }

func (n notes) Set(_ context.Context, key, value string) error {
	n[key] = value
	return nil
}

func TestRunningRouteKeepsItsPartitionCount(t *testing.T) {
	broker, driver, w := connect(t, func(options *relay.WriteOptions) { options.Notes = notes{} })
	lanes := func() (lanes []relay.Lane) {
		for _, event := range sinktest.Events("a", "b", "c", "d", "e", "f") {
			lanes = append(lanes, testkit.Must(driver.Lane(t.Context(), event))(t))
		}
		return lanes
	}
	before := lanes()
	testkit.Check(t, broker.Admin(func(ctx context.Context, admin *kadm.Client) error {
		_, err := admin.CreatePartitions(ctx, 5, "events")
		return err
	}))
	w.routes["events"].stale.Store(true)
	if after := lanes(); !slices.Equal(before, after) || !driver.Warned("partitions_unused") {
		t.Errorf("%v became %v; warned: %v", before, after, driver.Warned("partitions_unused"))
	}
}

func TestNothingIsProducedOnceTheLeaseMayHaveEnded(t *testing.T) {
	var deposed atomic.Bool
	var refused atomic.Int64
	broker, driver, _ := connect(t, func(options *relay.WriteOptions) {
		options.Leading = func() bool { return !deposed.Load() || refused.Add(1) < 0 }
	})
	events := sinktest.Events("a", "a")
	driver.Expect("accepted", events[0])
	deposed.Store(true)
	results := make(chan []relay.Result)
	go func() { results <- driver.Call(events[1]) }()
	testkit.Eventually(t, "the client has tried twice", func() bool { return refused.Load() >= 2 })
	if got := sinktest.IDs(testkit.Must(broker.Read("events"))(t)); got != "e1" {
		t.Errorf("the topic has %s", got)
	}
	// The lease was only renewed late.
	deposed.Store(false)
	testkit.Check(t, (<-results)[0].Err)
}

func TestPartitionCountGoesStale(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var route topicRoute
		route.expire()
		if time.Sleep(partitionsMaxAge + time.Second); !route.stale.Load() {
			t.Error("it is trusted for ever")
		}
	})
}

func TestNothingIsSentOncePartOfACallFailsInTheClient(t *testing.T) {
	broker, driver, w := connect(t)
	events := sinktest.Events("a", "a", "a")
	driver.Expect("accepted", events[0])
	records := testkit.Must(new(recordSpace).build(t.Context(), relay.Lane{Destination: "events"}, events[1:], w.encoder))(t)
	records[0].Partition = 99
	if err := w.queue(t.Context(), &laneProgress{}, records); relay.ResultOf(err).Outcome != relay.Broken {
		t.Fatal(err)
	}
	if _, err := (gatedConn{gate: &w.gate}).Write(nil); err != net.ErrClosed { //nolint:errorlint // The gate's own error.
		t.Fatalf("a write gave %v", err)
	}
	w.Close()
	if got := sinktest.IDs(testkit.Must(broker.Read("events"))(t)); got != "e1" {
		t.Errorf("the topic has %s", got)
	}
}
