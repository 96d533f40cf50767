// Package natstest runs the real NATS server in the test's process. It is apart
// from the testbed so that only the tests that need the server build it.
package natstest

import (
	"context"
	"encoding/json"
	"errors"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

// Server has JetStream on, and lasts until the test ends.
type Server struct {
	Port int
	URL  string

	t       testing.TB
	options server.Options
	running *server.Server
}

// Start takes a function that changes the server's options, or nil.
func Start(t testing.TB, change func(*server.Options)) *Server {
	t.Helper()
	s := &Server{Port: testbed.FreePort(), t: t}
	s.URL = "nats://" + testbed.Loopback(s.Port)
	s.options = server.Options{Host: "127.0.0.1", Port: s.Port, JetStream: true, StoreDir: t.TempDir(), NoSigs: true, NoLog: true, AuthTimeout: 60, TLSTimeout: 60}
	if change != nil {
		change(&s.options)
	}
	s.Restart()
	t.Cleanup(s.Stop)
	return s
}

// Stop keeps the streams for Restart.
func (s *Server) Stop() {
	s.running.Shutdown()
	s.running.WaitForShutdown()
}

// Restart follows Stop.
func (s *Server) Restart() {
	s.t.Helper()
	s.running = testkit.Must(server.NewServer(s.options.Clone()))(s.t)
	if s.running.Start(); !s.running.ReadyForConnections(testkit.Patience) {
		s.t.Fatal("the NATS server did not start")
	}
}

// Reaches reports whether the server knows of a subscriber to the subject, here or behind a leaf node's connection.
func (s *Server) Reaches(subject string) bool {
	return s.running.GlobalAccount().SubscriptionInterest(subject)
}

// Client is connected until the test ends.
func (s *Server) Client(options ...nats.Option) jetstream.JetStream {
	s.t.Helper()
	conn := testbed.Own(nats.Connect(s.URL, append(options, nats.Timeout(testkit.Patience), nats.NoReconnect())...))(s.t)
	return testkit.Must(jetstream.New(conn, jetstream.WithDefaultTimeout(testkit.Patience)))(s.t)
}

// NewStream creates the stream "events", on the subjects "events.>", with any further settings.
func (s *Server) NewStream(config jetstream.StreamConfig, options ...nats.Option) jetstream.Stream {
	s.t.Helper()
	config.Name, config.Subjects = "events", []string{"events.>"}
	return testkit.Must(s.Client(options...).CreateStream(s.t.Context(), config))(s.t)
}

// Stored returns all that the stream "events" holds, in order.
func (s *Server) Stored() (stored []*jetstream.RawStreamMsg, _ error) {
	ctx, cancel := context.WithTimeout(context.Background(), testkit.Patience)
	defer cancel()
	stream, err := s.Client().Stream(ctx, "events")
	if err != nil {
		return nil, err
	}
	for sequence := uint64(1); sequence <= stream.CachedInfo().State.LastSeq; sequence++ {
		if message, err := stream.GetMsg(ctx, sequence); err == nil {
			stored = append(stored, message)
		} else if !errors.Is(err, jetstream.ErrMsgNotFound) {
			return nil, err
		}
	}
	return stored, nil
}

// Read decodes Stored by following docs/reference/sinks.md.
func (s *Server) Read() ([]testbed.Message, error) {
	stored, err := s.Stored()
	messages := make([]testbed.Message, len(stored))
	for i, raw := range stored {
		message := testbed.Message{Headers: map[string]string{}, Body: append([]byte{}, raw.Data...)}
		for name, values := range raw.Header {
			if name != "Nats-Msg-Id" && name != "encoding" && name != "headers" {
				message.Headers[name] = values[len(values)-1]
			}
		}
		if raw.Header.Get("encoding") == "null" {
			message.Body = nil
		}
		if packed := raw.Header.Get("headers"); packed != "" {
			err = errors.Join(err, json.Unmarshal([]byte(packed), &message.Headers))
		}
		messages[i] = message
	}
	return messages, err
}
