package outbox

import (
	"encoding/json"
	"slices"
	"testing"

	"github.com/relay/relay/internal/jsondepth"

	"github.com/relay/relay"
)

func FuzzParseHeaders(f *testing.F) {
	for _, seed := range []string{
		`{"a": "b", "n": 1.10, "z": null, "o": {"k": []}}`, `null`, `[]`, `{"a":`, `{} x`, `{"a":"\ud800"}`,
		`[{"key": "a", "value": 1}, ["b", null], null, {"c": "d"}]`, `"{\"a\": 1}"`, `"a"=>"\"", "b"=>NULL`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		headers, err := ParseHeaders(text)
		if err != nil && len(text) < jsondepth.Max {
			t.Fatalf("%q: %v", text, err)
		}
		var want map[string]json.RawMessage
		if json.Unmarshal(text, &want) != nil {
			return
		}
		for _, header := range headers {
			if want[header.Name] == nil {
				t.Fatalf("%q has no header %q", text, header.Name)
			}
		}
	})
}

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

func FuzzExcerpt(f *testing.F) {
	f.Add(`{"kind":"postgres-rows","version":1,"origin":"o","since":"2026-03-01T10:00:00Z","parts":[{"first":3,"last":9,"new":"5:9:"}],"whole":{"first":1,"last":9}}`)
	f.Fuzz(func(t *testing.T, text string) {
		at, isOne := parseExcerpt(relay.Position(text))
		if !isOne {
			return
		}
		progress, _ := ExcerptProgress(relay.Position(text))
		if again, isOne := parseExcerpt(at.position()); !isOne || again.position() != at.position() || !(progress >= 0 && progress <= 1) {
			t.Fatalf("%s came back as %s, at %v", text, again.position(), progress)
		}
	})
}
