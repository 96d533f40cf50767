package outline

import (
	"bytes"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/relay/relay/internal/jsondepth"
)

func TestOutlineKeepsOnlyWhatNamesTheEvent(t *testing.T) {
	long := strings.Repeat("x", 2*longestMember)
	var outline Writer
	for _, part := range []string{
		`{"payload": {"id": "inner", "text": "` + long + `\"}, "}, "` + long + `": 1,`,
		`"aggregate\u005fid" : "a, \"b\"", "id": 1, "id": "` + long + `", "event_type": 7}`,
	} {
		_, _ = outline.Write([]byte(part))
	}
	if got, want := string(outline.Object()), `{"aggregate_id":"a, \"b\"","event_type":7}`; got != want {
		t.Errorf("got %.200s, want %s", got, want)
	}
	if cap(outline.member) > 2*longestMember {
		t.Errorf("it holds %d bytes", cap(outline.member))
	}
}

// FuzzOutline holds an outline to encoding/json's reading of the whole text.
func FuzzOutline(f *testing.F) {
	f.Add([]byte(`{"payload": [{"id": 1}, "]\\"], "\u0069d": "a b", "aggregate_id": {"x": [1, 2]}, "event_type": null}`), 9)
	f.Add([]byte(`]:,"id":}{`), 1)
	f.Fuzz(func(t *testing.T, text []byte, step int) {
		var outline Writer
		for part := range slices.Chunk(text, max(step, 1)) {
			_, _ = outline.Write(part)
		}
		var got, want map[string]json.RawMessage
		if jsondepth.Exceeded(text) {
			return
		}
		if err := json.Unmarshal(outline.Object(), &got); err != nil {
			t.Fatalf("%s: %v", outline.Object(), err)
		}
		if json.Unmarshal(text, &want) != nil || len(text) > longestMember {
			return
		}
		maps.DeleteFunc(want, func(name string, _ json.RawMessage) bool { return !slices.Contains(outlineKeys, name) })
		if !maps.EqualFunc(got, want, func(kept, whole json.RawMessage) bool {
			var compact bytes.Buffer
			return json.Compact(&compact, whole) == nil && bytes.Equal(kept, compact.Bytes())
		}) {
			t.Errorf("got %s, want %s", got, want)
		}
	})
}
