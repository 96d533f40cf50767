package format

import (
	"encoding/json"
	"slices"
	"testing"
	"unicode/utf8"

	"github.com/relay/relay"

	"github.com/jackc/pgx/v5/pgtype"
)

// FuzzTextArray wants valid JSON from any text, and the same elements back from an array that pgx has written.
func FuzzTextArray(f *testing.F) {
	for _, seed := range []string{`{a,"b\"",NULL}`, "{{1},{2}}", "{", "{}}", "{,}", `{"a"b}`, "[0:0]={1}", "NULL", "", "\x1b"} {
		f.Add(seed, "x y")
	}
	texts := relay.ColumnType{Delimiter: ','}
	f.Fuzz(func(t *testing.T, first, second string) {
		if !utf8.ValidString(first) || !utf8.ValidString(second) {
			return
		}
		for _, kind := range []relay.ColumnType{texts, {Kind: relay.KindTimestampTZ}} {
			if out := AppendValue(nil, kind, []byte(first)); !json.Valid(out) {
				t.Fatalf("%q became %s", first, out)
			}
		}
		elements := []string{first, second}
		array, err := pgtype.NewMap().Encode(pgtype.TextArrayOID, pgtype.TextFormatCode, elements, nil)
		var back []string
		if out := AppendValue(nil, texts, array); err != nil || json.Unmarshal(out, &back) != nil || !slices.Equal(back, elements) {
			t.Fatalf("%s became %s: %v", array, out, err)
		}
	})
}
