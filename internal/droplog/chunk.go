package droplog

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/relay/relay"
)

const (
	chunkVersion = 1
	// A chunk is full at chunkRecords, or once it has chunkBytes of JSON. It then fits one DynamoDB item, whose write is atomic.
	chunkRecords = 1000
	chunkBytes   = 256 << 10
	// largestChunk keeps a damaged chunk from exhausting memory.
	largestChunk = 4 * chunkBytes
)

// header is a chunk's Summary.
type header struct {
	Version int `json:"version"`
	Records int `json:"records"`
	// Before is the time of the newest record in any earlier chunk, and Newest includes this chunk.
	Before time.Time `json:"before,omitzero"`
	Newest time.Time `json:"newest"`

	ordinal uint64
}

func damaged(ordinal uint64, cause error) error {
	return fmt.Errorf("cannot read chunk %d of the route's records: %w", ordinal, cause)
}

func decodeHeader(stored relay.ParkedEvent) (header, error) {
	h := header{ordinal: stored.Ordinal}
	if err := json.Unmarshal(stored.Summary, &h); err != nil {
		return header{ordinal: stored.Ordinal}, damaged(stored.Ordinal, err)
	}
	if h.Version != chunkVersion {
		return header{ordinal: stored.Ordinal}, damaged(stored.Ordinal, fmt.Errorf("it has format %d", h.Version))
	}
	return h, nil
}

// encodeChunk stores as many of the records as fit in limit, as gzipped lines of JSON. The header says how many those are.
func encodeChunk(ordinal uint64, before time.Time, records []Record, limit int) (relay.ParkedEvent, header) {
	h := header{Version: chunkVersion, Before: before, Newest: before, ordinal: ordinal}
	var lines, body bytes.Buffer
	encoder := json.NewEncoder(&lines)
	for ; h.Records < min(len(records), chunkRecords) && lines.Len() < limit; h.Records++ {
		_ = encoder.Encode(records[h.Records]) // Only a time past the year 9999 could fail.
		h.Newest = later(h.Newest, records[h.Records].At)
	}
	zipper, _ := gzip.NewWriterLevel(&body, gzip.BestSpeed) // The level is valid, and a buffer takes every write.
	_, _ = zipper.Write(lines.Bytes())
	_ = zipper.Close()
	summary, _ := json.Marshal(h)
	return relay.ParkedEvent{Ordinal: ordinal, Summary: summary, Body: body.Bytes()}, h
}

func decodeChunk(stored relay.ParkedEvent) (records []Record, _ error) {
	unzipper, err := gzip.NewReader(bytes.NewReader(stored.Body))
	if err != nil {
		return nil, damaged(stored.Ordinal, err)
	}
	lines, err := io.ReadAll(io.LimitReader(unzipper, largestChunk+1))
	if err == nil && len(lines) > largestChunk {
		err = errors.New("it is too large")
	}
	if err != nil {
		return nil, damaged(stored.Ordinal, err)
	}
	for line := range bytes.Lines(lines) {
		var record Record
		if err := json.Unmarshal(line, &record); err != nil {
			return nil, damaged(stored.Ordinal, err)
		}
		records = append(records, record)
	}
	return records, nil
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
