// Package endpoint implements the webhook sink.
package endpoint

import (
	"context"
	"crypto/tls"
	"fmt"
	"hash/crc32"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/sink/internal/tlsx"
)

const (
	// maxReply bounds a reply's headers, and what is read of its body to keep the connection.
	maxReply = 64 << 10
	// maxLanes bounds what events can make the route remember. Further URLs share as many lanes again.
	maxLanes, maxLaneName = 1000, 200
	// idleFor is under the five seconds after which several common servers close an idle connection.
	idleFor = 4 * time.Second
	// goneFor is how long a URL that answered 410 gets no request. Standard Webhooks asks senders to stop at that status.
	goneFor = time.Hour
)

// Sink implements relay.Sink.
type Sink struct {
	Address     *Address
	Keys        []Key
	Credentials []relay.Header
	Format      format.Format
	TLS         *tlsx.Files

	// goneUntil outlasts the writer, because the route connects a new one every few seconds while it is halted.
	goneUntil atomic.Pointer[time.Time]
}

// defaultTimeout follows Standard Webhooks, which advises 15 to 30 seconds.
const defaultTimeout = 15 * time.Second

// Features implements relay.Sink.
func (s *Sink) Features() relay.SinkFeatures {
	return relay.SinkFeatures{DefaultTimeout: defaultTimeout, TypedChanges: s.Format.NeedsTypedChanges()}
}

type writer struct {
	sink    *Sink
	encoder format.Encoder
	// transport is used without an http.Client, which would follow redirects and put the URL in errors.
	transport *http.Transport
	scope     string
	lanes     map[string]bool
}

// Connect proves that the host can be reached and trusted. It sends no request, since any would be an event.
func (s *Sink) Connect(ctx context.Context, options relay.WriteOptions) (relay.Writer, error) {
	if until := s.goneUntil.Load(); until != nil && time.Now().Before(*until) {
		return nil, relay.Misconfigured.Wrap(fmt.Errorf("%s answered 410 Gone, so relay sends nothing until %s; "+
			"change url, or restart relay to try again sooner",
			s.Address, until.UTC().Format(time.RFC3339)))
	}
	security, err := s.TLS.Load()
	if err != nil {
		return nil, relay.Misconfigured.Wrap(err)
	}
	if err := s.reach(ctx, security); err != nil {
		return nil, s.Address.explain(ctx, err)
	}
	if len(s.Keys) == 0 && len(s.Credentials) == 0 && (s.TLS == nil || s.TLS.CertFile == "") {
		options.Warn("unsigned_webhook", "requests carry no signature or credential, so the receiver cannot tell them from forged ones; "+
			"set secret")
	}
	plain := &net.Dialer{Timeout: options.Timeout}
	encoder, err := s.Format.NewEncoder(ctx, options)
	if err != nil {
		return nil, err
	}
	w := &writer{sink: s, encoder: encoder, scope: options.Scope, lanes: map[string]bool{}, transport: &http.Transport{
		Proxy:                  http.ProxyFromEnvironment,
		DialContext:            plain.DialContext,
		TLSClientConfig:        security,
		TLSHandshakeTimeout:    options.Timeout,
		ForceAttemptHTTP2:      true,
		HTTP2:                  &http.HTTP2Config{SendPingTimeout: options.Timeout, PingTimeout: options.Timeout},
		MaxIdleConnsPerHost:    max(options.Calls, 256), // The route's limit may be raised without a new writer.
		IdleConnTimeout:        idleFor,
		MaxResponseHeaderBytes: maxReply,
		DisableCompression:     true,
	}}
	if security != nil {
		w.transport.DialTLSContext = tlsx.Dial(plain, security, s.TLS.Load, "h2", "http/1.1")
	}
	return w, nil
}

// reach opens and closes a connection to the host. It skips a host behind a proxy, which the first request tests instead.
func (s *Sink) reach(ctx context.Context, security *tls.Config) error {
	if proxy, err := http.ProxyFromEnvironment(&http.Request{URL: s.Address.origin}); proxy != nil || err != nil {
		return err
	}
	dial := new(net.Dialer).DialContext
	if s.Address.Secure() {
		dial = (&tls.Dialer{Config: security}).DialContext
	}
	conn, err := dial(ctx, "tcp", s.Address.hostPort())
	if err == nil {
		_ = conn.Close()
	}
	return err
}

func (*writer) Features() relay.WriterFeatures { return relay.WriterFeatures{} }

// Limits give each event a call, so the route's limit on calls is the limit on requests.
func (w *writer) Limits() relay.CallLimits { return relay.CallLimits{Events: 1, Bytes: 1} }

// Lane gives each URL of a template its own, so that one that hangs cannot take every call.
func (w *writer) Lane(_ context.Context, event *relay.Event) (relay.Lane, error) {
	if !w.sink.Address.templated {
		return relay.Lane{}, nil
	}
	_, chosen, err := w.sink.Address.resolve(event)
	if err != nil {
		return relay.Lane{}, relay.Rejected.Wrap(err)
	}
	if !w.lanes[chosen] && (len(w.lanes) == maxLanes || len(chosen) > maxLaneName) {
		return relay.Lane{Destination: fmt.Sprint("other URLs, group ", crc32.ChecksumIEEE([]byte(chosen))%maxLanes)}, nil
	}
	w.lanes[chosen] = true
	return relay.Lane{Destination: chosen}, nil
}

func (w *writer) Close() { w.transport.CloseIdleConnections() }

func (w *writer) Publish(ctx context.Context, _ relay.Lane, events []*relay.Event) []relay.Result {
	results := make([]relay.Result, len(events))
	for i, event := range events {
		results[i] = w.post(ctx, event)
	}
	return results
}

func (w *writer) post(ctx context.Context, event *relay.Event) relay.Result {
	message, err := w.encoder.Encode(ctx, event)
	if err != nil {
		return relay.ResultOf(err)
	}
	request, err := w.request(ctx, event, message)
	if err != nil {
		return relay.Result{Outcome: relay.Rejected, Err: err}
	}
	reply, err := w.transport.RoundTrip(request)
	if err != nil {
		return relay.ResultOf(w.sink.Address.explain(ctx, err))
	}
	defer reply.Body.Close()
	if reply.StatusCode != http.StatusSwitchingProtocols { // That reply's body is the connection, with no deadline.
		_, _ = io.CopyN(io.Discard, reply.Body, maxReply)
	}
	result := w.sink.Address.resultOf(reply, time.Now())
	if reply.StatusCode == http.StatusGone && result.Outcome == relay.Misconfigured {
		w.sink.goneUntil.Store(new(time.Now().Add(goneFor)))
	}
	if result.Outcome == relay.Accepted {
		w.sink.goneUntil.Store(nil) // Any 410 was for one event.
	}
	return result
}
