package jsonlines

import (
	"bytes"
	"io"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/relay/relay/sink/sinktest"
)

func TestConformance(t *testing.T) {
	sinktest.Run(t, func(t *testing.T) sinktest.Subject {
		store := &store{}
		server := httptest.NewServer(store)
		t.Cleanup(server.Close)
		sink, err := New(Config{Address: server.Listener.Addr().String()})
		if err != nil {
			t.Fatal(err)
		}
		return sinktest.Subject{Sink: sink, Read: store.read, Hang: store.hang, TooLarge: maxLine}
	})
}

// store is the destination.
type store struct {
	hung  atomic.Bool
	mutex sync.Mutex
	lines []byte
}

func (s *store) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	body, err := io.ReadAll(request.Body)
	if err != nil {
		w.WriteHeader(http.StatusBadRequest)
		return
	}
	if s.hung.Load() {
		<-request.Context().Done()
		return
	}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.lines = append(s.lines, body...)
}

func (s *store) hang() (resume func()) {
	s.hung.Store(true)
	return func() { s.hung.Store(false) }
}

func (s *store) read() (messages []sinktest.Message, _ error) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	for line := range bytes.Lines(s.lines) {
		message, err := sinktest.DecodeEnvelope(line)
		if err != nil {
			return nil, err
		}
		messages = append(messages, message)
	}
	return messages, nil
}
