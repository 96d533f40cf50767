// Package fakeput is an EventBridge bus and a Kinesis stream for what their emulators
// cannot show: AWS's documented limits, and failures on cue. Both speak JSON 1.1 and answer
// for entries by position. It shares no code with the sinks that it checks.
package fakeput

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"

	"github.com/relay/relay/integration/testbed"
)

// Name is that of the one bus and the one stream.
const Name = "events"

// Entry is an event or a record.
type Entry struct {
	Source, DetailType, Detail, EventBusName string
	Time                                     float64

	PartitionKey string
	Data         []byte
}

// Fault is an error for a request. The zero Fault is none.
type Fault struct {
	Code, Message string
	Status        int
}

// Blank, as an entry's code, drops it and leaves its result empty. Omit leaves its result out.
const (
	Blank = "blank"
	Omit  = "omit"
)

// Behaviour says how the service differs from a healthy one. Any field may be zero.
type Behaviour struct {
	// Deleted takes the bus or the stream away.
	Deleted bool
	// Created is the bus's time of creation, in seconds since 1970.
	Created float64
	// MaxRecordKiB and Distribution are the stream's settings.
	MaxRecordKiB int
	Distribution string
	// OnDescribe and OnPut see each such request first. They may block.
	OnDescribe func() Fault
	OnPut      func(*http.Request, []Entry) Fault
	// OnEntry returns the error code of a valid entry, or "". Calls of it do not overlap.
	OnEntry func(Entry) string
}

// Service is the server.
type Service struct {
	Endpoint string

	server    *httptest.Server
	mutex     sync.Mutex
	behaviour Behaviour
	stored    []Entry
	puts      int
}

// Start serves on loopback.
func Start(behaviour Behaviour) (*Service, error) {
	s := &Service{behaviour: behaviour}
	s.server = httptest.NewServer(http.HandlerFunc(s.serve))
	s.Endpoint = s.server.URL
	return s, nil
}

// Close stops the server.
func (s *Service) Close() {
	s.server.CloseClientConnections()
	s.server.Close()
}

// Behave replaces the behaviour.
func (s *Service) Behave(behaviour Behaviour) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.behaviour = behaviour
}

// Hang answers a put only once its client has given up, until the function that it returns is called.
func (s *Service) Hang() (heal func()) {
	s.Behave(Behaviour{OnPut: func(r *http.Request, _ []Entry) Fault {
		_, _ = io.Copy(io.Discard, r.Body) // The server notices a closed connection only after the body.
		<-r.Context().Done()
		return Fault{Code: "ServiceUnavailable", Status: http.StatusServiceUnavailable}
	}})
	return func() { s.Behave(Behaviour{}) }
}

// Puts counts calls of PutEvents and PutRecords.
func (s *Service) Puts() int {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return s.puts
}

// Stored returns the entries that a consumer would get, in order.
func (s *Service) Stored() []Entry {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return slices.Clone(s.stored)
}

// Read decodes Stored as envelopes.
func (s *Service) Read() ([]testbed.Message, error) {
	var lines strings.Builder
	for _, entry := range s.Stored() {
		lines.WriteString(entry.Detail + string(entry.Data) + "\n")
	}
	return testbed.EnvelopeMessages(lines.String())
}

type request struct {
	Name, StreamName string
	Entries, Records []Entry
}

type result struct {
	ErrorCode      string `json:",omitempty"`
	EventID        string `json:"EventId,omitempty"`
	SequenceNumber string `json:",omitempty"`
}

type summary struct {
	MaxRecordSizeInKiB         int    `json:",omitempty"`
	RecordDistributionStrategy string `json:",omitempty"`
}

type reply struct {
	Type                     string   `json:"__type,omitempty"`
	Message                  string   `json:"message,omitempty"`
	Entries                  []result `json:",omitempty"`
	Records                  []result `json:",omitempty"`
	StreamDescriptionSummary *summary `json:",omitempty"`
	CreationTime             float64  `json:",omitempty"`
}

func refusal(code string) Fault { return Fault{Code: code, Status: http.StatusBadRequest} }

func (s *Service) serve(w http.ResponseWriter, r *http.Request) {
	body, fault := s.answer(r)
	w.Header().Set("Content-Type", "application/x-amz-json-1.1")
	if fault.Code != "" {
		w.WriteHeader(fault.Status)
		body = reply{Type: fault.Code, Message: fault.Message}
	}
	_ = json.NewEncoder(w).Encode(body) // The client may have given up.
}

func (s *Service) answer(r *http.Request) (reply, Fault) {
	var input request
	if json.NewDecoder(r.Body).Decode(&input) != nil {
		return reply{}, refusal("SerializationException")
	}
	_, operation, _ := strings.Cut(r.Header.Get("X-Amz-Target"), ".")
	putting := strings.HasPrefix(operation, "Put")
	s.mutex.Lock()
	behaviour := s.behaviour
	if putting {
		s.puts++
	}
	s.mutex.Unlock()
	var fault Fault
	if putting && behaviour.OnPut != nil {
		fault = behaviour.OnPut(r, append(input.Entries, input.Records...))
	} else if !putting && behaviour.OnDescribe != nil {
		fault = behaviour.OnDescribe()
	}
	switch {
	case fault.Code != "":
		return reply{}, fault
	case operation == "PutEvents":
		return s.putEvents(input.Entries, behaviour)
	case behaviour.Deleted || !isName(input.Name+input.StreamName):
		return reply{}, refusal("ResourceNotFoundException")
	case operation == "PutRecords":
		return s.putRecords(input.Records, behaviour)
	}
	return reply{StreamDescriptionSummary: &summary{behaviour.MaxRecordKiB, behaviour.Distribution}, CreationTime: behaviour.Created}, Fault{}
}

func isName(text string) bool { return text == Name || strings.HasSuffix(text, "/"+Name) }
