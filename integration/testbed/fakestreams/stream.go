// Package fakestreams is one table's stream, for what the emulators cannot show:
// many shards, their lineage, lagging listings, trimming, and failures on cue.
// It speaks the protocols of DynamoDB Streams and of Kinesis, has a clock that
// a test can move, and shares no code with the source that it checks.
package fakestreams

import (
	"crypto/md5"
	"encoding/binary"
	"fmt"
	"math/big"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/relay/relay/internal/testkit/history"
)

// Table is the name of the fake's table, and of its Kinesis stream.
const Table = "bookings"

const keySpace = 1 << 32

// Options say what to serve.
type Options struct {
	Shards int
	// Kinesis serves the records as a Kinesis stream that the table feeds.
	Kinesis bool
	// Others is the endpoint that gets the calls for any other table.
	Others string
	// Delay is added to each call for the stream.
	Delay time.Duration
}

// Stream is the server.
type Stream struct {
	Endpoint string

	options Options
	server  *httptest.Server

	mutex     sync.Mutex
	ahead     time.Duration
	retention time.Duration
	trimmed   time.Time // under an earlier retention
	life      int       // counts the times that the stream has been turned on
	off       bool
	shards    []*shard
	byID      map[string]*shard
	sequence  *big.Int
	versions  map[string]int64
	committed []history.Event
	calls     map[string]int
	intercept func(operation, shard string) (code string)
}

type shard struct {
	id      string
	life    int
	parents []string
	// The shard has the keys that hash to at least low and less than high.
	low, high uint64
	entries   []entry
	closed    time.Time
	// hidden is how many more listings leave the shard out.
	hidden int
}

// entry is a record or, with no body, a stretch of the shard that gives an empty page.
type entry struct {
	sequence string
	arrived  time.Time
	body     string
}

// Start serves a stream with open shards.
func Start(options Options) (*Stream, error) {
	// The numbers soon gain a digit, as a comparison of text would not expect.
	sequence, _ := new(big.Int).SetString("999999999999999999900", 10)
	s := &Stream{options: options, retention: 24 * time.Hour, sequence: sequence, byID: map[string]*shard{}, versions: map[string]int64{}, calls: map[string]int{}}
	s.TurnOn()
	s.server = httptest.NewServer(http.HandlerFunc(s.serve))
	s.Endpoint = s.server.URL
	return s, nil
}

// Close stops the server.
func (s *Stream) Close() {
	s.server.CloseClientConnections()
	s.server.Close()
}

func (s *Stream) lock() (unlock func()) {
	s.mutex.Lock()
	return s.mutex.Unlock
}

func (s *Stream) now() time.Time { return time.Now().Add(s.ahead) }

// Now is the service's time.
func (s *Stream) Now() time.Time {
	defer s.lock()()
	return s.now()
}

// Advance moves the clock, which expires iterators, trims records and removes closed shards.
func (s *Stream) Advance(by time.Duration) {
	defer s.lock()()
	s.ahead += by
}

// Retain changes how long records are kept. As with Kinesis, those that have aged out stay gone.
func (s *Stream) Retain(period time.Duration) {
	defer s.lock()()
	s.trimmed, s.retention = s.now().Add(-s.retention), period
}

// TurnOff closes every shard. They stay readable.
func (s *Stream) TurnOff() {
	defer s.lock()()
	for _, open := range s.open() {
		open.closed = s.now()
	}
	s.off = true
}

// TurnOn makes a new stream.
func (s *Stream) TurnOn() {
	defer s.lock()()
	s.off = false
	s.life++
	for i, count := uint64(0), uint64(s.options.Shards); i < count; i++ {
		s.add(keySpace*i/count, keySpace*(i+1)/count)
	}
}

func (s *Stream) add(low, high uint64, parents ...string) string {
	added := &shard{id: fmt.Sprintf("shardId-%020d-%08x", len(s.shards), low), life: s.life, parents: parents, low: low, high: high}
	for _, parent := range parents {
		s.byID[parent].closed = s.now()
	}
	s.shards, s.byID[added.id] = append(s.shards, added), added
	return added.id
}

func (s *Stream) open() []*shard {
	return slices.DeleteFunc(slices.Clone(s.shards), func(candidate *shard) bool { return !candidate.closed.IsZero() })
}

// Open lists the open shards.
func (s *Stream) Open() (ids []string) {
	defer s.lock()()
	for _, open := range s.open() {
		ids = append(ids, open.id)
	}
	return ids
}

// Roll closes a shard and returns its one child, which so many listings leave out.
func (s *Stream) Roll(id string, hidden int) string {
	defer s.lock()()
	child := s.add(s.byID[id].low, s.byID[id].high, id)
	s.byID[child].hidden = hidden
	return child
}

