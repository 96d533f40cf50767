package outbox

import (
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit/released"
)

func TestReleasedPositionsOpenWhole(t *testing.T) {
	released.ExpectWholePositions(t, "postgres-rows", func(stored relay.Position) (relay.Position, error) {
		at, isOne := parseExcerpt(stored)
		if !isOne {
			return "", relay.ErrGap
		}
		return at.position(), nil
	})
}

func TestReleasedIDOfARowsContent(t *testing.T) {
	row := Row{
		AggregateType: []byte("flight"), AggregateID: []byte("RL101"), EventType: []byte("Booked"), Payload: []byte(`{"seat": "12A"}`),
		Time: time.Date(2026, 3, 1, 10, 34, 56, 780_000_000, time.UTC),
	}
	if event, err := row.Event(nil, relay.Mark{}); err != nil || event.ID != "4ed6c75c-4de6-8e9e-add5-42793044a60a" {
		t.Error(event.ID, err)
	}
}
