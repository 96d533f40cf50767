// Package jsonlines posts events to a URL, one JSON object on each line.
package jsonlines

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
)

// maxLine is the longest line that the server takes.
const maxLine = 1 << 20

// Config has the sink's keys in the config file.
type Config struct {
	Address     string `yaml:"address" relay:"server"`
	format.Keys `yaml:",inline" relay:"headerless"`
}

// New checks the config. It does not connect.
func New(config Config) (relay.Sink, error) {
	var addressErr error
	if _, _, err := net.SplitHostPort(config.Address); err != nil {
		addressErr = &relay.ConfigError{Key: "address", Problem: "required; write it as host:port, like localhost:8080"}
	}
	lines, formatErr := format.New(config.Keys, format.NoHeaders)
	if formatErr == nil && !lines.SelfContained() {
		formatErr = &relay.ConfigError{Key: "format", Problem: "a line must be a JSON object; use envelope or cloudevents"}
	}
	if err := errors.Join(addressErr, formatErr); err != nil {
		return nil, err
	}
	return &sink{address: config.Address, format: lines}, nil
}

type sink struct {
	address string
	format  format.Format
}

func (s *sink) Features() relay.SinkFeatures {
	return relay.SinkFeatures{TypedChanges: s.format.NeedsTypedChanges()}
}

// Connect proves that the server can be reached.
func (s *sink) Connect(ctx context.Context, options relay.WriteOptions) (relay.Writer, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", s.address)
	if err != nil {
		return nil, err
	}
	_ = conn.Close()
	encoder, err := s.format.NewEncoder(ctx, options)
	if err != nil {
		return nil, err
	}
	transport := &http.Transport{MaxIdleConnsPerHost: options.Calls}
	return &writer{url: "http://" + s.address + "/events", encoder: encoder, transport: transport}, nil
}

type writer struct {
	url       string
	encoder   format.Encoder
	transport *http.Transport
}

func (w *writer) Features() relay.WriterFeatures { return relay.WriterFeatures{} }

func (w *writer) Limits() relay.CallLimits { return relay.CallLimits{Events: 100, Bytes: 1 << 20} }

func (w *writer) Lane(context.Context, *relay.Event) (relay.Lane, error) { return relay.Lane{}, nil }

func (w *writer) Close() { w.transport.CloseIdleConnections() }

// Publish sends one request. An event that cannot be sent gets a result of its own.
func (w *writer) Publish(ctx context.Context, _ relay.Lane, events []*relay.Event) []relay.Result {
	results := make([]relay.Result, len(events))
	var body bytes.Buffer
	var sent []int
	for i, event := range events {
		message, err := w.encoder.Encode(ctx, event)
		if err == nil && len(message.Body) > maxLine {
			err = relay.Rejected.Wrap(fmt.Errorf("its line has %d bytes, and the limit is %d", len(message.Body), maxLine))
		}
		if err != nil {
			results[i] = relay.ResultOf(err)
			continue
		}
		body.Write(message.Body)
		body.WriteByte('\n')
		sent = append(sent, i)
	}
	if len(sent) > 0 {
		result := relay.ResultOf(w.post(ctx, &body))
		for _, i := range sent {
			results[i] = result
		}
	}
	return results
}

// post returns an error that has its outcome. One that is not wrapped in an outcome means Retry.
func (w *writer) post(ctx context.Context, body *bytes.Buffer) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, w.url, body)
	if err != nil {
		return relay.Misconfigured.Wrap(err)
	}
	reply, err := w.transport.RoundTrip(request)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	switch reply.StatusCode {
	case http.StatusOK:
		return nil
	case http.StatusTooManyRequests:
		return relay.Throttled.Wrap(errors.New("the server answered 429"))
	case http.StatusNotFound:
		return relay.Misconfigured.Wrap(errors.New("the server has no /events; check address"))
	}
	return fmt.Errorf("the server answered %d", reply.StatusCode)
}
