package jsondepth

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"
)

func nested(depth int, inner string) []byte {
	return []byte(strings.Repeat("[", depth) + inner + strings.Repeat("]", depth))
}

// depthOf is by the standard library's tokens.
func depthOf(valid []byte) (deepest int) {
	decoder := json.NewDecoder(bytes.NewReader(valid))
	decoder.UseNumber()
	for depth := 0; ; deepest = max(deepest, depth) {
		switch token, err := decoder.Token(); {
		case err != nil:
			return deepest
		case token == json.Delim('[') || token == json.Delim('{'):
			depth++
		case token == json.Delim(']') || token == json.Delim('}'):
			depth--
		}
	}
}

func FuzzTruncate(f *testing.F) {
	for _, seed := range []string{`1`, `[[]]`, `{"a":[[1],"]"],"b":{"c":{}}}`, `"[[[\"["`, `["\\",[[[]]]]`, `]]]`, `[[["`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, inner string) {
		text := nested(Max-2, inner)
		shallow, tooDeep := Truncate(text)
		if !json.Valid(text) {
			return
		}
		if depth := depthOf(text); tooDeep != (depth > Max) || !json.Valid(shallow) || depthOf(shallow) != min(depth, Max) || !tooDeep && !bytes.Equal(shallow, text) {
			t.Fatalf("%q is %d deep, and became %s", inner, depth, bytes.Trim(shallow, "[]"))
		}
	})
}
