package wal

import (
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit/released"
)

func TestReleasedPositionsOpenWhole(t *testing.T) {
	released.ExpectWholePositions(t, "postgres-wal", func(stored relay.Position) (relay.Position, error) {
		at, err := parsePosition(stored)
		return at.encode(), err
	})
}

func TestReleasedRefsOpenWhole(t *testing.T) {
	const change = `wal:{"slot":"relay_app_events","commit":"1/16B3748","micros":1772359200000001,"change":3,"index":5,"settings":"0a1b2c3d","seq":"42"}`
	if ref, matches := parseRef[changeRef](change, changePrefix); !matches || ref.String() != change {
		t.Errorf("%s came back as %s", change, ref)
	}
	const row = `row:{"slot":"relay_app_events","table":16430,"columns":["tenant","id"],"key":["a","1"],"at":"1/16B3748"}`
	if ref, matches := parseRef[rowRef](row, rowPrefix); !matches || ref.String() != row {
		t.Errorf("%s came back as %s", row, ref)
	}
}
