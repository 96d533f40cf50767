package outboxrow

import (
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/jsondepth"
)

func convertRow(envelope Envelope, payload, headers, trace string) (*relay.Event, error) {
	mapping := Mapping{Preset: Preset{Optional: textParts, TraceColumn: "trace", Envelope: envelope}}
	row := Row{ID: []byte("row"), Payload: []byte(payload), Headers: []byte(headers), Time: time.Unix(1, 0)}
	decoded := mapping.Fit("table", []string{"id", "payload", "headers", "trace"}).Decode(&row, [][]byte{[]byte(trace)}, nil, relay.Mark{})
	return decoded.Event, decoded.Err
}

func TestRowThatIsNotWatermillsIsAStub(t *testing.T) {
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

func FuzzEventHasAUsableTime(f *testing.F) {
	for _, seed := range []string{"", ".", "-0.5", "1.7e+15", "1e+999999999", "-9223372036854775808", "9999-12-31 23:59:59-12", "2001-02-03T04:05:06"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		row := Row{AggregateType: []byte("t"), EventType: []byte("e"), Time: ParseTime(text, time.FixedZone("", -7200))}
		if got := row.Decode(nil, relay.Mark{}); got.Err != nil || !UsableTime(got.Event.Time) {
			t.Errorf("%q gives %s, %v", text, got.Event.Time, got.Err)
		}
	})
}
