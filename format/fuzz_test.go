package format

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"github.com/relay/relay"
)

func FuzzTemplate(f *testing.F) {
	for _, seed := range []string{"events", "{aggregate_type}.{event_type}", "a{header.h}b", "{", "}", "{}", "{header.}", "{{event_type}}"} {
		f.Add(seed)
	}
	// Each value is its own placeholder, so a template expands to itself.
	event := &relay.Event{AggregateType: "{aggregate_type}", Type: "{event_type}", Headers: []relay.Header{{Name: "h", Value: "{header.h}"}}}
	f.Fuzz(func(t *testing.T, text string) {
		template, err := ParseTemplate(text)
		if err != nil || strings.Contains(text, "slug") {
			return
		}
		if expanded, err := template.Append(nil, event); err == nil && string(expanded) != text || err != nil && !strings.Contains(text, "{header.") {
			t.Fatalf("%q expands to %q, %v", text, expanded, err)
		}
	})
}

func FuzzEnvelope(f *testing.F) {
	f.Add("\x1b\u009b\uffff", []byte("{\n\"a\": \"\u0085\"}"))
	f.Add("", []byte{0xff})
	f.Fuzz(func(t *testing.T, text string, payload []byte) {
		line := Envelope(&relay.Event{AggregateID: text, Payload: payload})
		var decoded envelope
		if err := json.Unmarshal(line, &decoded); err != nil || bytes.ContainsFunc(line, unicode.IsControl) || !utf8.Valid(line) {
			t.Fatalf("%q: %v", line, err)
		}
		if utf8.ValidString(text) && decoded.AggregateID != text || decoded.Payload == nil && !bytes.Equal(decoded.PayloadBase64, payload) {
			t.Fatalf("%q and %q became %s", text, payload, line)
		}
	})
}
