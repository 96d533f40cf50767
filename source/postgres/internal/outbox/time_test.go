package outbox

import (
	"testing"
	"time"

	"github.com/relay/relay"
)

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

func FuzzEventHasAUsableTime(f *testing.F) {
	for _, seed := range []string{"", ".", "-0.5", "1.7e+15", "1e+999999999", "-9223372036854775808", "9999-12-31 23:59:59-12", "2001-02-03T04:05:06"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		row := Row{AggregateType: []byte("t"), EventType: []byte("e"), Time: ParseTime(text, time.FixedZone("", -7200))}
		if event, err := row.Event(nil, relay.Mark{}); err != nil || !usableTime(event.Time) {
			t.Errorf("%q gives %s, %v", text, event.Time, err)
		}
	})
}

func TestByteaThatIsNotInHexIsAnError(t *testing.T) {
	var conversion Conversion
	conversion.kinds[Payload] = byteaKind
	// With bytea_output escape, the first would be the four bytes as they stand.
	for _, text := range []string{"cafe", `\001`, `\xf`, `\xzz`, ""} {
		if conversion.Apply(&Row{Payload: []byte(text)}) == nil {
			t.Errorf("%q passed", text)
		}
	}
}