// Split closes a shard. So many listings leave out the second of its children.
func (s *Stream) Split(id string, hidden int) (left, right string) {
	defer s.lock()()
	low, high := s.byID[id].low, s.byID[id].high
	left, right = s.add(low, (low+high)/2, id), s.add((low+high)/2, high, id)
	s.byID[right].hidden = hidden
	return left, right
}

// Merge closes two neighbours, as only Kinesis does.
func (s *Stream) Merge(left, right string) string {
	defer s.lock()()
	return s.add(s.byID[left].low, s.byID[right].high, left, right)
}

// Hide leaves a shard out of so many listings.
func (s *Stream) Hide(id string, listings int) {
	defer s.lock()()
	s.byID[id].hidden = listings
}

// Pad puts empty pages at the end of a shard.
func (s *Stream) Pad(id string, pages int) {
	defer s.lock()()
	for range pages {
		s.append(s.byID[id], "")
	}
}

// Trim drops a shard's records before their time.
func (s *Stream) Trim(id string) {
	defer s.lock()()
	for i := range s.byID[id].entries {
		s.byID[id].entries[i].arrived = time.Time{}
	}
}

func (s *Stream) append(to *shard, body string) {
	s.sequence.Add(s.sequence, big.NewInt(7))
	to.entries = append(to.entries, entry{s.sequence.String(), s.now(), body})
}

// shardOf is nil while the stream is off.
func (s *Stream) shardOf(key string) *shard {
	sum := md5.Sum([]byte(key))
	hash := uint64(binary.BigEndian.Uint32(sum[:]))
	for _, candidate := range slices.Backward(s.shards) {
		if candidate.closed.IsZero() && candidate.low <= hash && hash < candidate.high {
			return candidate
		}
	}
	return nil
}

// ShardOf returns the open shard that takes an item's changes.
func (s *Stream) ShardOf(key string) string {
	defer s.lock()()
	return s.shardOf(key).id
}

// Booking is the "dynamodb" member of a record whose item carries the event KEY-VERSION.
// The payload begins like that of the benchmark's Postgres rows.
func Booking(key string, version int64, note string) string {
	return fmt.Sprintf(`"Keys":{"id":{"S":"%[1]s"}},"OldImage":{"id":{"S":"%[1]s"},"outbox":{"M":{"id":{"S":"%[1]s-%[3]d"}}}},`+
		`"NewImage":{"id":{"S":"%[1]s"},"outbox":{"M":{"id":{"S":"%[1]s-%[2]d"},"event_type":{"S":"Booked"},"payload":{"S":"{\"v\": %[2]d, \"note\": \"%[4]s\"}"}}}}`,
		key, version, version-1, note)
}

// KinesisData is what DynamoDB puts into Kinesis for a change.
func KinesisData(table, change string, at time.Time) string {
	return fmt.Sprintf(`{"awsRegion":"us-east-1","eventID":"%d","eventName":"MODIFY","userIdentity":null,"recordFormat":"application/json","tableName":%q,`+
		`"dynamodb":{"ApproximateCreationDateTime":%d,"ApproximateCreationDateTimePrecision":"MICROSECOND",%s},"eventSource":"aws:dynamodb"}`,
		time.Now().UnixNano(), table, at.UnixMicro(), change)
}

// Book writes the next version of each item, counting from 0.
func (s *Stream) Book(keys ...string) {
	for _, key := range keys {
		s.BookWithNote(key, "")
	}
}

// BookWithNote is Book with more text in the payload.
func (s *Stream) BookWithNote(key, note string) {
	defer s.lock()()
	version := s.versions[key]
	s.versions[key]++
	s.committed = append(s.committed, history.Event{ID: key + "-" + strconv.FormatInt(version, 10), Aggregate: key, Version: version})
	body := Booking(key, version, note)
	if s.options.Kinesis {
		body = KinesisData(Table, body, s.now())
	}
	if to := s.shardOf(key); to != nil {
		s.append(to, body)
	}
}

// Put appends a record: the members of its "dynamodb" object, or for Kinesis all of its data.
func (s *Stream) Put(id, body string) {
	defer s.lock()()
	s.append(s.byID[id], body)
}

// Committed returns what Book has written.
func (s *Stream) Committed() []history.Event {
	defer s.lock()()
	return slices.Clone(s.committed)
}

// Calls counts the calls of an operation.
func (s *Stream) Calls(operation string) int {
	defer s.lock()()
	return s.calls[operation]
}

// Intercept shows each call to a function, which may block, and may return an
// error code to answer with. For a listing, shard is where its page starts.
func (s *Stream) Intercept(intercept func(operation, shard string) (code string)) {
	defer s.lock()()
	s.intercept = intercept
}
