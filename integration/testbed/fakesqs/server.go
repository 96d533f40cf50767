// Package fakesqs is an SQS queue for what the emulator cannot show: AWS's
// documented rules on characters, ids and sizes, and failures on cue. It speaks
// the JSON 1.0 protocol, and shares no code with the sink that it checks.
package fakesqs

import (
	"crypto/md5"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/relay/relay/integration/testbed"
)

const maxRequestSize = 1 << 20

// Entry is one message of a SendMessageBatch request.
type Entry struct {
	ID         string                                            `json:"Id"`
	Body       string                                            `json:"MessageBody"`
	Group      string                                            `json:"MessageGroupId"`
	Dedupe     string                                            `json:"MessageDeduplicationId"`
	Attributes map[string]struct{ DataType, StringValue string } `json:"MessageAttributes"`
}

// Fault is an error for a request or for one entry. The zero Fault is none.
type Fault struct {
	Code, Message string
	// Status is the HTTP status for a request. Below 500, an entry's fault is the sender's.
	Status int
	// Unmentioned drops an entry, and leaves it out of the reply.
	Unmentioned bool
}

// Behaviour says how the queue differs from a healthy one. Any field may be zero.
type Behaviour struct {
	// Latency is from a request's arrival to its reply, and includes the fake's own work.
	Latency time.Duration
	// MaxMessageSize is the queue's limit.
	MaxMessageSize int
	// HideAttributes denies GetQueueAttributes.
	HideAttributes bool
	// OnRequest sees each SendMessageBatch first. It may block.
	OnRequest func(*http.Request, []Entry) Fault
	// OnEntry sees each valid entry. Calls of it do not overlap.
	OnEntry func(Entry) Fault
}

// Queue is a server with one queue.
type Queue struct {
	Endpoint, URL string
	Port          int

	server    *httptest.Server
	mutex     sync.Mutex
	behaviour Behaviour
	stored    []Entry
	seen      map[string]bool
	requests  int
}

// Start serves a queue, which is FIFO if its name says so.
func Start(name string, behaviour Behaviour) (*Queue, error) {
	return start(name, behaviour, (*Queue).serve)
}

func start(name string, behaviour Behaviour, serve func(*Queue, http.ResponseWriter, *http.Request)) (*Queue, error) {
	q := &Queue{behaviour: behaviour, seen: map[string]bool{}}
	q.server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { serve(q, w, r) }))
	q.Endpoint, q.URL = q.server.URL, q.server.URL+"/123456789012/"+name
	_, err := fmt.Sscanf(q.Endpoint, "http://127.0.0.1:%d", &q.Port)
	return q, err
}

// Close stops the server.
func (q *Queue) Close() {
	q.server.CloseClientConnections()
	q.server.Close()
}

// Behave replaces the behaviour.
func (q *Queue) Behave(behaviour Behaviour) {
	q.mutex.Lock()
	defer q.mutex.Unlock()
	q.behaviour = behaviour
}

// Requests counts calls of SendMessageBatch.
func (q *Queue) Requests() int {
	q.mutex.Lock()
	defer q.mutex.Unlock()
	return q.requests
}

// Stored returns the entries that a consumer would get, in order.
func (q *Queue) Stored() []Entry {
	q.mutex.Lock()
	defer q.mutex.Unlock()
	return slices.Clone(q.stored)
}

// Purge forgets the stored entries and their deduplication ids.
func (q *Queue) Purge() {
	q.mutex.Lock()
	defer q.mutex.Unlock()
	q.stored, q.seen = nil, map[string]bool{}
}

// Read decodes Stored.
func (q *Queue) Read() ([]testbed.Message, error) {
	var messages []testbed.Message
	for _, entry := range q.Stored() {
		attributes := map[string]string{}
		for name, attribute := range entry.Attributes {
			attributes[name] = attribute.StringValue
		}
		message, err := testbed.SQSMessage(entry.Body, attributes)
		if err != nil {
			return nil, err
		}
		messages = append(messages, message)
	}
	return messages, nil
}

type entryResult struct {
	ID          string `json:"Id"`
	Checksum    string `json:"MD5OfMessageBody,omitempty"`
	Code        string `json:",omitempty"`
	Message     string `json:",omitempty"`
	SenderFault bool   `json:",omitempty"`
}

