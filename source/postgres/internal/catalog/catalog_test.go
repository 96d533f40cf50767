package catalog

import (
	"slices"
	"testing"
	"time"

	"github.com/relay/relay/source/internal/outboxrow"
)

func FuzzParseName(f *testing.F) {
	for _, seed := range []string{"outbox", "app.Outbox", `"a.b"."c""d"`, `"`, "a.b.c", "$relay$", "."} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		name, err := ParseName(text)
		if err != nil {
			return
		}
		if again, err := ParseName(name.SQL()); err != nil || len(name) == 0 || !slices.Equal(again, name) {
			t.Fatalf("%q is %q, but its SQL reads as %q, %v", text, name, again, err)
		}
	})
}

func TestParsePrinted(t *testing.T) {
	for text, want := range map[string]time.Time{
		"2030-01-31 12:00:05.000123+00": time.Date(2030, 1, 31, 12, 0, 5, 123_000, time.UTC),
		"2030-01-31 12:00:05":           time.Date(2030, 1, 31, 12, 0, 5, 0, time.UTC),
		"2030-01-31 12:00:05+02":        {},
		"0044-03-15 12:00:00+00 BC":     {},
		"12030-01-31 12:00:05+00":       {},
		"infinity":                      {},
	} {
		if got := parsePrinted([]byte(text)); !got.Equal(want) {
			t.Errorf("%s gives %s", text, got)
		}
	}
}

func TestByteaThatIsNotInHexIsAnError(t *testing.T) {
	var conversion Conversion
	conversion.kinds[outboxrow.Payload] = byteaKind
	// With bytea_output escape, the first would be the four bytes as they stand.
	for _, text := range []string{"cafe", `\001`, `\xf`, `\xzz`, ""} {
		if conversion.Apply(&outboxrow.Row{Payload: []byte(text)}) == nil {
			t.Errorf("%q passed", text)
		}
	}
}
