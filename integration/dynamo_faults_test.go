package integration

import (
	"math/rand/v2"
	"net/http"
	"os"
	"regexp"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/kinesis"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakesqs"
	"github.com/relay/relay/integration/testbed/fakestreams"
	"github.com/relay/relay/internal/testkit"
)

func TestDynamoKillsOnMoto(t *testing.T) {
	t.Parallel()
	topic, queue := sharedTopic(t), emulatedQueue(t)
	d := newDynamoDeployment(t)
	d.onMoto("", topic, queue)
	stop := d.keepWriting(15*time.Millisecond, func(n int) error { return d.put("k" + strconv.Itoa(n%7)) })
	d.killRepeatedly(5, 20, func(int) {}, "s1", "s2")
	stop()
	d.auditAgainst(d.committed, topic, queue)
}

func TestDynamoKillsThroughAKinesisSplitAndMerge(t *testing.T) {
	t.Parallel()
	emulator, topic := testbed.SharedKinesalite(t), sharedTopic(t)
	d, stream := newDynamoDeployment(t), emulator.NewStream(t, 1)
	d.configure(d.source("dynamodb-kinesis", d.table, d.moto.Endpoint, ", stream: "+stream+", reorder_window: 1s, stream_endpoint: "+emulator.Endpoint), topic)
	testkit.Check(t, contains(d.expect(0, "init").Log(), "aws dynamodb enable-kinesis-streaming-destination"))

	// Each item's changes come as v2, v1, v2. One request puts them, so that none misses the window.
	stop := d.keepWriting(20*time.Millisecond, func(n int) error {
		key, now := "k"+strconv.Itoa(n%11), time.Now()
		first := fakestreams.KinesisData(d.table, fakestreams.Booking(key, d.next(key).Version, ""), now)
		second := fakestreams.KinesisData(d.table, fakestreams.Booking(key, d.next(key).Version, ""), now.Add(time.Microsecond))
		return emulator.Put(t.Context(), stream, key, second, first, second)
	})
	const left, right = "shardId-000000000001", "shardId-000000000002"
	d.killRepeatedly(4, 40, func(kill int) {
		switch kill {
		case 0:
			testkit.Must(emulator.Client.SplitShard(t.Context(), &kinesis.SplitShardInput{
				StreamName: &stream, ShardToSplit: new("shardId-000000000000"), NewStartingHashKey: new("170141183460469231731687303715884105728"),
			}))(t)
		case 2:
			testkit.Must(emulator.Client.MergeShards(t.Context(), &kinesis.MergeShardsInput{StreamName: &stream, ShardToMerge: new(left), AdjacentShardToMerge: new(right)}))(t)
		}
		emulator.AwaitActive(t, stream)
	}, "s1")
	stop()
	d.auditAgainst(d.committed, topic)
	if shards := testkit.Must(emulator.Client.ListShards(t.Context(), &kinesis.ListShardsInput{StreamName: &stream}))(t).Shards; len(shards) != 4 {
		t.Errorf("%d shards", len(shards))
	}
}

func TestDynamoKillsWhileManyShardsSplitAndRoll(t *testing.T) {
	t.Parallel()
	topic := sharedTopic(t)
	d := newDynamoDeployment(t)
	stream := d.onFake(150, topic)
	stream.Intercept(func(operation, _ string) string {
		if operation != "DescribeTable" && rand.IntN(20) == 0 {
			return "LimitExceededException"
		}
		return ""
	})
	stop := d.keepWriting(10*time.Millisecond, func(n int) error {
		for range 20 {
			stream.Book("k" + strconv.Itoa(rand.IntN(500)))
		}
		// A drain cannot know of a hidden second child, so only rollovers hide theirs.
		switch shard := stream.ShardOf("k" + strconv.Itoa(rand.IntN(500))); n % 40 {
		case 0:
			stream.Split(shard, 0)
		case 10, 20, 30:
			stream.Roll(shard, rand.IntN(3))
		}
		return nil
	})
	d.killRepeatedly(4, 1000, func(int) { stream.Advance(16 * time.Minute) }, "s1")
	stop()
	d.auditAgainst(stream.Committed(), topic)
}

