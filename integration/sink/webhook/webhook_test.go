package webhook_test

import (
	"bytes"
	"cmp"
	"crypto/ed25519"
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"io"
	"log"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/relay/relay/format"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/cloudtest"
	"github.com/relay/relay/integration/testbed/hooktest"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/sink/sinktest"
	"github.com/relay/relay/sink/webhook"
)

// newSink signs with the receiver's secret unless the config has others. Its URL follows the receiver's.
func newSink(t *testing.T, receiver *hooktest.Receiver, config webhook.Config) relay.Sink {
	if config.Secret == nil {
		config.Secret = []string{hooktest.Secret}
	}
	if !strings.HasPrefix(config.URL, "http") {
		config.URL = receiver.URL + config.URL
	}
	return testkit.Must(webhook.New(config))(t)
}

func connect(t *testing.T, config webhook.Config) (*hooktest.Receiver, *sinkdriver.Driver) {
	receiver := hooktest.Start(t)
	return receiver, sinkdriver.Connect(t, newSink(t, receiver, config))
}

func subject(t *testing.T, receiver *hooktest.Receiver, config webhook.Config) sinktest.Subject {
	return sinktest.Subject{Sink: newSink(t, receiver, config), Read: sinkdriver.Reader(receiver.Read), TooLarge: hooktest.MaxBody + 1, Deduplicates: true, Hang: func() func() {
		receiver.Fail(func(_ http.ResponseWriter, r *http.Request) bool { <-r.Context().Done(); return true })
		return func() { receiver.Fail(nil) }
	}}
}

func TestConformance(t *testing.T) {
	sinkdriver.Conformance(t, func(t *testing.T) sinktest.Subject { return subject(t, hooktest.Start(t), webhook.Config{}) })
}

// secured speaks HTTP/2, and asks for the identity that it has itself. It keeps to TLS 1.2, which refuses a client within the handshake.
func secured(t *testing.T) (*hooktest.Receiver, *webhook.TLS) {
	receiver, identity := hooktest.New(t), testbed.NewCertificate(t)
	receiver.TLS = &tls.Config{Certificates: []tls.Certificate{identity.Pair}, ClientCAs: identity.Roots, ClientAuth: tls.RequireAndVerifyClientCert, MaxVersion: tls.VersionTLS12}
	receiver.EnableHTTP2, receiver.Config.ErrorLog = true, log.New(io.Discard, "", 0)
	receiver.StartTLS()
	return receiver, &webhook.TLS{CAFile: identity.CertFile, CertFile: identity.CertFile, KeyFile: identity.KeyFile}
}

func TestConformanceOverMutualTLS(t *testing.T) {
	sinkdriver.Conformance(t, func(t *testing.T) sinktest.Subject {
		receiver, files := secured(t)
		return subject(t, receiver, webhook.Config{TLS: files})
	})
}

func TestIdempotencyKeyDropsRetriesButNotReplays(t *testing.T) {
	receiver := hooktest.Start(t)
	sinkdriver.ExpectScopedDeduplication(t, subject(t, receiver, webhook.Config{}))
	if header := receiver.Stored()[0].Header; header.Get("Idempotency-Key") != header.Get("Webhook-Id") || receiver.Repeats.Load() != 2 {
		t.Errorf("%v, and %d repeats", header, receiver.Repeats.Load())
	}
}

func TestEverySecretSigns(t *testing.T) {
	encode := base64.StdEncoding.EncodeToString
	other := "whsec_" + encode(bytes.Repeat([]byte{7}, 24))
	public, private, _ := ed25519.GenerateKey(nil)
	receiver, driver := connect(t, webhook.Config{Secret: []string{other, hooktest.Secret, "whsk_" + encode(private), "whsk_" + encode(private.Seed())}})
	driver.Expect("accepted", sinkdriver.Events("a")...)
	got := receiver.Stored()[0]
	verifier := testkit.Must(standardwebhooks.NewWebhook(other))(t)
	if verifier.Verify(got.Body, got.Header) != nil || verifier.Verify(append(got.Body, ' '), got.Header) == nil {
		t.Error("the other secret's signature does not cover the body")
	}
	content := fmt.Appendf(nil, "%s.%s.%s", got.Header.Get("webhook-id"), got.Header.Get("webhook-timestamp"), got.Body)
	signatures := strings.Split(got.Header.Get("webhook-signature"), " ")
	signature, _ := base64.StdEncoding.DecodeString(strings.TrimPrefix(signatures[2], "v1a,"))
	if !ed25519.Verify(public, content, signature) || signatures[2] != signatures[3] {
		t.Errorf("signatures: %q", signatures)
	}

	_, driver = connect(t, webhook.Config{Secret: []string{other}})
	driver.Expect("misconfigured", sinkdriver.Events("a")...)
	if _, unsigned := connect(t, webhook.Config{Secret: []string{}}); driver.Warned("unsigned_webhook") || !unsigned.Warned("unsigned_webhook") {
		t.Error("the warning is not for unsigned requests alone")
	}
}

