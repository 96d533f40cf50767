package endpoint

import (
	"bufio"
	"bytes"
	"net/http"
	"net/textproto"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/testkit"
)

func FuzzKey(f *testing.F) {
	for _, seed := range []string{"whsec_" + strings.Repeat("A", 32), "whsk_" + strings.Repeat("A", 43) + "=", "whsk_", "!"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, secret string) {
		if key, err := ParseKey(secret); err == nil && (!strings.HasPrefix(key(nil), "v1") || key(nil) == key([]byte("other"))) {
			t.Errorf("%q signs as %q", secret, key(nil))
		}
	})
}

func FuzzRetryAfter(f *testing.F) {
	f.Add("99999999999999999999999", "")
	f.Add("Fri, 31 Dec 9999 23:59:59 GMT", "Mon, 01 Jan 0001 00:00:00 GMT")
	f.Fuzz(func(t *testing.T, after, date string) {
		if wait, asked := retryAfter(http.Header{"Retry-After": {after}, "Date": {date}}, time.Unix(1e9, 0)); wait < 0 || !asked && wait != 0 {
			t.Errorf("%q at %q is a wait of %s", after, date, wait)
		}
	})
}

// FuzzEventHeaders checks that a server reads the headers as they were set, and none but relay's.
func FuzzEventHeaders(f *testing.F) {
	for _, name := range []string{"authorization", "Host", "traceparent", "ce-id", "content-type", "a\r\nb"} {
		f.Add(name, " v\r\nX-Added: 1")
	}
	f.Fuzz(func(t *testing.T, name, value string) {
		event := &relay.Event{ID: value, AggregateType: value, AggregateID: value, Type: value, Sequence: "1", Headers: []relay.Header{{Name: name, Value: value}}}
		for _, keys := range []format.Keys{{}, {Format: "cloudevents"}} {
			sinkFormat, err := format.New(keys, format.HTTP)
			if err != nil {
				t.Fatal(err)
			}
			set, sent := http.Header{}, &bytes.Buffer{}
			encoder := testkit.Must(sinkFormat.NewEncoder(t.Context(), relay.WriteOptions{}))(t)
			(&writer{sink: &Sink{Format: sinkFormat}}).addEventHeaders(set, testkit.Must(encoder.Encode(t.Context(), event))(t).Headers)
			_ = set.Write(sent) // A buffer takes everything.
			sent.WriteString("\r\n")
			got, err := textproto.NewReader(bufio.NewReader(sent)).ReadMIMEHeader()
			if err != nil || len(got) != len(set) {
				t.Fatalf("%q reads as %q: %v", set, got, err)
			}
			for name := range set {
				if got.Get(name) != set.Get(name) || IsFreeHeader(name) {
					t.Errorf("%s is set to %q and reads as %q", name, set.Get(name), got.Get(name))
				}
			}
		}
	})
}
