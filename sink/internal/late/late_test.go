package late

import (
	"errors"
	"strconv"
	"strings"
	"testing"

	"github.com/relay/relay"
)

func events(ids string) (made []*relay.Event) {
	for id := range strings.FieldsSeq(ids) {
		made = append(made, &relay.Event{ID: id})
	}
	return made
}

// publish fails the event whose id is "bad", and lists the events that were sent before it.
func publish(stored *Stored, call []*relay.Event) (accepted int, sent string) {
	var ids []string
	accepted, _ = stored.Publish(call, func(unsent []*relay.Event) (int, error) {
		for i, event := range unsent {
			if event.ID == "bad" {
				return i, errors.New("refused")
			}
			ids = append(ids, event.ID)
		}
		return len(unsent), nil
	})
	return accepted, strings.Join(ids, " ")
}

func TestStoredEventsAreAcceptedOnceInAnyPosition(t *testing.T) {
	var stored Stored
	stored.Add(Keys(events("a b c d d")))
	for _, c := range []struct {
		call     string
		accepted int
		sent     string
	}{
		{"x a y", 3, "x y"},
		{"b z bad c w", 2, "z"},
		{"c", 1, ""},
		{"d d d", 3, "d"},
		{"a b c", 3, "a b c"},
	} {
		if accepted, sent := publish(&stored, events(c.call)); accepted != c.accepted || sent != c.sent {
			t.Errorf("[%s]: accepted %d and sent [%s], want %d and [%s]", c.call, accepted, sent, c.accepted, c.sent)
		}
	}
}

func TestEventsThatShareAnIDAreToldApart(t *testing.T) {
	var stored Stored
	stored.Add(Keys([]*relay.Event{{ID: "a", Mark: relay.Mark{Minor: 7}}}))
	for _, other := range []relay.Event{{Sequence: "1"}, {Replay: "1"}, {AggregateType: "1"}, {AggregateID: "1"}, {Type: "1"}} {
		other.ID = "a"
		if _, sent := publish(&stored, []*relay.Event{&other}); sent != "a" {
			t.Errorf("%+v was taken for the stored event", other)
		}
	}
	if _, sent := publish(&stored, events("a")); sent != "" {
		t.Error("a copy without the mark was sent again")
	}
}

func TestMemoryIsBounded(t *testing.T) {
	var stored Stored
	for n := range maxEvents + 1 {
		stored.Add(Keys(events(strconv.Itoa(n))))
	}
	if _, sent := publish(&stored, events("0 1 "+strconv.Itoa(maxEvents))); sent != "0 1" {
		t.Errorf("sent [%s]", sent)
	}
}

func TestNothingIsAllocatedWhileNoEventIsLate(t *testing.T) {
	var stored Stored
	call := events("a b c")
	send := func(unsent []*relay.Event) (int, error) { return len(unsent), nil }
	if allocations := testing.AllocsPerRun(10, func() { _, _ = stored.Publish(call, send) }); allocations > 0 {
		t.Errorf("%v allocations", allocations)
	}
}
