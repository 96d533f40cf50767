// Package hooktest is a webhook's receiver, as docs/reference/sinks.md tells users to write one.
// The Standard Webhooks project's own library checks its signatures.
package hooktest

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

// Secret is the one that the receiver knows.
const Secret = "whsec_cmVsYXktdGVzdC1zZWNyZXQtb2YtMzItYnl0ZXMhISE="

// MaxBody is the size above which the receiver answers 413.
const MaxBody = 1 << 20

// Request is one that the receiver has accepted.
type Request struct {
	// Target is the path and the query, as they were sent.
	Target string
	Header http.Header
	Body   []byte
}

// Receiver drops a request whose webhook-id it has accepted before.
type Receiver struct {
	*httptest.Server
	// Requests counts all that arrive, and Repeats those that were dropped.
	Requests, Repeats atomic.Int64

	verifier *standardwebhooks.Webhook
	mutex    sync.Mutex
	fault    func(http.ResponseWriter, *http.Request) (answered bool)
	stored   []Request
	seen     map[string]bool
}

// New returns a receiver that ends with the test, and has yet to be started.
func New(t testing.TB) *Receiver {
	r := &Receiver{verifier: testkit.Must(standardwebhooks.NewWebhook(Secret))(t), seen: map[string]bool{}}
	r.Server = httptest.NewUnstartedServer(http.HandlerFunc(r.serve))
	t.Cleanup(func() {
		r.CloseClientConnections()
		r.Close()
	})
	return r
}

// Start returns a receiver that serves plain HTTP.
func Start(t testing.TB) *Receiver {
	r := New(t)
	r.Start()
	return r
}

// Fail shows each request to a function first, which reports whether it has answered. Nil heals.
func (r *Receiver) Fail(fault func(http.ResponseWriter, *http.Request) (answered bool)) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.fault = fault
}

func (r *Receiver) serve(w http.ResponseWriter, request *http.Request) {
	r.Requests.Add(1)
	body, err := io.ReadAll(request.Body)
	r.mutex.Lock()
	fault := r.fault
	r.mutex.Unlock()
	switch {
	case err != nil:
		w.WriteHeader(http.StatusRequestTimeout)
	case fault != nil && fault(w, request):
	case request.Method != http.MethodPost:
		w.WriteHeader(http.StatusMethodNotAllowed)
	case len(body) > MaxBody:
		w.WriteHeader(http.StatusRequestEntityTooLarge)
	case r.verifier.Verify(body, request.Header) != nil:
		w.WriteHeader(http.StatusUnauthorized)
	default:
		r.store(Request{request.RequestURI, request.Header, body})
		w.WriteHeader(http.StatusNoContent)
	}
}

func (r *Receiver) store(request Request) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if id := request.Header.Get("webhook-id"); r.seen[id] {
		r.Repeats.Add(1)
	} else {
		r.stored, r.seen[id] = append(r.stored, request), true
	}
}

// Stored returns the accepted requests, in order.
func (r *Receiver) Stored() []Request {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return slices.Clone(r.stored)
}

// Read decodes Stored.
func (r *Receiver) Read() (messages []testbed.Message, failure error) {
	for _, request := range r.Stored() {
		message := testbed.Message{Headers: map[string]string{}, Body: request.Body}
		for name, values := range request.Header {
			var err error
			name, ours := strings.CutPrefix(strings.ToLower(name), "relay-")
			switch writers, isWriters := strings.CutPrefix(name, "header-"); {
			case !ours && (name == "traceparent" || name == "tracestate" || name == "baggage"):
				message.Headers[name] = values[0]
			case !ours:
			case isWriters:
				message.Headers[writers], err = url.PathUnescape(values[0])
			case name == "encoding":
				message.Body = nil
			case name == "headers":
				var packed url.Values
				packed, err = url.ParseQuery(values[0])
				for name := range packed {
					message.Headers[name] = packed.Get(name)
				}
			default:
				message.Headers[strings.ReplaceAll(name, "-", "_")], err = url.PathUnescape(values[0])
			}
			failure = errors.Join(failure, err)
		}
		messages = append(messages, message)
	}
	return messages, failure
}
