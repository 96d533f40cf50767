package shards

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
)

// client retries the calls to a Service, since ending the reader for one shard's
// failure would make all the other shards start again. Any goroutine may use it.
type client struct {
	service  Service
	listings *rate.Limiter
	report   func(relay.Metric, float64)
	// slowCalls counts the calls that have been waiting or retrying for more than slowCall.
	slowCalls atomic.Int64
}

const slowCall = 2 * time.Second

func (s *Source) connect(ctx context.Context, report func(relay.Metric, float64)) (*client, error) {
	service, err := s.config.Connect(ctx)
	return &client{service: service, listings: s.listings, report: report}, err
}

// A call that keeps failing ends the reader, so that the route's status shows the error.
const mostTries, mostFailures = 20, 8

var retryPolicy = backoff.Policy{Base: 100 * time.Millisecond, Max: 5 * time.Second}

// retry repeats a call that was throttled or may succeed next time. It returns the last call's results.
func retry[Reply any](ctx context.Context, c *client, call func() (Reply, error)) (Reply, error) {
	slow := time.AfterFunc(slowCall, func() { c.slowCalls.Add(1) })
	defer func() {
		if !slow.Stop() {
			c.slowCalls.Add(-1)
		}
	}()
	for tries, failures := 1, 0; ; tries++ {
		reply, err := call()
		switch outcome := relay.ResultOf(err).Outcome; {
		case outcome == relay.Throttled:
			c.report(throttlesMetric, 1)
		case outcome != relay.Retry, errors.Is(err, ErrExpired), errors.Is(err, ErrTrimmed):
			return reply, err
		default:
			failures++
		}
		if tries == mostTries || failures == mostFailures || !backoff.Sleep(ctx, retryPolicy.Delay(tries)) {
			return reply, err
		}
	}
}

func (c *client) describe(ctx context.Context) (Stream, error) {
	return retry(ctx, c, func() (Stream, error) { return c.service.Describe(ctx) })
}

func (c *client) iterator(ctx context.Context, stream, shard, after string, since time.Time) (string, error) {
	return retry(ctx, c, func() (string, error) { return c.service.Iterator(ctx, stream, shard, after, since) })
}

func (c *client) list(ctx context.Context, stream string) ([]Shard, error) {
	const mostShards = 1 << 20 // This bounds a listing that never ends.
	var all []Shard
	var token string
	for pages := 0; len(all)+pages < mostShards; pages++ {
		next, err := retry(ctx, c, func() (string, error) {
			if !backoff.Sleep(ctx, c.listings.Reserve().Delay()) {
				return "", context.Cause(ctx)
			}
			page, next, err := c.service.List(ctx, stream, token)
			all = append(all, page...)
			return next, err
		})
		if err != nil || next == "" {
			return all, err
		}
		token = next
	}
	return nil, fmt.Errorf("the stream lists more than %d shards", mostShards)
}
