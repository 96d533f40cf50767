package integration

import (
	"fmt"
	"maps"
	"strings"
	"syscall"
	"testing"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

// compactedTopic is a real topic. Its last record of each key is the one that compaction keeps.
type compactedTopic struct {
	t      *testing.T
	broker *testbed.Kafka
	name   string
}

func newCompactedTopic(t *testing.T, name string) compactedTopic {
	broker := testbed.SharedKafka(t)
	testkit.Check(t, broker.CreateTopic(name, 1, "cleanup.policy=compact"))
	return compactedTopic{t, broker, name}
}

// expectLast takes the names that were given to insert.
func (c compactedTopic) expectLast(names ...string) {
	c.t.Helper()
	got, want := map[string]string{}, map[string]string{}
	testkit.Check(c.t, c.broker.Scan(c.name, func(record *kgo.Record) {
		for _, header := range record.Headers {
			if header.Key == "event_type" {
				got[string(record.Key)] = string(header.Value)
			}
		}
	}))
	for _, name := range names {
		want[name[:1]] = name
	}
	if !maps.Equal(got, want) {
		c.t.Fatalf("the last records of %s are %v, want %v", c.name, got, want)
	}
}

func (d *deployment) expectReplayRefused(flags, advice string) {
	d.t.Helper()
	d.expectNoChange(1, "replay app/s1 --from start --dry-run "+flags, "is compacted", advice)
	d.expectNoChange(1, "replay app/s1 --from start "+flags, "is compacted", advice)
}

func TestReplayLeavesTheNewestRecordsOfACompactedTopic(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		source       func(string) string
		suffix, keys string
	}{
		"fixed":        {polling, ".flight", ""},
		"templated":    {streaming, ".{aggregate_type}", ""},
		"exactly once": {polling, ".flight", ", exactly_once: true"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			prefix, d := testbed.Name(t), newDeployment(t, testbed.SharedPostgres(t))
			live, rebuilt := newCompactedTopic(t, prefix+".flight"), newCompactedTopic(t, prefix+".rebuilt")
			address := live.broker.Address
			// The target "same" reaches the route's cluster by another name.
			d.pipelineKeys = fmt.Sprintf("targets: {same: {%s}, rebuilt: {%s}}",
				kafkaSink(strings.Replace(address, "127.0.0.1", "localhost", 1), live.name, "").yaml, kafkaSink(address, rebuilt.name, "").yaml)
			d.configure(test.source(d.URL), kafkaSink(address, prefix+test.suffix, test.keys))
			d.expect(0, "init")
			d.expect(0, "checkpoint", "save", "app/s1", "start")
			d.insert("a1", "b1")
			d.drain()
			d.expect(0, "checkpoint", "save", "app/s1", "middle")
			d.insert("a2", "b2")
			d.drain()

			d.expectReplayRefused("", "relay pause app/s1")
			d.expectReplayRefused("--into same", "relay pause app/s1")
			d.expect(0, "replay", "app/s1", "--from", "start", "--to", "middle", "--into", "rebuilt")
			rebuilt.expectLast("a1", "b1")

			d.expect(0, "pause", "app/s1")
			d.expectReplayRefused("--to middle", "Leave out --to")
			d.expectReplayRefused("--event-type a1", "Leave out --event-type")
			d.insert("a3")
			d.expect(0, "replay", "app/s1", "--from", "start", "--aggregate", "b")
			d.expect(0, "replay", "app/s1", "--from", "start")
			live.expectLast("a2", "b2")
			d.expect(0, "resume", "app/s1")
			d.drain()
			live.expectLast("a3", "b2")
		})
	}
}

func TestReplayIntoAnotherRoutesCompactedTopicIsRefused(t *testing.T) {
	t.Parallel()
	topic := newCompactedTopic(t, testbed.Name(t))
	d := deploy(t, printed, kafkaSink(topic.broker.Address, topic.name, ""))
	d.expect(0, "checkpoint", "save", "app/s1", "start")
	d.insert("a1")
	d.drain()
	d.expect(0, "pause", "app/s1")
	d.expectReplayRefused("--into s2", "Replay app/s2 itself")
}

func TestRouteStaysPausedUntilItsReplayToACompactedTopicHasFinished(t *testing.T) {
	t.Parallel()
	topic := newCompactedTopic(t, testbed.Name(t))
	d := deploy(t, kafkaSink(topic.broker.Address, topic.name, ""))
	d.expect(0, "checkpoint", "save", "app/s1", "start")
	// At one event a second, the replay outlasts the test.
	d.Exec("INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload) SELECT 'flight', 'a', 'a1', '{}' FROM generate_series(1, 1000)")
	d.insert("a2")
	d.drain()
	d.expect(0, "pause", "app/s1")
	replay := []string{"replay", "app/s1", "--from", "start"}
	startSlowly := func() *process {
		sent := len(testkit.Must(topic.broker.Read(topic.name))(t))
		running := d.start(append(replay, "--rate", "1")...)
		testkit.Check(t, topic.broker.AwaitRecords(topic.name, sent+1))
		return running
	}

	running := startSlowly()
	testkit.Check(t, contains(d.expect(1, "resume", "app/s1").Log(), "stays paused"))
	running.Stop(syscall.SIGTERM)
	d.expectNoChange(1, "resume app/s1", "stays paused", "relay replay app/s1 --from start")
	d.expect(0, replay...)
	topic.expectLast("a2")

	// The first release resumes a route whatever its replays need.
	running = startSlowly()
	d.firstRelease().expect(0, "resume", "app/s1")
	running.awaitLog("was resumed before the replay had finished")
	running.Wait()
	d.insert("a3")
	d.drain()
	d.expect(0, "pause", "app/s1")
	refused := d.expect(1, replay...)
	for _, command := range []string{"relay pause", "relay checkpoint drop"} {
		d.follow(0, allAdvice(refused.Log(), command)[0])
	}
	d.expect(0, replay...)
	d.expect(0, "resume", "app/s1")
	topic.expectLast("a3")
}

func TestCompactedTopicIsReplayedBesideAPausedDaemon(t *testing.T) {
	t.Parallel()
	for name, source := range map[string]func(string) string{"polling": polling, "WAL": streaming} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			topic, d := newCompactedTopic(t, testbed.Name(t)), newDeployment(t, testbed.SharedPostgres(t))
			d.configure(source(d.URL), kafkaSink(topic.broker.Address, topic.name, ""))
			d.expect(0, "init")
			d.expect(0, "checkpoint", "save", "app/s1", "start")
			d.insert("a1", "a2")
			d.drain()
			d.expect(0, "pause", "app/s1")
			daemon := d.daemon()
			d.insert("a3")
			d.expect(0, "replay", "app/s1", "--from", "start", "--to", "latest")
			d.insert("a4")
			d.expect(0, "resume", "app/s1")
			daemon.awaitMetric("relay_events_delivered_total", func(delivered float64) bool { return delivered >= 2 })
			topic.expectLast("a4")
		})
	}
}
