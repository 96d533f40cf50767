package dynamostreams_test

import (
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed/fakestreams"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/dynamostreams"
)

func TestEmptyPagesAreFollowedAndTheLastPageIsKept(t *testing.T) {
	// A reader that paused between these pages would outlast the test's patience.
	c := onFake(t, fakestreams.Options{Shards: 1}, func(config *dynamostreams.Config) { config.EmptyPages, config.PollInterval = 0, time.Minute })
	parent := c.Open()[0]
	c.Pad(parent, 300)
	c.Book("a")
	c.Pad(c.Roll(parent, 0), 50)
	c.Book("a")
	c.await(2)
	c.expectIDs("a-0", "a-1")
}

func TestDrainLooksBehindEmptyPages(t *testing.T) {
	onBoth(t, 1, func(_ *testing.T, c *consumer) {
		c.Book("a")
		c.Pad(c.Open()[0], 4)
		c.Book("a")
		c.audit()
	})
}

func TestIdleShardIsReadOncePerInterval(t *testing.T) {
	c := onFake(t, fakestreams.Options{Shards: 1})
	testkit.Check(t, c.read(func(batch relay.Batch) bool { return batch.CaughtUp }))
	began, before := time.Now(), c.Calls("GetRecords")
	c.passTime()
	// A slow machine only makes fewer calls.
	if calls, most := c.Calls("GetRecords")-before, int(time.Since(began)/(100*time.Millisecond))+3; calls > most {
		t.Errorf("%d calls, want at most %d", calls, most)
	}
	if c.close(); c.metric("relay_stream_reads_total") < float64(c.Calls("GetRecords")) || c.metric("relay_stream_shards") != 1 {
		t.Error(c.metrics)
	}
}

func TestExpiredIteratorIsRenewedAfterTheLastRecord(t *testing.T) {
	onBoth(t, 1, func(t *testing.T, c *consumer) {
		c.Book("a", "a")
		c.await(2)
		c.Advance(20 * time.Minute)
		c.Book("a")
		c.await(3)
		if c.expectIDs("a-0", "a-1", "a-2"); c.Calls("GetShardIterator") != 2 {
			t.Errorf("%d iterators", c.Calls("GetShardIterator"))
		}
	})
}

func TestLastingFailureEndsTheReaderWithItsClass(t *testing.T) {
	c := onFake(t, fakestreams.Options{Shards: 1})
	c.Book("a")
	for code, want := range map[string]relay.Outcome{"InternalServerError": relay.Retry, "AccessDeniedException": relay.Misconfigured, "ExpiredTokenException": relay.Broken} {
		c.Intercept(func(operation, _ string) string { return map[string]string{"GetRecords": code}[operation] })
		err := c.read(func(relay.Batch) bool { return false })
		if relay.ResultOf(err).Outcome != want || errors.Is(err, relay.ErrGap) || !strings.Contains(err.Error(), code) {
			t.Errorf("%s: %v", code, err)
		}
	}
	c.Intercept(nil)
	c.audit()
}

func TestSilentCallIsGivenUpAndMadeAgain(t *testing.T) {
	c := onFake(t, fakestreams.Options{Shards: 1}, func(config *dynamostreams.Config) { config.Timeout = 2 * time.Second })
	var reads atomic.Int64
	c.Intercept(func(operation, _ string) string {
		if operation == "GetRecords" && reads.Add(1) == 1 {
			<-t.Context().Done()
		}
		return ""
	})
	c.Book("a")
	c.audit()
}

func TestEveryPositionIsExactAndMarksAreStable(t *testing.T) {
	onBoth(t, 3, func(t *testing.T, c *consumer) {
		c.batchBytes = 4 << 10
		for range 6 {
			c.Book(keys(8)...)
		}
		start := c.at
		c.drain()
		marks := map[string]relay.Mark{}
		for _, event := range c.events {
			marks[event.ID] = event.Mark
		}
		for c.at, c.events = start, nil; len(c.events) < 48; c.close() {
			testkit.Check(t, c.read(func(batch relay.Batch) bool {
				size := 0
				for _, event := range batch.Events {
					if size += event.Footprint(); event.Mark != marks[event.ID] || size > c.batchBytes {
						t.Errorf("%s: mark %v, was %v; %d bytes", event.ID, event.Mark, marks[event.ID], size)
					}
				}
				return size > 0
			}))
		}
		c.audit()
	})
}

// Reading stops when the route does, however many shards have a backlog.
func TestFetchingWaitsForTheRoute(t *testing.T) {
	c := onFake(t, fakestreams.Options{Shards: 150})
	c.batchBytes = 128 << 10
	for _, key := range keys(15_000) {
		c.BookWithNote(key, strings.Repeat("x", 700))
	}
	c.await(1)
	listings := c.Calls("DescribeTable")
	testkit.Eventually(t, "the reader has been left alone for a while", func() bool { return c.Calls("DescribeTable") > listings })
	if reads := c.Calls("GetRecords"); reads > 10 {
		t.Errorf("%d pages were fetched for one batch", reads)
	}
	c.audit()
}

func TestPositionsBehindAStuckEventAreBounded(t *testing.T) {
	c := onFake(t, fakestreams.Options{Shards: 150})
	c.batchBytes, c.stuck = 1, true
	c.Book(keys(1000)...)
	held := 0
	testkit.Check(t, c.read(func(batch relay.Batch) bool {
		held += len(batch.Events) * len(batch.Position)
		return held > 1<<20 && len(batch.Events) == 0 || len(c.events) == 1000
	}))
	if held > 5<<20 {
		t.Errorf("the route holds %d bytes of positions", held)
	}
	c.reader.Commit(relay.Committed{Position: c.at})
	c.stuck = false
	c.await(1000)
}

// DynamoDB orders only the changes of one item, so relay cannot do better for an outbox table.
func TestOutboxItemsComeInTheStreamsOrder(t *testing.T) {
	c := onFake(t, fakestreams.Options{Shards: 1}, func(config *dynamostreams.Config) { config.Capture = "outbox" })
	for _, version := range []int{1, 2, 0} {
		c.Put(c.Open()[0], fmt.Sprintf(`"Keys":{"id":{"S":"v%d"}},"NewImage":{"id":{"S":"v%[1]d"},"aggregate_id":{"S":"a"},"event_type":{"S":"Booked"}}`, version))
	}
	c.drain()
	c.expectIDs("v1", "v2", "v0")
}

func TestDrainEndsThoughIteratorsKeepExpiring(t *testing.T) {
	c := onFake(t, fakestreams.Options{Shards: 1})
	var reads atomic.Int64
	c.Intercept(func(operation, _ string) string {
		if operation == "GetRecords" && reads.Add(1)%4 == 0 {
			return "ExpiredIteratorException"
		}
		return ""
	})
	c.Book("a")
	c.audit()
}

func TestDrainDoesNotWaitForEverForAChild(t *testing.T) {
	c := onFake(t, fakestreams.Options{Shards: 1})
	c.Book("a")
	child := c.Roll(c.Open()[0], 1<<30)
	c.Book("a")
	c.drain()
	c.expectIDs("a-0")
	c.Hide(child, 0)
	c.audit()
}

func TestLowEmptyPagesDoesNotLeaveRecordsBehind(t *testing.T) {
	c := onFake(t, fakestreams.Options{Shards: 1}, func(config *dynamostreams.Config) { config.EmptyPages = 1 })
	c.Pad(c.Open()[0], 9)
	c.Book("a")
	testkit.Check(t, c.read(func(batch relay.Batch) bool { return batch.CaughtUp }))
	c.expectIDs("a-0")
}
