package ordering_test

import (
	"errors"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/ordering"
)

func newScriptWithHolds(t *testing.T, limits ordering.Limits) (script, *ordering.Holds) {
	limits.Call = relay.CallLimits{Events: 10, Bytes: 1 << 20, Serial: true}
	limits.Calls = 2
	holds := &ordering.Holds{}
	return script{ordering.New(limits, ordering.Checkpoint{Position: "0"}, holds, &ordering.History{}), t}, holds
}

func itemOf(name string) ordering.Item {
	event := &relay.Event{ID: name, AggregateID: name[:1], Time: time.Unix(100, 0), Mark: relay.Mark{Minor: uint64(name[1] - '0')}}
	return ordering.Item{Event: event, Aggregate: uint64(name[0])}
}

func (s script) expectAction(kind ordering.ActionKind, name string) ordering.Action {
	s.t.Helper()
	action, found := s.NextAction()
	if !found || action.Kind != kind || action.Item.Event.ID != name {
		s.t.Fatalf("next action is %+v, want kind %d for %s", action, kind, name)
	}
	return action
}

func TestUnresolvedActionBlocksOnlyItsAggregate(t *testing.T) {
	s, _ := newScriptWithHolds(t, ordering.Limits{})
	for _, name := range []string{"a1", "a2", "b3"} {
		s.Add(itemOf(name))
	}
	s.Settle(time.Time{}, s.expect("a1 a2 b3"), []relay.Result{{Outcome: relay.Rejected, Err: errors.New("poison")}, {}, {}}, 0)
	s.expect("") // The action has not been taken yet.
	rejected := s.expectAction(ordering.Reject, "a1")
	s.settle(s.expect("b3"), relay.Accepted)
	s.expect("")
	s.expectCheckpoint("{0 [{0 3}]}")
	s.Resolve(rejected)
	s.expect("a2")
}

func TestHeldEventsAreParkedInOrderWithoutTheirOwnReason(t *testing.T) {
	s, holds := newScriptWithHolds(t, ordering.Limits{})
	for _, name := range []string{"a1", "a2"} {
		item := itemOf(name)
		item.Refusal = errors.New("too large")
		s.Add(item)
	}
	s.Add(itemOf("a3"))
	first := s.expectAction(ordering.Reject, "a1")
	holds.Set(ordering.AggregateKey(first.Item.Event), ordering.Hold{Live: true})
	s.Resolve(first)
	s.Resolve(s.expectAction(ordering.Park, "a2"))
	s.Resolve(s.expectAction(ordering.Park, "a3"))
	if !s.Idle() {
		t.Error("events are left")
	}
}

func TestRefusalDropsTheActionsOfLaterEvents(t *testing.T) {
	s, _ := newScriptWithHolds(t, ordering.Limits{})
	for _, name := range []string{"a1", "b2"} {
		item := itemOf(name)
		item.Refusal = errors.New("too large")
		s.Add(item)
	}
	s.Refuse(s.expectAction(ordering.Reject, "a1"))
	if action, found := s.NextAction(); found || !s.Idle() {
		t.Errorf("after the refusal: %+v, idle %t", action, s.Idle())
	}
}

func TestEventExpiresByTheTimeThatIsPassedIn(t *testing.T) {
	s, _ := newScriptWithHolds(t, ordering.Limits{Expire: true, TTL: time.Second})
	s.Add(itemOf("a1"))
	s.settle(s.Next(time.Unix(101, 0), 10), relay.Accepted)
	s.Add(itemOf("a2"))
	if call := s.Next(time.Unix(102, 0), 10); call != nil {
		t.Fatalf("an expired event is in a call: %+v", call)
	}
	if action := s.expectAction(ordering.Expire, "a2"); !action.Deadline.Equal(time.Unix(101, 0)) {
		t.Errorf("the deadline is %s", action.Deadline)
	}
}

func TestBarrierIsHeldByAnyAggregateOfItsType(t *testing.T) {
	var holds ordering.Holds
	key := ordering.AggregateKey(&relay.Event{AggregateType: "order", AggregateID: "1"})
	holds.Set(key, ordering.Hold{Live: true})
	holds.Set(key, ordering.Hold{})
	holds.Set(ordering.AggregateKey(&relay.Event{AggregateType: "user"}), ordering.Hold{})
	barrier := &relay.Event{AggregateType: "order", Barrier: true}
	if !holds.Blocks(barrier, "") || holds.Blocks(&relay.Event{AggregateType: "cart", Barrier: true}, "") {
		t.Error("the wrong barrier is held")
	}
	holds.Delete(key)
	if holds.Blocks(barrier, "") {
		t.Error("the barrier is still held")
	}
}