func TestWritersHeadersStayText(t *testing.T) {
	receiver := hooktest.Start(t)
	config := webhook.Config{URL: strings.Replace(receiver.URL, "://", "://user:p%2Fw@", 1), Authorization: "key", AuthorizationHeader: "X-Api-Key"}
	event := sinkdriver.Events("a\r\nX-Injected: 1")[0]
	const trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
	event.Headers = []relay.Header{{Name: "traceparent", Value: trace}, {Name: "tracestate", Value: "a\nb"}, {Name: "baggage", Value: "k=a%20b"}}
	for _, name := range []string{"host", "authorization", "x-api-key", "content-length", "webhook-id", "Relay-Id", "ID", "ce-id", "x: y\r\nz"} {
		event.Headers = append(event.Headers, relay.Header{Name: name, Value: "forged"})
	}
	sinkdriver.Connect(t, newSink(t, receiver, config)).Expect("accepted", event)

	header := receiver.Stored()[0].Header
	for name, want := range map[string]string{
		"Authorization": "Basic dXNlcjpwL3c=", "X-Api-Key": "key", "Content-Type": "application/json", "Traceparent": trace, "Baggage": "k=a%20b",
		"Relay-Id": "e1", "Relay-Aggregate-Id": "a%0D%0AX-Injected:%201", "Relay-Header-Tracestate": "a%0Ab", "Relay-Header-Host": "forged",
		"Relay-Headers": "ID=forged&Relay-Id=forged&x%3A+y%0D%0Az=forged",
	} {
		if !slices.Equal(header[name], []string{want}) {
			t.Errorf("%s is %q, want %q", name, header[name], want)
		}
	}
	maps.DeleteFunc(header, func(name string, _ []string) bool { return strings.HasPrefix(name, "Relay-") })
	const others = "Authorization Baggage Content-Length Content-Type Idempotency-Key Traceparent User-Agent Webhook-Id Webhook-Signature Webhook-Timestamp X-Api-Key"
	if got := strings.Join(slices.Sorted(maps.Keys(header)), " "); got != others {
		t.Error(got)
	}
}

func TestHugeHeadersAreNotSent(t *testing.T) {
	receiver, driver := connect(t, webhook.Config{})
	if driver.Expect("rejected", sinkdriver.Events(strings.Repeat("é", 12_000))...); receiver.Requests.Load() > 0 {
		t.Error("it was sent")
	}
}

