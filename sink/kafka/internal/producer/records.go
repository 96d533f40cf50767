package producer

import (
	"context"
	"slices"
	"sync"
	"unsafe"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
)

const (
	ownHeaders = 5
	// Upper bounds on Kafka's framing of a batch, a record and a header.
	batchFraming, recordFraming, headerFraming = 70, 32, 10
)

// recordSpace is the memory for one call's records, which would otherwise be a third of all that relay allocates.
type recordSpace struct {
	records []kgo.Record
	headers []kgo.RecordHeader
	buffer  format.Buffer
}

var spareSpace = sync.Pool{New: func() any { return new(recordSpace) }}

// recycle is for when the client has called every record's promise.
func (s *recordSpace) recycle() {
	clear(s.records)
	clear(s.headers)
	s.buffer.Reset()
	spareSpace.Put(s)
}

// build returns records that share the events' memory. They get the time of
// sending, because retention follows a record's time and would expire an old event early.
// After an error, the records are those of the events before the one that could not be encoded.
func (s *recordSpace) build(ctx context.Context, lane relay.Lane, events []*relay.Event, encoder format.Encoder) ([]kgo.Record, error) {
	s.records = slices.Grow(s.records[:0], len(events))[:len(events)]
	s.headers = slices.Grow(s.headers[:0], ownHeaders*len(events))
	for i, event := range events {
		message, err := encoder.EncodeInto(ctx, &s.buffer, event)
		if err != nil {
			return s.records[:i], err
		}
		first := len(s.headers)
		for _, header := range message.Headers {
			s.headers = append(s.headers, kgo.RecordHeader{Key: header.Name, Value: bytesOf(header.Value)})
		}
		record := &s.records[i]
		record.Topic = lane.Destination
		record.Partition = lane.Partition
		record.Key = message.Key
		record.Value = message.Body
		record.Headers = s.headers[first:]
	}
	return s.records, nil
}

// bytesOf is never nil, which Kafka would take for null.
func bytesOf(text string) []byte {
	if text == "" {
		return []byte{}
	}
	return unsafe.Slice(unsafe.StringData(text), len(text)) //nolint:gosec // The client only reads a record's bytes.
}

// recordSize is never less than what the client counts.
func recordSize(record *kgo.Record) int {
	size := recordFraming + len(record.Key) + len(record.Value)
	for _, header := range record.Headers {
		size += headerFraming + len(header.Key) + len(header.Value)
	}
	return size
}
