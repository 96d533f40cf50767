package kafka_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/sink/kafka"
)

// transactional is a writer with exactly_once.
type transactional struct {
	*sinkdriver.Driver
	relay.Transactor
	t *testing.T
}

// connectWithScope tries again as a route would, since a coordinator may be moving.
func connectWithScope(t *testing.T, config kafka.Config, scope string) transactional {
	t.Helper()
	config.ExactlyOnce = true
	sink := testkit.Must(kafka.New(config))(t)
	var driver *sinkdriver.Driver
	testkit.Check(t, testkit.Until(func() (err error) {
		driver, err = sinkdriver.TryConnect(t, sink, scope)
		return err
	}))
	driver.Timeout = 30 * time.Second
	return transactional{driver, driver.Features().Transactor, t}
}

// prepare sends each event in a call of its own, and returns the transaction's token.
func (w transactional) prepare(events ...*relay.Event) string {
	w.t.Helper()
	for _, event := range events {
		w.Expect("accepted", event)
	}
	return testkit.Must(w.Prepare(w.t.Context()))(w.t)
}

func (w transactional) commit(events ...*relay.Event) {
	w.t.Helper()
	w.prepare(events...)
	testkit.Check(w.t, w.Commit(w.t.Context()))
}

// expectFenced has a deadline because the client keeps asking while the id is blocked.
func (w transactional) expectFenced() {
	w.t.Helper()
	ctx, cancel := context.WithTimeout(w.t.Context(), time.Second)
	defer cancel()
	err := w.Commit(ctx)
	if err == nil {
		w.t.Fatal("a fenced writer committed")
	}
	w.t.Log("the fenced writer's commit gave:", err)
}

func (w transactional) expectFate(token string, want bool) {
	w.t.Helper()
	if got := testkit.Must(w.Committed(w.t.Context(), token))(w.t); got != want {
		w.t.Fatalf("Committed gave %t", got)
	}
}

func (w transactional) probe(topic string) error {
	ctx, cancel := context.WithTimeout(w.t.Context(), 3*time.Second)
	defer cancel()
	return w.Features().Probe(ctx, relay.Lane{Destination: topic})
}

// awaitProbe waits until the probe of the topic's first partition fails with the text, or passes if the text is empty.
func (w transactional) awaitProbe(topic, text string) {
	w.t.Helper()
	var last error
	defer func() { w.t.Log("the last probe gave:", last) }()
	testkit.Eventually(w.t, "the probe of "+topic+" says "+text, func() bool {
		last = w.probe(topic)
		return last == nil && text == "" || last != nil && text != "" && strings.Contains(last.Error(), text)
	})
}

func expectState(t *testing.T, broker *testbed.Kafka, id, want string) {
	t.Helper()
	testkit.Check(t, broker.Admin(func(ctx context.Context, admin *kadm.Client) error {
		found, err := admin.DescribeTransactions(ctx, id)
		if err == nil && found[id].State != want {
			t.Errorf("the id %s is in the state %q, want %s", id, found[id].State, want)
		}
		return err
	}))
}

// eventsFor makes one event for each topic named, for a sink whose topic is the aggregate type.
func eventsFor(topics ...string) []*relay.Event {
	events := sinkdriver.Events(make([]string, len(topics))...)
	for i, event := range events {
		event.AggregateType = topics[i]
	}
	return events
}

// The subtests share one cluster, which takes long to start.
func TestOneBrokerOfThreeIsDown(t *testing.T) {
	cluster := testbed.Own(testbed.StartKafkaCluster(1))(t)
	for topic, replicas := range map[string][]int32{"healthy": {0, 1, 2}, "offline": {2}, "offline2": {2}, "short": {1, 2}, "reachable": {0, 1, 2}} {
		testkit.Check(t, cluster.CreateTopicOn(topic, replicas))
	}
	t.Run("only relay cannot reach it", func(t *testing.T) { testSilentBroker(t, cluster) })
	t.Run("it crashes", func(t *testing.T) { testCrashedBroker(t, cluster) })
}

