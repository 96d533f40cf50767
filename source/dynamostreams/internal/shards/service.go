// Package shards merges the shards of a stream into one history.
//
// A fetcher for each shard reads a page and waits until the reader has taken it (fetch.go). The reader buffers the records
// briefly (buffer.go), returns their events to the route, and records in the position what it has returned (reader.go).
// A lister looks for new shards (lister.go). A child is fetched only once its parents have been read to their end
// (lineage.go), so its records follow theirs, and the route keeps that order for each aggregate.
//
// All times are the service's own, so the host's clock does not matter.
package shards

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/relay/relay/source/dynamostreams/internal/capture"
)

// What a Service's errors wrap, besides an outcome.
var (
	ErrExpired = errors.New("the iterator has expired")
	ErrTrimmed = errors.New("the records have been trimmed")
	ErrGone    = errors.New("it does not exist")
	// ErrUnfed is an ErrGone that leaves no trace once the table feeds the stream again.
	ErrUnfed = fmt.Errorf("%w", ErrGone)
)

// Service is DynamoDB Streams or Kinesis, and the table behind it. Each method
// makes one attempt, bounds its own wait, and may be called concurrently.
type Service interface {
	// Describe returns the table's present stream. If that cannot be used, the
	// error is Misconfigured, and wraps ErrGone if the table feeds no stream.
	Describe(ctx context.Context) (Stream, error)
	// List returns a page of shards, and a token unless it is the last. With an error it returns no shard.
	List(ctx context.Context, stream, token string) ([]Shard, string, error)
	// Iterator starts after a sequence number if there is one, and otherwise no
	// later than a time, which is zero for the oldest record.
	Iterator(ctx context.Context, stream, shard, after string, since time.Time) (string, error)
	Read(ctx context.Context, iterator string, limit int) (Page, error)
	// Scan reads a segment of the table, after the key in a record's Sequence or a page's Next.
	Scan(ctx context.Context, segment, segments int, after string, limit int) (Page, error)
	// Now is the service's time, or up to a second before it.
	Now() time.Time
}

// Stream is one life of a table's stream.
type Stream struct {
	ID        string
	Retention time.Duration
}

// Shard is an entry of a listing.
type Shard struct {
	ID      string
	Parents []string
	// Closed says that writing has stopped. Records may remain to be read.
	Closed bool
}

// Page is the result of one read.
type Page struct {
	Records []capture.Record
	// Next is empty at the end of the shard.
	Next string
	// Behind is how far the page is from the shard's tip. Only Kinesis says.
	Behind time.Duration
}
