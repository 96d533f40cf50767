package admin

import (
	"testing"
	"time"
)

func FuzzPoint(f *testing.F) {
	for _, seed := range []string{"earliest", "checkpoint", "2h", "36500d", "2026-03-01T10:00:00.5+02:00", "0001-01-01T00:00:00Z", "9999-12-31T23:59:59-01:00"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		point, found := fixedPoint(text)
		if !found {
			return
		}
		// A position stores the time as JSON, and the zero time stands for none.
		if _, err := point.Time.MarshalJSON(); err != nil || point.Time.IsZero() == (point.Named == "") || point.Time.Location() != time.UTC {
			t.Errorf("%q is %+v: %v", text, point, err)
		}
	})
}