func TestDynamoCleanStopRepeatsNothingBehindAStuckItem(t *testing.T) {
	t.Parallel()
	queue, sink := fakeQueue(t, "events")
	queue.Behave(fakesqs.Behaviour{OnEntry: func(entry fakesqs.Entry) fakesqs.Fault {
		if entry.Attributes["aggregate_id"].StringValue == "k0" {
			return fakesqs.Fault{Code: "InternalError", Status: 500}
		}
		return fakesqs.Fault{}
	}})
	d := newDynamoDeployment(t)
	stream := d.onFake(4, sink)
	for range 3 {
		for n := range 100 {
			stream.Book("k" + strconv.Itoa(n%50))
		}
		// The stuck item's later versions are in the children.
		stream.Split(stream.ShardOf("k0"), 0)
		daemon := d.daemon()
		daemon.awaitMetric("relay_events_delivered_total", atLeast(98))
		daemon.stopCleanly()
	}
	queue.Behave(fakesqs.Behaviour{})
	if repeated := d.auditAgainst(stream.Committed(), sink); repeated > 0 {
		t.Errorf("%d repeats", repeated)
	}
}

func TestDynamoStandbyTakesOverAndADrainWaitsForIt(t *testing.T) {
	t.Parallel()
	_, sink := fakeQueue(t, "events")
	d := newDynamoDeployment(t)
	stream := d.onFake(2, sink)
	stream.Book("a", "b")
	leader := d.daemon()
	leader.awaitMetric("relay_events_delivered_total", atLeast(2))
	standby := d.daemon()
	standby.awaitLog("standing by")
	leader.Signal(syscall.SIGSTOP)
	stream.Book("a", "b")
	standby.awaitLog("relaying")
	leader.Signal(syscall.SIGCONT)
	leader.awaitLog("standing by")
	stream.Book("a", "b")
	d.auditAgainst(stream.Committed(), sink)
}

func TestDynamoGapHaltsUntilItIsAccepted(t *testing.T) {
	t.Parallel()
	queue, sink := fakeQueue(t, "events")
	d := newDynamoDeployment(t)
	stream := d.onFake(1, sink)
	stream.Book("a")
	d.drain()

	// The sink is down for a day.
	queue.Behave(fakesqs.Behaviour{OnRequest: fakesqs.Unavailable})
	stream.Book("a")
	daemon := d.daemon()
	daemon.awaitMetric("relay_retries_total", atLeast(1))
	stream.Advance(23 * time.Hour)
	daemon.awaitMetric("relay_stream_time_left_seconds", func(left float64) bool { return left > 3000 && left <= 3600 })
	_, page, err := testbed.Get(daemon.port, "/metrics")
	testkit.Check(t, err)
	manual := string(testkit.Must(os.ReadFile("../docs/reference/metrics.md"))(t))
	for _, name := range regexp.MustCompile(`relay_stream_\w+`).FindAllString(page, -1) {
		testkit.Check(t, contains(manual, "| `"+name+"`"))
	}
	daemon.stopCleanly()
	stream.Advance(2 * time.Hour)
	stream.Book("a")
	queue.Behave(fakesqs.Behaviour{})
	testkit.Check(t, contains(d.expect(3, "run", "--drain").Log(), "trimmed before they were delivered"))

	daemon = d.daemon()
	daemon.awaitReadiness(http.StatusServiceUnavailable, "gap")
	testkit.Check(t, contains(d.expect(0, "checkpoint", "reset", "app/s1", "--to", "earliest", "--yes", "--json").Output(), `"accepted_gap":"gap: `))
	daemon.awaitMetric("relay_events_delivered_total", atLeast(1))
	messages := testkit.Must(queue.Read())(t)
	if len(messages) != 2 || messages[1].Headers["id"] != "a-2" || messages[1].Headers["sequence"][:8] <= messages[0].Headers["sequence"][:8] {
		t.Errorf("%+v", messages)
	}
}

func TestDynamoDrainDeliversWhatATurnedOffStreamHasAndNamesTheGap(t *testing.T) {
	t.Parallel()
	d := newDynamoDeployment(t)
	stream := d.onFake(1, printed)
	d.drain()
	stream.Book("a")
	stream.TurnOff()
	d.expectOnce(stream.Committed(), d.expect(3, "run", "--drain"))
}
