package tablequeue

import (
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit/released"
	"github.com/relay/relay/source/postgres/internal/catalog"
)

func TestReleasedPositionsOpenWhole(t *testing.T) {
	released.ExpectWholePositions(t, "postgres-pending", func(stored relay.Position) (relay.Position, error) {
		at, err := parsePosition(stored)
		return at.encode(), err
	})
}

func TestReleasedNumbersOfKeys(t *testing.T) {
	for _, c := range []struct {
		column, key string
		want        uint64
	}{
		{"bigint", "42", 42}, {"integer", "-2", 0xfffffffffffffffe}, {"text", "42", 0x73475cb40a568e8d}, {"uuid", "7b1e0000-0000-4000-8000-000000000001", 0x4c2a4e460f8a9663},
	} {
		if got := (&queue{key: catalog.Column{Type: c.column}}).number([]byte(c.key)); got != c.want {
			t.Errorf("%s %s: got %#x", c.column, c.key, got)
		}
	}
}
