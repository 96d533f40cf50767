package route_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
)

func (i *instance) expectListed(t *testing.T, aggregates int, want string) {
	t.Helper()
	parked := i.Stats().Parked
	var got []string
	for _, each := range parked.Oldest {
		got = append(got, fmt.Sprintf("%s:%s*%d", each.ID, each.Reason, each.Events))
	}
	if parked.Aggregates != aggregates || strings.Join(got, " ") != want {
		t.Fatalf("%d aggregates %v, want %d [%s]", parked.Aggregates, got, aggregates, want)
	}
}

func TestStatsListTheLongestParked(t *testing.T) {
	simulate(t, func(w *world) {
		rejected := strings.Fields("a1 a2 b1 c1 d1 e1 f1 g1 h1 i1 j1 k1 l1")
		reject := func(ids ...string) {
			w.with(func() {
				w.onEvent = func(_ context.Context, event *relay.Event) error {
					if strings.Contains(strings.Join(ids, " "), event.ID) {
						return errPoison
					}
					return nil
				}
			})
		}
		reject(rejected...)
		first := w.start("first")
		for _, id := range append(rejected, "a3") {
			w.commit(id)
			pass(time.Second)
		}
		pass(2 * time.Second)
		first.expectListed(t, 12, "a1:poison*3 b1:poison*1 c1:poison*1 d1:poison*1 e1:poison*1 f1:poison*1 g1:poison*1 h1:poison*1 i1:poison*1 j1:poison*1")

		reject("a2", "l1")
		w.retry()
		first.expectListed(t, 2, "a2:poison*2 l1:poison*1")
		second := w.start("second")
		pass(2 * time.Second)
		if second.expectListed(t, 0, ""); second.Stats().Leader != "first" {
			t.Errorf("the standby has %+v", second.Stats())
		}
		first.stop()
		pass(5 * time.Second)
		second.expectListed(t, 2, "a2:poison*2 l1:poison*1")
	})
}
