package tablehistory

import (
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/positions"
)

func FuzzRange(f *testing.F) {
	f.Add(`{"kind":"postgres-rows","version":1,"origin":"o","since":"2026-03-01T10:00:00Z","parts":[{"first":3,"last":9,"new":"5:9:"}],"whole":{"first":1,"last":9}}`)
	f.Fuzz(func(t *testing.T, text string) {
		at, err := parseRange(relay.Position(text))
		if err != nil {
			return
		}
		progress, _ := Progress(relay.Position(text))
		if again, err := parseRange(positions.Encode(at)); err != nil || positions.Encode(again) != positions.Encode(at) || !(progress >= 0 && progress <= 1) {
			t.Fatalf("%s came back as %s, at %v", text, positions.Encode(again), progress)
		}
	})
}
