package position

import (
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit/released"
)

func TestReleasedPositionsOpenWhole(t *testing.T) {
	released.ExpectWholePositions(t, "postgres-wal", func(stored relay.Position) (relay.Position, error) {
		at, err := Parse(stored)
		return at.Encode(), err
	})
}

func TestReleasedRefsOpenWhole(t *testing.T) {
	const change = `wal:{"slot":"relay_app_events","commit":"1/16B3748","micros":1772359200000001,"change":3,"index":5,"settings":"0a1b2c3d","seq":"42"}`
	if ref, matches := ParseChangeRef(change); !matches || ref.String() != change {
		t.Errorf("%s came back as %s", change, ref)
	}
	const row = `row:{"slot":"relay_app_events","table":16430,"columns":["tenant","id"],"key":["a","1"],"at":"1/16B3748"}`
	if ref, matches := ParseRowRef(row); !matches || ref.String() != row {
		t.Errorf("%s came back as %s", row, ref)
	}
}

func TestDerivedIDDiffersOnAnotherHistory(t *testing.T) {
	first := Place{Generation: 1, Commit: 100, Index: 2, XID: 3, Time: time.Unix(4, 0), Record: 90, Table: 7}
	otherXID, otherTime, otherGeneration := first, first, first
	otherXID.XID = 5
	otherTime.Time = time.Unix(4, 1000)
	otherGeneration.Generation = 2
	id := first.EventID()
	if id == otherXID.EventID() || id == otherTime.EventID() || id != otherGeneration.EventID() || id != "f733ffa3-bd33-86e1-a3b6-f1a32b82ace3" {
		t.Error(id)
	}
}

func FuzzPosition(f *testing.F) {
	f.Add(`{"kind": "postgres-wal", "version": 1, "lsn": "1/A", "skip": 2, "tables": [{"name": "a"}], "scan": {"began": "0/1", "again": [["1"]]}}`)
	f.Fuzz(func(t *testing.T, text string) {
		at, err := Parse(relay.Position(text))
		if err != nil {
			return
		}
		if again, err := Parse(at.Encode()); err != nil || again.Encode() != at.Encode() {
			t.Fatalf("%s came back as %s: %v", at.Encode(), again.Encode(), err)
		}
	})
}
