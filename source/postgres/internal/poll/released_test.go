package poll

import (
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit/released"
)

func TestReleasedPositionsOpenWhole(t *testing.T) {
	released.ExpectWholePositions(t, "postgres-poll", func(stored relay.Position) (relay.Position, error) {
		at, err := parseCursor(stored)
		return at.position(), err
	})
}
