package outboxrow

import (
	"testing"
	"time"

	"github.com/relay/relay"
)

func TestReleasedIDOfARowsContent(t *testing.T) {
	row := Row{
		AggregateType: []byte("flight"), AggregateID: []byte("RL101"), EventType: []byte("Booked"), Payload: []byte(`{"seat": "12A"}`),
		Time: time.Date(2026, 3, 1, 10, 34, 56, 780_000_000, time.UTC),
	}
	if got := row.Decode(nil, relay.Mark{}); got.Err != nil || got.Event.ID != "4ed6c75c-4de6-8e9e-add5-42793044a60a" {
		t.Error(got.Event.ID, got.Err)
	}
}
