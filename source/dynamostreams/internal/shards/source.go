package shards

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/source/dynamostreams/internal/capture"
)

// MostSegments bounds a scan's parallelism.
const MostSegments = 256

// listPause keeps a source to half of the ten listings a second that a stream allows.
const listPause = 200 * time.Millisecond

// Source implements relay.Source.
type Source struct {
	// Kind is the source's type.
	Kind    string
	Connect func(context.Context) (Service, error)
	Capture capture.Capture
	// Window is how long a change waits for older ones. It is above zero for Kinesis alone.
	Window time.Duration
	// Interval is the longest pause between two reads of a shard.
	Interval time.Duration
	// EmptyPages in a row show that a shard of DynamoDB Streams has been read to its tip.
	EmptyPages int
	// Segments is zero for no scan. ScanRate is in bytes a second.
	Segments, ScanRate int

	listings pacer
	// readers counts those that are fetching.
	readers atomic.Int32
}

func (s *Source) viaKinesis() bool { return s.Window > 0 }

// Locate implements relay.Source.
func (s *Source) Locate(ctx context.Context, point relay.Point) (relay.Position, error) {
	if point != relay.Earliest && point != relay.Latest {
		return "", fmt.Errorf("unknown point %q; use earliest or latest", point)
	}
	g, err := s.glimpse(ctx)
	if err != nil {
		return "", err
	}
	at := position{header: header{Kind: s.Kind, Version: positionVersion, Stream: g.ID, Began: stampOf(g.now), Retention: int64(g.Retention.Seconds())}}
	if point == relay.Earliest {
		at.Segments = s.Segments
		return relay.Position(mustMarshal(at)), nil
	}

	// Records are timed to the second, so the boundary is the start of one. Waiting
	// for it puts every earlier write before it, and every later write after it.
	at.Began++
	at.Latest, at.Pruned, at.Drained = true, true, at.Began
	open := map[string]bool{}
	for _, shard := range g.listed {
		open[shard.ID] = !shard.Closed
	}
	for _, shard := range g.listed {
		if open[shard.ID] && !slices.ContainsFunc(shard.Parents, func(parent string) bool { return open[parent] }) {
			at.Shards = append(at.Shards, progress{ID: shard.ID, Seen: at.Began})
		}
	}
	if !backoff.Sleep(ctx, at.Began.time().Sub(g.now)) {
		return "", context.Cause(ctx)
	}
	return relay.Position(mustMarshal(at)), nil
}

// Reached implements relay.Source.
func (s *Source) Reached(at, end relay.Position) bool {
	current, err := parsePosition(at, s.Kind)
	wanted, endErr := parsePosition(end, s.Kind)
	return err == nil && endErr == nil && current.Stream == wanted.Stream && current.Drained >= wanted.Drained
}

// client is a connected Source. Its calls are retried, since ending the session
// for one shard's trouble would make all the others start again.
type client struct {
	*Source
	service Service
	report  func(relay.Metric, float64)
}

// A call that keeps failing ends the session, so that the route's status shows it.
const throttledTries, failedTries = 20, 8

var retryPolicy = backoff.Policy{Base: 100 * time.Millisecond, Max: 5 * time.Second}

func (c *client) retry(ctx context.Context, call func() error) error {
	for tries, failures := 1, 0; ; tries++ {
		err := call()
		switch outcome := relay.ResultOf(err).Outcome; {
		case outcome == relay.Throttled:
			c.report(throttlesMetric, 1)
		case outcome != relay.Retry, errors.Is(err, ErrExpired), errors.Is(err, ErrTrimmed):
			return err
		default:
			failures++
		}
		if tries == throttledTries || failures == failedTries || !backoff.Sleep(ctx, retryPolicy.Delay(tries)) {
			return err
		}
	}
}

func (c *client) describe(ctx context.Context) (stream Stream, err error) {
	err = c.retry(ctx, func() error {
		stream, err = c.service.Describe(ctx)
		return err
	})
	return stream, err
}

// mostShards bounds a listing that never ends.
const mostShards = 1 << 20

func (c *client) list(ctx context.Context, stream string) ([]Shard, error) {
	var all []Shard
	for token, pages := "", 0; len(all)+pages < mostShards; pages++ {
		err := c.retry(ctx, func() error {
			if err := c.listings.wait(ctx, listPause); err != nil {
				return err
			}
			page, next, err := c.service.List(ctx, stream, token)
			if err == nil {
				all, token = append(all, page...), next
			}
			return err
		})
		if err != nil || token == "" {
			return all, err
		}
	}
	return nil, fmt.Errorf("the stream lists more than %d shards", mostShards)
}

// pacer spaces out the work of several goroutines.
type pacer struct {
	mutex sync.Mutex
	free  time.Time
}

// wait returns when the earlier callers' time is up, and books cost for this one.
func (p *pacer) wait(ctx context.Context, cost time.Duration) error {
	p.mutex.Lock()
	pause := max(0, time.Until(p.free))
	p.free = time.Now().Add(pause + cost)
	p.mutex.Unlock()
	backoff.Sleep(ctx, pause)
	return context.Cause(ctx)
}
