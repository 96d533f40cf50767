package dynamostore_test

import (
	"bytes"
	"context"
	"errors"
	"reflect"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/internal/testkit"
)

// partSize is the most data that the store puts in one item.
const partSize = 350 << 10

func event(ordinal uint64, size int) relay.ParkedEvent {
	return relay.ParkedEvent{Ordinal: ordinal, Summary: []byte("s"), Body: bytes.Repeat([]byte{byte(ordinal), 1, 2}, size/3)}
}

func parking(events ...relay.ParkedEvent) relay.StoreWrite {
	return relay.StoreWrite{Park: events, Checkpoint: &relay.Checkpoint{LastParked: events[len(events)-1].Ordinal}}
}

func TestThrottledPartitionTakesLargeEventsAndRenewals(t *testing.T) {
	t.Parallel()
	table := newTable(t)
	direct := table.Store("route")
	partition := testbed.Own(testbed.StartPartition(table.Endpoint))(t)
	table.Endpoint = partition.Endpoint
	leader := table.Store("route")
	lease, _, err := leader.Acquire(t.Context(), "a", time.Second)
	testkit.Check(t, err)

	write := parking(event(1, 2<<20), event(2, 300_000), event(3, 300_000), event(4, 300_000), event(5, 300_000))
	var extensions atomic.Int64
	extension := state.Extension{Store: leader, Lease: lease, Renewed: time.Now(), Extended: func(time.Time, relay.Notes) { extensions.Add(1) }}
	renew := func(write relay.StoreWrite) {
		t.Helper()
		throttled, extended := partition.Throttled.Load(), extensions.Load()
		testkit.Check(t, extension.During(t.Context(), func(ctx context.Context) error {
			_, err := leader.Renew(ctx, lease, write)
			return err
		}))
		t.Logf("%d calls were throttled", partition.Throttled.Load()-throttled)
		if extensions.Load() == extended {
			t.Error("the term was not extended during the write")
		}
	}
	renew(write)
	if got := testkit.Must(direct.ReadParked(t.Context(), []uint64{1, 2, 3, 4, 5}))(t); !reflect.DeepEqual(got, write.Park) {
		t.Fatalf("%d events were stored, or not whole", len(got))
	}
	renew(relay.StoreWrite{Unpark: []uint64{1, 2, 3, 4, 5}})
	if left := items(t, table); left != 1 {
		t.Errorf("%d items are left, want only the head", left)
	}
}

// A leader may freeze before any of its calls, and wake when its successor's event has come and gone.
func TestDeposedLeaderBringsNoEventBack(t *testing.T) {
	t.Parallel()
	for _, skipped := range []bool{false, true} {
		for frozenAt := int64(1); ; frozenAt++ {
			table := newTable(t)
			successor, want := table.Store("route"), []relay.ParkedEvent{event(1, partSize+600)}
			want[0].Body[partSize+1] = 'x'
			var calls atomic.Int64
			leader := intercepted(t, table, func(string, func() int) bool {
				if calls.Add(1) == frozenAt {
					testkit.Must(successor.Renew(t.Context(), acquire(t, successor, "a"), parking(want...)))(t)
					if skipped {
						testkit.Check(t, successor.SkipParked(t.Context(), 1))
					}
				}
				return false
			}).Store("route")
			calls.Store(-1000)
			lease := acquire(t, leader, "a")
			calls.Store(0)
			_, err := leader.Renew(t.Context(), lease, parking(event(1, partSize+300)))
			if calls.Load() < frozenAt {
				break
			}
			listed, got := testkit.Must(successor.ListParked(t.Context(), 0))(t), testkit.Must(successor.ReadParked(t.Context(), []uint64{1}))(t)
			if skipped {
				want = nil
			}
			same := slices.EqualFunc(got, want, func(a, b relay.ParkedEvent) bool { return bytes.Equal(a.Body, b.Body) })
			if !errors.Is(err, relay.ErrLeaseLost) || len(listed) != len(want) || !same {
				t.Errorf("frozen before call %d, with skipped %t: the write gave %v, and %d events are listed, want the successor's %d", frozenAt, skipped, err, len(listed), len(want))
			}
		}
	}
}
