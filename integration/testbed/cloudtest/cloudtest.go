// Package cloudtest reads what a sink sent with the official CloudEvents SDK.
package cloudtest

import (
	"bytes"
	"io"
	"maps"
	"net/http"
	"strings"
	"testing"

	"github.com/cloudevents/sdk-go/v2/binding"
	cehttp "github.com/cloudevents/sdk-go/v2/protocol/http"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/internal/testkit"
)

// Case is an event, and what a consumer should find beside its id, time, sequence and data.
type Case struct {
	Event *relay.Event

	source, contentType string
	extensions          map[string]any
}

// Cases have an aggregate each, and ids from e1 up.
func Cases() []Case {
	events := sinkdriver.Events("a", "b", "c", "d", "e", "f", "")
	events[0].Replay, events[0].Payload = "r1", []byte(`{"n":9007199254740993,"d":1.10,"s":"<é>"}`)
	events[0].Headers = []relay.Header{
		{Name: "Tenant-ID", Value: "acme"}, {Name: "traceparent", Value: "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"},
		{Name: "ce_id", Value: "own"}, {Name: "source", Value: "forged"}, {Name: "data", Value: "forged"}, {Name: "re-play", Value: "forged"},
	}
	events[1].Payload = []byte{0, 0xff}
	events[2].Payload, events[2].AggregateType = []byte("plain é\n"), "a/b:c"
	events[3].Payload = nil
	events[4].Payload, events[4].Headers = []byte("<seat/>"), []relay.Header{{Name: "Content-Type", Value: "application/xml"}}
	events[5].Headers = []relay.Header{{Name: "content-type", Value: "application/cloudevents+json"}}
	return []Case{
		{events[0], "/flight", "application/json", map[string]any{"replay": "r1", "tenantid": "acme", "traceparent": events[0].Headers[1].Value, "ceid": "own"}},
		{events[1], "/flight", "application/octet-stream", nil},
		{events[2], "/a%2Fb%3Ac", "text/plain; charset=utf-8", nil},
		{events[3], "/flight", "", nil},
		{events[4], "/flight", "application/xml", nil},
		{events[5], "/flight", "application/json", nil},
		{events[6], "/flight", "application/json", nil},
	}
}

// Check fails the test unless the message is the case's event, in the mode "binary" or "structured". The SDK's core
// has a reader only for HTTP, so headers with the binding's prefix are handed to it under HTTP's.
func (c Case) Check(t *testing.T, mode, prefix string, message testbed.Message) {
	t.Helper()
	header := http.Header{}
	for name, value := range message.Headers {
		if attribute, found := strings.CutPrefix(name, prefix); found {
			header.Set("ce-"+attribute, value)
		} else if name == "content-type" {
			header.Set(name, value)
		}
	}
	received := cehttp.NewMessage(header, io.NopCloser(bytes.NewReader(message.Body)))
	if got := received.ReadEncoding().String(); got != mode {
		t.Fatalf("event %s is %s, not %s: %v", c.Event.ID, got, mode, message.Headers)
	}
	got, want := testkit.Must(binding.ToEvent(t.Context(), received))(t), c.Event
	testkit.Check(t, got.Validate())
	extensions := map[string]any{"sequence": want.Sequence, "aggregatetype": want.AggregateType}
	if maps.Copy(extensions, c.extensions); want.AggregateID != "" {
		extensions["partitionkey"] = want.AggregateID
	}
	if got.SpecVersion() != "1.0" || got.ID() != want.ID || got.Source() != c.source || got.Type() != want.Type || got.Subject() != want.AggregateID ||
		!got.Time().Equal(want.Time) || got.DataContentType() != c.contentType || !bytes.Equal(got.Data(), want.Payload) || !maps.Equal(got.Extensions(), extensions) {
		t.Errorf("the SDK read\n%s\nfrom %+v", got, want)
	}
}
