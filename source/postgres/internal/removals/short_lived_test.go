package removals

import "testing"

func TestUnreportedPartitionsAreExpectedOnlyForAWhile(t *testing.T) {
	earlier := Inherits{Inserted: 5, Deleted: 2, Rows: 3, Unreported: Unreported{Inserted: 1, Deleted: 1, Until: 100}}
	for name, c := range map[string]struct {
		inserted, deleted, unixTime int64
		shortLived                  bool
		left                        Unreported
	}{
		"still unreported":          {inserted: 5, deleted: 2, unixTime: 100, left: earlier.Unreported},
		"never reported":            {inserted: 5, deleted: 2, unixTime: 101},
		"reported during a stop":    {inserted: 6, deleted: 3, unixTime: 1000},
		"reported with another":     {inserted: 7, deleted: 4, unixTime: 90, shortLived: true},
		"the statistics were reset": {unixTime: 90},
	} {
		now := Inherits{Inserted: c.inserted, Deleted: c.deleted, Rows: earlier.Rows}
		if shortLived := now.compare(earlier, 0, c.unixTime); shortLived != c.shortLived || now.Unreported != c.left {
			t.Errorf("%s: got %t and %+v, want %t and %+v", name, shortLived, now.Unreported, c.shortLived, c.left)
		}
	}
}
