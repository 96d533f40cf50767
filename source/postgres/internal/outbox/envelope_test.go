package outbox

import (
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
)

func convertRow(envelope Envelope, payload, headers, trace string) (*relay.Event, error) {
	mapping := Mapping{Preset: Preset{Optional: textParts, TraceColumn: "trace", Envelope: envelope}}
	row := Row{ID: []byte("row"), Payload: []byte(payload), Headers: []byte(headers), Time: time.Unix(1, 0)}
	return mapping.Fit("table", []string{"id", "payload", "headers", "trace"}).Event(&row, [][]byte{[]byte(trace)}, nil, relay.Mark{})
}

func TestRowThatIsNotWatermillsIsADefect(t *testing.T) {
	for _, payload := range []string{``, `secret`, `{"uuid": "secret"}`, `{"destination_topic": "a", "payload": "secret!"}`} {
		if _, err := convertRow(Watermill, payload, "", ""); err == nil || strings.Contains(err.Error(), "secret") {
			t.Errorf("%s: %v", payload, err)
		}
	}
}

func FuzzEnvelopes(f *testing.F) {
	f.Add(`{"destination_topic": "a", "uuid": "u", "payload": "AP8=", "metadata": {"k": "v"}}`, `{"PARTITION_ID": "1"}`, "#now\ntraceparent=00-a\n")
	f.Fuzz(func(t *testing.T, payload, headers, trace string) {
		if event, err := convertRow(Watermill, payload, headers, trace); err == nil && (event.AggregateType == "" || event.Headers[headerIndex(event, watermillIDHeader)].Value != event.ID) {
			t.Fatalf("unwrapped as %+v", event)
		}
		if event, err := convertRow(Eventuate, payload, headers, trace); err == nil && !json.Valid(event.Payload) {
			t.Fatalf("wrapped as %q", event.Payload)
		}
	})
}
