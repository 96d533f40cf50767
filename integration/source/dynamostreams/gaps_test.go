package dynamostreams_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed/fakestreams"
	"github.com/relay/relay/internal/testkit"
)

func TestTrimmedRecordsAreAGap(t *testing.T) {
	for name, stop := range map[string]func(*consumer){
		"BeforeAnyRead":  func(*consumer) {},
		"WhileIdle":      func(c *consumer) { c.drain() },
		"AfterARecord":   func(c *consumer) { c.Book("a"); c.drain() },
		"InAClosedShard": func(c *consumer) { c.Book("a"); c.drain(); c.Roll(c.Open()[0], 0) },
		"InAHiddenChild": func(c *consumer) {
			c.Book("a")
			c.drain()
			c.close()
			c.Roll(c.Open()[0], 1000)
			c.until(func() bool { return strings.Contains(string(c.at), `"done"`) })
			c.close()
		},
	} {
		t.Run(name, func(t *testing.T) {
			onBoth(t, 1, func(t *testing.T, c *consumer) {
				stop(c)
				delivered := len(c.events)
				c.Book("a")
				c.Advance(25 * time.Hour)
				c.Book("a")
				if c.expectGap("shard shardId-"); len(c.events) != delivered {
					t.Error("the reader went on past the gap")
				}
			})
		})
	}
}

func TestTrimmingOvertakesAWaitingReader(t *testing.T) {
	onBoth(t, 1, func(_ *testing.T, c *consumer) {
		for range 3000 {
			c.Book("a")
		}
		c.await(1)
		c.Advance(25 * time.Hour)
		c.expectGap("shard shardId-")
	})
}

func TestRetentionRaisedTooLateIsAGap(t *testing.T) {
	c := onKinesis(t, 2)
	c.Book("a")
	c.drain()
	c.close()
	c.Book("a")
	c.Advance(25 * time.Hour)
	c.Book("a")
	c.Retain(7 * 24 * time.Hour)
	c.expectGap("before the retention was raised")
	c.expectIDs("a-0")
}

func TestRetentionRaisedInTimeIsNoGap(t *testing.T) {
	c := onKinesis(t, 2)
	c.Book("a")
	// Times are in whole seconds. The idle shard's position has to be later than the first record, which shows that nothing has aged out.
	c.Advance(5 * time.Minute)
	c.drain()
	c.close()
	c.Book("a")
	c.Advance(20 * time.Hour)
	c.Retain(7 * 24 * time.Hour)
	for range 2 {
		c.Advance(30 * time.Hour)
		c.Book("a")
		c.drain()
		c.close()
	}
	c.audit()
}

func TestRetentionRaisedInTimeIsNoGapBehindEmptyPages(t *testing.T) {
	c := onKinesis(t, 1)
	c.Pad(c.Open()[0], 3)
	c.Book("a")
	c.drain()
	c.close()
	c.Advance(20 * time.Hour)
	c.Retain(7 * 24 * time.Hour)
	c.Advance(30 * time.Hour)
	c.Book("a")
	c.audit()
}

func TestEarlyTrimmingIsBelieved(t *testing.T) {
	c := onFake(t, fakestreams.Options{Shards: 1})
	c.Book("a")
	c.drain()
	c.Book("a")
	c.Trim(c.Open()[0])
	c.expectGap("were trimmed")
}

func TestIdleShardIsNoGap(t *testing.T) {
	onBoth(t, 2, func(_ *testing.T, c *consumer) {
		c.Book("a")
		for range 3 {
			c.drain()
			c.Advance(10 * time.Hour)
		}
		c.Book("a")
		c.audit()
	})
}

func TestStreamThatEndsIsDeliveredAndThenAGap(t *testing.T) {
	onBoth(t, 2, func(_ *testing.T, c *consumer) {
		c.Book("a")
		c.await(1)
		c.Book("a")
		c.TurnOff()
		c.Book("a")
		c.expectGap("no longer feeds")
		c.expectIDs("a-0", "a-1")
	})
}

func TestPassingFailureOfAnEndedStreamIsNoGapYet(t *testing.T) {
	c := onKinesis(t, 1)
	c.Book("a")
	c.TurnOff()
	c.Intercept(func(operation, _ string) string {
		return map[string]string{"GetRecords": "ExpiredTokenException"}[operation]
	})
	if err := c.read(func(relay.Batch) bool { return false }); err == nil || errors.Is(err, relay.ErrGap) {
		t.Fatalf("with an event still to read, the reader ended with %v", err)
	}
	c.Intercept(nil)
	c.expectGap("no longer feeds")
	c.expectIDs("a-0")
}

// Feeding may be turned on again, and then nothing shows that changes are missing.
func TestKinesisGapIsOneToStore(t *testing.T) {
	c := onKinesis(t, 1)
	c.TurnOff()
	if err := c.read(func(relay.Batch) bool { return false }); !relay.GapOf(err).Sticky {
		t.Error(err)
	}
}

func TestReplacedStreamIsAGapUntilReset(t *testing.T) {
	onBoth(t, 2, func(_ *testing.T, c *consumer) {
		c.Book("a")
		c.drain()
		c.TurnOff()
		c.Book("a")
		c.TurnOn()
		c.Book("a")
		c.expectGap("has been replaced")
		c.locate(relay.Earliest)
		c.drain()
		c.expectIDs("a-0", "a-2")
	})
}

func TestForeignPositions(t *testing.T) {
	c := onFake(t, fakestreams.Options{Shards: 1})
	for position, isGap := range map[relay.Position]bool{
		`{"kind":"dynamodb-kinesis","version":1}`: true,
		`{"kind":"dynamodb-streams","version":1}`: true,
		`[]`: true,
		`{"kind":"dynamodb-streams","version":2,"shards":7}`: false,
	} {
		c.at = position
		if err := c.open("route", ""); errors.Is(err, relay.ErrGap) != isGap || !isGap && relay.ResultOf(err).Outcome != relay.Misconfigured {
			t.Errorf("%s: %v", position, err)
		}
	}
}

func TestTimeLeftFollowsTheCheckpoint(t *testing.T) {
	onBoth(t, 2, func(t *testing.T, c *consumer) {
		awaitHoursLeft := func(hours float64) {
			t.Helper()
			testkit.Eventually(t, "the time left is right", func() bool {
				left := c.metric("relay_stream_time_left_seconds") / 3600
				return left > hours-0.1 && left <= hours
			})
		}
		c.stuck = true
		c.Book("a")
		c.Advance(20 * time.Hour)
		testkit.Check(t, c.open("route", ""))
		awaitHoursLeft(4)
		c.Advance(time.Hour)
		c.passTime()
		awaitHoursLeft(3)
		c.reader.Commit(relay.Committed{Position: c.at})
		awaitHoursLeft(24)
	})
}
