package dynamostreams_test

import (
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed/fakestreams"
)

func onKinesis(t *testing.T, shards int) *consumer {
	return onFake(t, fakestreams.Options{Shards: shards, Kinesis: true})
}

// change is a version of the item "a".
func change(version int64, at time.Time) string {
	return fakestreams.KinesisData(fakestreams.Table, fakestreams.Booking("a", version, ""), at)
}

func (c *consumer) expectCounts(repeats, late float64) {
	c.t.Helper()
	if c.metric("relay_stream_repeats_dropped_total") != repeats || c.metric("relay_stream_late_changes_total") != late {
		c.t.Errorf("%v; want %v repeats and %v late", c.metrics, repeats, late)
	}
}

func TestKinesisRepeatsAreDroppedAndOrderIsRestored(t *testing.T) {
	c := onKinesis(t, 2)
	// The times lie ahead, so that no slowness of the test makes a change late.
	shards, first := c.Open(), c.Now().Add(30*time.Second)
	c.Put(shards[0], change(2, first.Add(2*time.Microsecond)))
	c.Put(shards[0], change(1, first.Add(time.Microsecond)))
	c.Put(shards[0], change(2, first.Add(2*time.Microsecond)))
	c.Put(shards[1], change(0, first))
	c.Advance(time.Minute)
	refuse(c, shards[1])
	c.drain()
	c.expectIDs("a-0", "a-1", "a-2")
	c.expectCounts(1, 0)
	if a := c.events; a[0].Sequence >= a[1].Sequence || a[1].Sequence >= a[2].Sequence || a[0].Time.UnixMicro() != first.UnixMicro() {
		t.Errorf("%+v", a)
	}
}

func TestChangeLaterThanTheWindowIsDeliveredAndCounted(t *testing.T) {
	c := onKinesis(t, 1)
	shard, first := c.Open()[0], c.Now().Add(30*time.Second)
	c.Put(shard, change(1, first.Add(time.Millisecond)))
	c.Advance(time.Minute)
	c.await(1)
	c.Put(shard, change(1, first.Add(time.Millisecond)))
	c.Put(shard, change(0, first))
	c.passTime()
	c.expectIDs("a-1", "a-0")
	c.expectCounts(1, 1)

	// A new reader has forgotten the change, but its copy can be recognised.
	c.Put(shard, change(1, first.Add(time.Millisecond)))
	c.drain()
	if c.expectIDs("a-1", "a-0", "a-1"); c.events[0].Sequence != c.events[2].Sequence {
		t.Errorf("sequences %s and %s", c.events[0].Sequence, c.events[2].Sequence)
	}
}

func TestPositionIsExactInsideTheWindow(t *testing.T) {
	c := onKinesis(t, 1)
	c.batchBytes = 1
	first := c.Now()
	for _, version := range []int64{0, 3, 1, 0, 2, 1} {
		c.Put(c.Open()[0], change(version, first.Add(time.Duration(version)*time.Microsecond)))
	}
	for count := range 3 {
		c.await(count + 1)
		c.close()
	}
	c.drain()
	c.expectIDs("a-0", "a-1", "a-2", "a-3")
}

func TestBacklogLargerThanTheWindowsMemory(t *testing.T) {
	c := onKinesis(t, 4)
	c.batchBytes = 256 << 10
	for range 10 {
		for _, key := range keys(300) {
			c.BookWithNote(key, strings.Repeat("x", 500))
		}
		c.Advance(time.Second)
	}
	c.audit()
}

func TestKinesisHoldsMoreThanTheTablesChanges(t *testing.T) {
	c := onKinesis(t, 1)
	c.Put(c.Open()[0], fakestreams.KinesisData("another", fakestreams.Booking("a", 0, ""), c.Now()))
	c.Put(c.Open()[0], "\xffjunk")
	c.drain()
	if len(c.events) != 1 || c.events[0].Fault == nil || string(c.events[0].Payload) != "\xffjunk" || c.events[0].Mark == (relay.Mark{}) {
		t.Errorf("%+v", c.events)
	}
}
