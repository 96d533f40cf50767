package shards

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/term"
	"github.com/relay/relay/source/dynamostreams/internal/capture"
)

// MostSegments bounds a scan's parallelism.
const MostSegments = 256

// Config says what to read, and how.
type Config struct {
	// Kind is the source's type.
	Kind    string
	Connect func(context.Context) (Service, error)
	Capture capture.Capture
	// Window is how long a change waits for older ones. It is above zero only for Kinesis.
	Window time.Duration
	// Interval is the longest pause between two reads of a shard.
	Interval time.Duration
	// EmptyPages in a row show that a shard of DynamoDB Streams has been read to its newest record.
	EmptyPages int
	// Segments is zero for no scan. ScanRate is in bytes a second.
	Segments, ScanRate int
}

func (c *Config) viaKinesis() bool { return c.Window > 0 }

// Source makes the positions and the readers of one stream. It is also the stream's relay.History.
type Source struct {
	config *Config
	// listings keeps the source to half of the ten listings a second that a stream allows.
	listings *rate.Limiter
	// readers counts the readers that are fetching.
	readers atomic.Int32
}

// New does not connect.
func New(config Config) *Source {
	return &Source{config: &config, listings: rate.NewLimiter(5, 1)}
}

// streamState is the stream as of one moment.
type streamState struct {
	id        string
	retention time.Duration
	shards    []Shard
	now       time.Time
}

func (s *Source) readState(ctx context.Context) (streamState, error) {
	c, err := s.connect(ctx, func(relay.Metric, float64) {})
	if err != nil {
		return streamState{}, err
	}
	stream, err := c.describe(ctx)
	if err != nil {
		return streamState{}, err
	}
	listed, err := c.list(ctx, stream.ID) // The listing also sets the service's clock.
	return streamState{id: stream.ID, retention: stream.Retention, shards: listed, now: c.service.Now()}, err
}

// newPosition returns a position before the stream's oldest record.
func (s *Source) newPosition(state streamState) position {
	return position{header: header{Kind: s.config.Kind, Version: positionVersion, Stream: state.id, Began: stampOf(state.now)}}
}

// PositionAt returns the position at Earliest or Latest. It changes nothing.
func (s *Source) PositionAt(ctx context.Context, point relay.Point) (relay.Position, error) {
	if point != relay.Earliest && point != relay.Latest {
		return "", fmt.Errorf("unknown point %q; use earliest or latest", point)
	}
	state, err := s.readState(ctx)
	if err != nil {
		return "", err
	}
	at := s.newPosition(state)
	at.Retention = int64(state.retention.Seconds())
	if point == relay.Earliest {
		at.Segments = s.config.Segments
		return at.encode(), nil
	}

	// Records are timed to the second, so the boundary is the start of the next second.
	// Waiting for it puts every earlier write before it, and every later write after it.
	at.Began++
	at.Drained = at.Began
	at.Latest = true
	at.Pruned = true
	open := map[string]bool{}
	for _, shard := range state.shards {
		open[shard.ID] = !shard.Closed
	}
	for _, shard := range state.shards {
		if open[shard.ID] && !slices.ContainsFunc(shard.Parents, func(parent string) bool { return open[parent] }) {
			at.Shards = append(at.Shards, progress{ID: shard.ID, Seen: at.Began})
		}
	}
	if !backoff.Sleep(ctx, at.Began.time().Sub(state.now)) {
		return "", context.Cause(ctx)
	}
	return at.encode(), nil
}

// Reached is relay.Source.Reached.
func (s *Source) Reached(at, end relay.Position) bool {
	current, err := parsePosition(at, s.config.Kind)
	wanted, endErr := parsePosition(end, s.config.Kind)
	return err == nil && endErr == nil && current.Stream == wanted.Stream && current.Drained >= wanted.Drained
}

// Passed is relay.SourceFeatures.Passed.
func (s *Source) Passed(position relay.Position, written time.Time) bool {
	at, err := parsePosition(position, s.config.Kind)
	return err != nil || at.Drained >= stampOf(written)
}

// CheckRoute is relay.SourceFeatures.CheckRoute. It leaves to other checks whatever would keep a reader from opening.
func (s *Source) CheckRoute(ctx context.Context, report *relay.Report, _ string, at relay.Position) {
	stored, err := parsePosition(at, s.config.Kind)
	if err != nil {
		return
	}
	if stored.Ignored > 0 {
		report.Warn("no_events", "%s", s.config.noEventsWarning(stored.Ignored))
	}
	service, err := s.config.Connect(ctx)
	if err != nil {
		return
	}
	stream, err := service.Describe(ctx)
	if err != nil || stream.ID != stored.Stream {
		return
	}
	left := max(0, stream.Retention-service.Now().Sub(stored.oldestUnread().time()))
	if left < stream.Retention/2 {
		report.Warn("time_left", "records after the checkpoint may age out of the stream in %s, which would be a gap; "+
			"get the route delivering before then", term.Span(left))
		return
	}
	report.Pass("time_left", "records after the checkpoint stay in the stream for another %s", term.Span(left))
}
