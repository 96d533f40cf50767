package dynamostreams_test

import (
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed/fakestreams"
	"github.com/relay/relay/internal/testkit"
)

// refuse throttles a shard's first few reads, so that any other shard could get ahead of it.
func refuse(c *consumer, slow string) {
	var refused atomic.Int64
	c.Intercept(func(operation, shard string) string {
		if operation == "GetRecords" && shard == slow && refused.Add(1) <= 4 {
			return "LimitExceededException"
		}
		return ""
	})
}

func TestChildWaitsForItsParent(t *testing.T) {
	onBoth(t, 1, func(t *testing.T, c *consumer) {
		parent := c.Open()[0]
		c.Book(keys(8)...)
		left, _ := c.Split(parent, 0)
		c.Book(keys(8)...)
		c.Roll(left, 0)
		c.Book(keys(8)...)
		refuse(c, parent)
		if c.audit(); c.metric("relay_stream_throttles_total") != 4 {
			t.Errorf("%v throttles counted", c.metric("relay_stream_throttles_total"))
		}
	})
}

func TestMergedShardWaitsForBothParents(t *testing.T) {
	c := onFake(t, fakestreams.Options{Shards: 2, Kinesis: true})
	parents := c.Open()
	c.Book(keys(8)...)
	child := c.Merge(parents[0], parents[1])
	c.Book(keys(8)...)
	var slowReads atomic.Int64
	c.Intercept(func(operation, shard string) string {
		if operation == "GetRecords" && shard == parents[1] && slowReads.Add(1) <= 4 {
			return "ProvisionedThroughputExceededException"
		}
		if shard == child && slowReads.Load() <= 4 {
			t.Error("the child was started before its second parent was read")
		}
		return ""
	})
	c.audit()
}

func TestParentThatAgedOutIsNotWaitedFor(t *testing.T) {
	onBoth(t, 1, func(_ *testing.T, c *consumer) {
		c.Roll(c.Open()[0], 0)
		c.Advance(25 * time.Hour)
		c.locate(relay.Earliest)
		c.Book("a", "a")
		c.audit()
	})
}

func TestOldestShardAgesOutBeforeANewRouteReadsIt(t *testing.T) {
	c := onFake(t, fakestreams.Options{Shards: 1})
	c.Roll(c.Open()[0], 0)
	c.Advance(23 * time.Hour)
	c.Book("a")
	c.locate(relay.Earliest)
	testkit.Check(t, c.open("route", ""))
	c.Advance(2 * time.Hour)
	c.await(1)
	c.audit()
}

func TestHiddenChildrenAreFound(t *testing.T) {
	onBoth(t, 150, func(_ *testing.T, c *consumer) {
		c.Book(keys(300)...)
		c.await(300)
		c.Roll(c.ShardOf("k0"), 3)
		c.Book(keys(300)...)
		var pages atomic.Int64
		c.Intercept(func(operation, from string) string {
			if (operation == "DescribeStream" || operation == "ListShards") && from != "" && pages.Add(1)%2 == 1 {
				return "LimitExceededException"
			}
			return ""
		})
		// The reader stops just as the shard ends.
		c.until(func() bool { return strings.Contains(string(c.at), `"done"`) })
		c.audit()
	})
}

func TestHiddenSiblingIsFoundLater(t *testing.T) {
	c := onFake(t, fakestreams.Options{Shards: 1})
	c.Book(keys(20)...)
	_, right := c.Split(c.Open()[0], 1000)
	c.Book(keys(20)...)
	c.passTime()
	// By now the parent has left the position.
	c.Advance(time.Hour)
	c.until(func() bool { return !strings.Contains(string(c.at), `"done"`) })
	c.Hide(right, 0)
	c.await(40)
	c.audit()
}

func TestShardDoesNotOvertakeAHiddenParent(t *testing.T) {
	c := onFake(t, fakestreams.Options{Shards: 1})
	c.Book("a")
	middle := c.Roll(c.Open()[0], 6)
	c.Book("a")
	c.Roll(middle, 0)
	c.Book("a")
	c.audit()
}

func TestFinishedLineageLeavesThePositionAndIsNotReadAgain(t *testing.T) {
	c := onFake(t, fakestreams.Options{Shards: 1})
	var last string
	for range 20 {
		c.Book("a")
		last = c.Open()[0]
		c.Roll(last, 0)
	}
	c.await(20)
	c.Advance(time.Hour)
	c.until(func() bool { return strings.Count(string(c.at), `"id"`) == 1 })
	// A listing that lacks a link cuts the older shards off from the position.
	c.Hide(last, 3)
	c.Book("a")
	c.audit()
}

func TestManyShardsSplitAndRollAcrossRestarts(t *testing.T) {
	c := onFake(t, fakestreams.Options{Shards: 150})
	c.batchBytes = 64 << 10
	random := rand.New(rand.NewPCG(1, 2))
	for range 6 {
		for range 40 {
			open := c.Open()
			if id := open[random.IntN(len(open))]; random.IntN(3) == 0 {
				c.Split(id, random.IntN(3))
			} else {
				c.Roll(id, random.IntN(3))
			}
			for range 50 {
				c.Book(keys(1000)[random.IntN(1000)])
			}
		}
		c.await(len(c.events) + 1500)
		c.close()
		c.Advance(20 * time.Minute)
	}
	c.await(len(c.Committed()))
	c.audit()
}

func TestLatestIsResolvedOnce(t *testing.T) {
	onBoth(t, 1, func(_ *testing.T, c *consumer) {
		c.Book("a")
		c.Roll(c.Open()[0], 0)
		c.Book("a")
		c.locate(relay.Latest)
		c.drain()
		c.Book("a")
		c.Roll(c.Open()[0], 0)
		c.Book("a")
		c.drain()
		c.expectIDs("a-2", "a-3")
	})
}

func TestServiceClockMayBeBehindTheHosts(t *testing.T) {
	c := onFake(t, fakestreams.Options{Shards: 1})
	c.Advance(-30 * time.Hour)
	c.Book("a")
	c.locate(relay.Latest)
	c.Book("a")
	c.drain()
	c.expectIDs("a-1")
}

// A parent may have been fetched to its end while some of its records are still on hold.
func TestRestartBetweenAParentsLastRecordsKeepsTheChildBehind(t *testing.T) {
	c := onFake(t, fakestreams.Options{Shards: 150})
	parent := c.ShardOf("a")
	for range 500 {
		c.Book("a")
	}
	c.Roll(parent, 0)
	c.Book("a")
	// Unconfirmed positions bring the reader to a stand within the parent's last page.
	c.batchBytes, c.stuck = 1, true
	testkit.Check(t, c.read(func(batch relay.Batch) bool { return len(c.events) > 100 && len(batch.Events) == 0 }))
	if c.close(); len(c.events) >= 500 {
		t.Fatal("the parent was finished")
	}
	c.batchBytes, c.stuck = 1<<20, false
	refuse(c, parent)
	c.audit()
}

func TestKinesisParentThatOutlastsARestartLeavesThePosition(t *testing.T) {
	c := onFake(t, fakestreams.Options{Shards: 1, Kinesis: true})
	c.batchBytes = 1
	parent := c.Open()[0]
	c.Book("a", "a", "a", "a")
	c.Roll(parent, 0)
	c.Book("a")
	c.await(2)
	c.close()
	c.await(5)
	c.Advance(time.Hour)
	c.until(func() bool { return !strings.Contains(string(c.at), parent) })
	c.audit()
}
