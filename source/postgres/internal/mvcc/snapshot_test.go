package mvcc

import (
	"slices"
	"testing"
)

func FuzzParseSnapshot(f *testing.F) {
	for _, seed := range []string{"10:20:10,14", "5:5:", "", "1:2", "3:1:", "1:9:4,2"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		snapshot, err := ParseSnapshot(text)
		if err == nil && (!snapshot.Covers(snapshot) || snapshot.Sees(snapshot.Xmax) || slices.ContainsFunc(snapshot.Open, snapshot.Sees)) {
			t.Fatalf("%q is %+v", text, snapshot)
		}
	})
}
