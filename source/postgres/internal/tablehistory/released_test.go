package tablehistory

import (
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit/released"
	"github.com/relay/relay/source/postgres/internal/positions"
)

func TestReleasedPositionsOpenWhole(t *testing.T) {
	released.ExpectWholePositions(t, "postgres-rows", func(stored relay.Position) (relay.Position, error) {
		at, err := parseRange(stored)
		return positions.Encode(at), err
	})
}
