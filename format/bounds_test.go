package format

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/jsondepth"
)

func nested(depth int, inner string) []byte {
	return []byte(strings.Repeat("[", depth) + inner + strings.Repeat("]", depth))
}

func TestPayloadNestedTooDeepIsSentWholeButNotAsJSON(t *testing.T) {
	for depth, asJSON := range map[int]bool{jsondepth.Max: true, jsondepth.Max + 1: false, 10_000: false, 1_000_000: false} {
		event := &relay.Event{ID: "e", Payload: nested(depth, `"[\"{"`)}
		for _, keys := range []Keys{{Format: "envelope"}, cloudKeys("structured", "")} {
			body := encode(t, keys, NoHeaders, event).Body
			var got struct {
				Payload, Data json.RawMessage
				PayloadBytes  []byte `json:"payload_base64"`
			}
			if err := json.Unmarshal(body, &got); err != nil || Identify(nil, body).ID != "e" {
				t.Fatalf("%d deep in %s cannot be read back: %v", depth, keys.Format, err)
			}
			whole := string(got.Payload) + string(got.Data) + string(got.PayloadBytes)
			var text string
			if json.Unmarshal(got.Data, &text) == nil {
				whole = text
			}
			if embedded := bytes.Contains(body, event.Payload); embedded != asJSON || whole != string(event.Payload) {
				t.Errorf("%d deep in %s: %.200s", depth, keys.Format, body)
			}
		}
	}
}