func TestValuesStayInTheirPlaceInTheURL(t *testing.T) {
	receiver, driver := connect(t, webhook.Config{URL: "/hooks/" + sinkdriver.Secret + "/{event_type}?tenant={header.tenant}&v=1"})
	event := func(value string) *relay.Event {
		event := sinkdriver.Events("a")[0]
		event.ID, event.Type, event.Headers = fmt.Sprint(len(receiver.Stored())), value, []relay.Header{{Name: "tenant", Value: value}}
		return event
	}
	lanes := map[relay.Lane]bool{}
	for value, want := range map[string]string{"a.b-c": "a.b-c", "a/b?c=d&e#f": "a%2Fb%3Fc%3Dd%26e%23f", "é %41+\r\n": "%C3%A9%20%2541%2B%0D%0A", "@a:1": "%40a%3A1"} {
		driver.Expect("accepted", event(value))
		stored, lane := receiver.Stored(), testkit.Must(driver.Lane(t.Context(), event(value)))(t)
		if got := stored[len(stored)-1].Target; got != "/hooks/"+sinkdriver.Secret+"/"+want+"?tenant="+want+"&v=1" || lanes[lane] || strings.Contains(lane.Destination, sinkdriver.Secret) {
			t.Errorf("%q went to %s in lane %v", value, got, lane)
		}
		lanes[lane] = true
	}
	for _, value := range []string{"", ".", "..", "../admin", `..\admin`, "..;", "/", strings.Repeat("x", 4000)} {
		_, err := driver.Lane(t.Context(), event(value))
		sinkdriver.ExpectError(t, err, relay.Rejected, "URL's path")
	}
	_, err := driver.Lane(t.Context(), sinkdriver.Events("a")[0])
	sinkdriver.ExpectError(t, err, relay.Rejected, `no header "tenant"`)
	// The first 1,000 URLs have a lane each, and all others share 1,000 more.
	for i := range 20_000 {
		lanes[testkit.Must(driver.Lane(t.Context(), event(fmt.Sprint(i))))(t)] = true
	}
	if len(lanes) != 2000 {
		t.Errorf("%d lanes", len(lanes))
	}
}

func TestCloudEventsAreReadByTheSDK(t *testing.T) {
	for _, mode := range []string{"", "structured"} {
		receiver, driver := connect(t, webhook.Config{Keys: format.Keys{Format: "cloudevents", CloudEvents: format.CloudEvents{Mode: mode}}})
		for i, each := range cloudtest.Cases() {
			driver.Expect("accepted", each.Event)
			got := receiver.Stored()[i]
			each.Check(t, cmp.Or(mode, "binary"), "ce-", cloudtest.PercentDecoded(t, got.Header, got.Body))
		}
		if header := receiver.Stored()[0].Header; header.Get("Traceparent") == "" || header.Get("Relay-Replay") != "r1" {
			t.Error(header)
		}
	}
}

func TestBadSettings(t *testing.T) {
	const url, secret = "https://127.0.0.1/", sinkdriver.Secret
	var urls []webhook.Config
	for _, bad := range []string{
		"", secret, "ftp://u:" + secret + "@127.0.0.1", "https:///" + secret, "https://u:" + secret + "/x@127.0.0.1", "https://u:12/" + secret + "@127.0.0.1", "https://127.0.0.1:99999",
		"https://{event_type}.localhost/", "https://127.0.0.1{event_type}", url + "{" + secret + "}", url + secret + "}", url + secret + " é/{event_type}", url + "%" + secret, url + "#" + secret,
	} {
		urls = append(urls, webhook.Config{URL: bad})
	}
	sinkdriver.ExpectBadKeys(t, webhook.New, map[string][]webhook.Config{
		"url":                  urls,
		"secret":               {{URL: url, Secret: []string{secret}}, {URL: url, Secret: []string{"whsec_" + secret + "="}}, {URL: url, Secret: []string{"whsk_" + strings.Repeat("A", 86) + "=="}}},
		"authorization":        {{URL: url, Authorization: secret + "\n"}, {URL: "https://u:p@127.0.0.1", Authorization: secret}},
		"authorization_header": {{URL: url, AuthorizationHeader: "X-Key"}, {URL: url, Authorization: secret, AuthorizationHeader: "Webhook-Id"}, {URL: url, Authorization: "a", AuthorizationHeader: "X: " + secret}},
		"tls":                  {{URL: "http://127.0.0.1", TLS: &webhook.TLS{}}},
		"tls.ca_file":          {{URL: url, TLS: &webhook.TLS{CAFile: secret}}},
		"format":               {{URL: url, Keys: format.Keys{Format: "xml"}}},
	})
}

func TestTombstoneOfAChangeIsMarkedNull(t *testing.T) {
	receiver, driver := connect(t, webhook.Config{Keys: format.Keys{Format: "debezium"}})
	events := sinkdriver.Events("a")
	events[0].Payload, events[0].Headers = nil, []relay.Header{{Name: "__relay.key", Value: `{"id":1}`}}
	driver.Expect("accepted", events...)
	if header := receiver.Stored()[0].Header; header.Get("Relay-Encoding") != "null" || header.Get("Content-Type") != "" {
		t.Errorf("got %q", header)
	}
}
