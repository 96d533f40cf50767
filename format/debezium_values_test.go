package format

import (
	"encoding/json"
	"testing"
	"unicode/utf8"

	"github.com/relay/relay"
)

// FuzzDebeziumValue wants valid JSON from any text as any type. TestBesideDebezium checks the values.
func FuzzDebeziumValue(f *testing.F) {
	for _, seed := range []string{
		"", "-123.450", "NaN", "1e+100", "0044-03-15 12:00:00.5+05:30 BC", "-infinity", "178000000 years -2 mons +3 days -04:05:06.7",
		`"a"=>"1", "b"=>NULL`, `"a"`, "(1,NaN)", "[0:1]={1.5,NULL}", "{{1},{2}}", `\x0`, "-$1,000.00",
	} {
		f.Add(seed, int32(-1))
		f.Add(seed, int32(2))
	}
	f.Fuzz(func(t *testing.T, text string, scale int32) {
		if !utf8.ValidString(text) {
			return
		}
		for _, kind := range []relay.Kind{
			relay.KindMap, relay.KindFloat64, relay.KindDecimal, relay.KindMoney, relay.KindBytes, relay.KindBits, relay.KindDate, relay.KindTime,
			relay.KindTimeTZ, relay.KindTimestamp, relay.KindTimestampTZ, relay.KindInterval, relay.KindPoint,
		} {
			for _, delimiter := range []byte{0, ','} {
				columnType := relay.ColumnType{Kind: kind, Delimiter: delimiter, Precision: scale, Scale: scale % 2048}
				out := appendDebeziumValue([]byte("["), columnType, relay.Value{State: relay.ValueText, Text: []byte(text)})
				out = appendUnavailable(append(appendZero(append(out, ','), columnType), ','), columnType)
				if !json.Valid(append(out, ']')) {
					t.Fatalf("%q as type %d became %s", text, kind, out)
				}
			}
		}
	})
}
