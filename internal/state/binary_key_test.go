package state_test

import (
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
)

func TestParkedEventKeepsAKeyThatIsNotUTF8(t *testing.T) {
	parked := state.NewParked(1, &relay.Event{ID: "e", AggregateID: "\xff\x00"}, "", time.Now())
	if event, err := state.Event(parked); err != nil || event.AggregateID != "\xff\x00" {
		t.Errorf("got %+v, %v", event, err)
	}
	if summary, err := state.Describe(parked); err != nil || summary.AggregateID != `\xff00` {
		t.Errorf("got %+v, %v", summary, err)
	}
}