type reply struct {
	Type       string            `json:"__type,omitempty"`
	Message    string            `json:"message,omitempty"`
	Attributes map[string]string `json:",omitempty"`
	Successful []entryResult     `json:",omitempty"`
	Failed     []entryResult     `json:",omitempty"`
}

func refusal(code string) Fault { return Fault{Code: code, Status: http.StatusBadRequest} }

func (q *Queue) serve(w http.ResponseWriter, r *http.Request) {
	q.mutex.Lock()
	due := time.Now().Add(q.behaviour.Latency)
	q.mutex.Unlock()
	body, fault := q.answer(r)
	time.Sleep(time.Until(due))
	w.Header().Set("Content-Type", "application/x-amz-json-1.0")
	if fault.Code != "" {
		w.WriteHeader(fault.Status)
		body = reply{Type: "com.amazonaws.sqs#" + fault.Code, Message: fault.Message}
	}
	_ = json.NewEncoder(w).Encode(body) // The client may have given up.
}

func (q *Queue) answer(r *http.Request) (reply, Fault) {
	var request struct {
		QueueURL string
		Entries  []Entry
	}
	if json.NewDecoder(r.Body).Decode(&request) != nil || request.QueueURL != q.URL {
		return reply{}, refusal("QueueDoesNotExist")
	}
	return q.act(r, r.Header.Get("X-Amz-Target") == "AmazonSQS.SendMessageBatch", request.Entries)
}

// act takes a batch, or else describes the queue.
func (q *Queue) act(r *http.Request, sending bool, entries []Entry) (reply, Fault) {
	q.mutex.Lock()
	behaviour := q.behaviour
	if sending {
		q.requests++
	}
	q.mutex.Unlock()
	if behaviour.MaxMessageSize == 0 {
		behaviour.MaxMessageSize = maxRequestSize
	}
	switch {
	case sending:
		return q.send(r, entries, behaviour)
	case behaviour.HideAttributes:
		return reply{}, Fault{Code: "AccessDenied", Status: http.StatusForbidden}
	}
	return reply{Attributes: map[string]string{"MaximumMessageSize": strconv.Itoa(behaviour.MaxMessageSize)}}, Fault{}
}

func (q *Queue) send(r *http.Request, entries []Entry, behaviour Behaviour) (reply, Fault) {
	if behaviour.OnRequest != nil {
		if fault := behaviour.OnRequest(r, entries); fault.Code != "" {
			return reply{}, fault
		}
	}
	if code := checkBatch(entries); code != "" {
		return reply{}, refusal(code)
	}
	q.mutex.Lock()
	defer q.mutex.Unlock()
	var body reply
	for _, entry := range entries {
		fault := refusal(entry.check(strings.HasSuffix(q.URL, ".fifo"), behaviour.MaxMessageSize))
		if fault.Code == "" && behaviour.OnEntry != nil {
			fault = behaviour.OnEntry(entry)
		}
		switch {
		case fault.Unmentioned:
		case fault.Code != "":
			body.Failed = append(body.Failed, entryResult{ID: entry.ID, Code: fault.Code, Message: fault.Message, SenderFault: fault.Status < 500})
		default:
			if entry.Dedupe == "" || !q.seen[entry.Dedupe] {
				q.stored, q.seen[entry.Dedupe] = append(q.stored, entry), true
			}
			// Last first, since results are to be matched by id.
			body.Successful = slices.Insert(body.Successful, 0, entryResult{ID: entry.ID, Checksum: fmt.Sprintf("%x", md5.Sum([]byte(entry.Body)))})
		}
	}
	return body, Fault{}
}

// Hang is an OnRequest that answers only once the client has given up.
func Hang(r *http.Request, _ []Entry) Fault {
	_, _ = io.Copy(io.Discard, r.Body) // The server notices a closed connection only after the body.
	<-r.Context().Done()
	return Unavailable(r, nil)
}

// Unavailable is an OnRequest that answers 503.
func Unavailable(*http.Request, []Entry) Fault {
	return Fault{Code: "ServiceUnavailable", Message: "Try again later.", Status: http.StatusServiceUnavailable}
}