// The cluster goes on listing the broker, and it is the first seed.
func testSilentBroker(t *testing.T, cluster *testbed.KafkaCluster) {
	network := cluster.Networks[0]
	network[2].Set(testbed.Silent)
	config := kafka.Config{Brokers: []string{testbed.Loopback(network[2].Port), testbed.Loopback(network[0].Port)}, Topic: "reachable"}
	sink := testkit.Must(kafka.New(config))(t)
	// Each writer takes the brokers in a random order.
	for _, event := range sinkdriver.Events("a", "a", "a") {
		const timeout = 4 * time.Second
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		writer := testkit.Must(sink.Connect(ctx, relay.WriteOptions{Calls: 1, Timeout: timeout, Warn: func(string, string) {}}))(t)
		cancel()
		ctx, cancel = context.WithTimeout(t.Context(), timeout)
		testkit.Check(t, writer.Publish(ctx, relay.Lane{Destination: "reachable"}, []*relay.Event{event})[0].Err)
		cancel()
		writer.Close()
	}

	network[2].Set(testbed.Healthy)
	writer := connectWithScope(t, config, "silent")
	testkit.Check(t, writer.probe("offline"))
	network[2].Set(testbed.Silent)
	writer.awaitProbe("offline", "its leader, broker 2, does not serve it")
	for range 4 {
		testkit.Check(t, writer.probe("reachable"))
	}
}

// Each scope stands for a route whose transaction is open when the broker crashes.
func testCrashedBroker(t *testing.T, cluster *testbed.KafkaCluster) {
	survivor := cluster.Brokers[0]
	config := kafka.Config{Brokers: []string{cluster.Brokers[2].Address, survivor.Address}, Topic: "{aggregate_type}"}
	e := append([]*relay.Event{nil}, eventsFor("healthy", "offline", "short", "healthy", "offline", "healthy", "short", "offline2",
		"healthy", "healthy", "offline", "short")...)
	committing, offline, short := connectWithScope(t, config, "commit"), connectWithScope(t, config, "offline"), connectWithScope(t, config, "short")
	restarted := connectWithScope(t, config, "restart")
	committedToken, offlineToken, shortToken := committing.prepare(e[1:4]...), offline.prepare(e[4:6]...), short.prepare(e[6:8]...)
	restarted.prepare(e[8])
	testkit.Check(t, testkit.Until(cluster.InSync))

	cluster.Brokers[2].Crash()
	committing.awaitProbe("offline", "it has no leader")
	committing.awaitProbe("short", "1 of its replicas are in sync, and min.insync.replicas is 2")
	committing.awaitProbe("healthy", "")
	testkit.Check(t, committing.Commit(t.Context())) // The probes left the transaction alone.

	afterCommit, afterOffline, afterShort := connectWithScope(t, config, "commit"), connectWithScope(t, config, "offline"), connectWithScope(t, config, "short")
	connectWithScope(t, config, "restart").Close()
	offline.expectFenced()
	short.expectFenced()
	afterCommit.expectFate(committedToken, true)
	afterOffline.expectFate(offlineToken, false)
	afterShort.expectFate(shortToken, false)
	expectState(t, survivor, "relay--commit", "PrepareCommit")
	expectState(t, survivor, "relay--short", "PrepareAbort")

	// Neither partition that is down gets into a transaction, so the second id stays free for a second successor.
	afterShort.Expect("retry", e[11])
	afterShort.Expect("retry", e[12])
	token := afterShort.prepare(e[9])
	last := connectWithScope(t, config, "short")
	afterShort.expectFenced()
	last.expectFate(token, false)
	last.commit(e[10])
	expectLog := func(name, ids string) {
		t.Helper()
		(&topic{t, survivor, kafka.Config{Topic: name}}).expectLog(ids)
	}
	expectLog("healthy", "e1 e10")

	testkit.Check(t, cluster.Brokers[2].Start())
	afterOffline.awaitProbe("offline", "")
	afterOffline.commit(e[5])
	expectLog("offline", "e2 e5")
	last.awaitProbe("short", "")
	last.commit(e[7])
	expectLog("short", "e3 e7")

	// This route had no writer when the partition came back. It returns to its first id.
	last.awaitProbe("offline2", "")
	again := connectWithScope(t, config, "restart")
	again.prepare(e[8])
	expectState(t, survivor, "relay--restart", "Ongoing")
	testkit.Check(t, again.Commit(t.Context()))
	expectLog("offline2", "e8")
}
