package shards

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/dynamostreams/internal/capture"
)

// busyShard is a Kinesis stream of one shard that always has a new record, and serves five reads a second.
type busyShard struct {
	Service
	mutex             sync.Mutex
	recent            []time.Time
	served, throttled int
}

func (*busyShard) Now() time.Time { return time.Now() }

func (*busyShard) Describe(context.Context) (Stream, error) {
	return Stream{ID: "stream", Retention: 24 * time.Hour}, nil
}

func (*busyShard) List(context.Context, string, string) ([]Shard, string, error) {
	return []Shard{{ID: "shard"}}, "", nil
}

func (*busyShard) Iterator(context.Context, string, string, string, time.Time) (string, error) {
	return "next", nil
}

func (b *busyShard) Read(context.Context, string, int) (Page, error) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	if b.recent = slices.DeleteFunc(b.recent, func(at time.Time) bool { return time.Since(at) >= time.Second }); len(b.recent) == 5 {
		b.throttled++
		return Page{}, relay.Throttled.Wrap(errors.New("over the quota"))
	}
	b.recent, b.served = append(b.recent, time.Now()), b.served+1
	return Page{Next: "next", Records: []capture.Record{capture.KinesisRecord(fmt.Sprint(b.served), time.Now(), []byte(`{"tableName":"another"}`))}}, nil
}

func TestKinesisReadersShareAShardsQuota(t *testing.T) {
	for _, sources := range []int{1, 3} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			shard, all := &busyShard{}, make([]*Source, sources)
			var routes sync.WaitGroup
			for route := range 3 {
				if route < sources {
					connect := func(context.Context) (Service, error) { return shard, nil }
					all[route] = New(Config{Kind: "dynamodb-kinesis", Window: time.Second, Interval: time.Second, Connect: connect})
				}
				source := all[route%sources]
				reader := testkit.Must(source.Open(ctx, relay.ReadOptions{
					From: testkit.Must(source.PositionAt(ctx, relay.Earliest))(t), BatchBytes: 1 << 20,
					Log: slog.New(slog.DiscardHandler), Report: func(relay.Metric, float64) {}, Fail: func(err error) { t.Error(err) },
				}))(t)
				routes.Go(func() {
					defer reader.Close()
					for err := error(nil); err == nil; {
						_, err = reader.Next(ctx)
					}
				})
			}
			// Readers of separate sources learn of each other only by being throttled now and then.
			most := map[int]int{1: 10, 3: 50}[sources]
			if routes.Wait(); shard.served < 120 || shard.throttled > most {
				t.Errorf("%d sources: %d reads served, and %d throttled", sources, shard.served, shard.throttled)
			}
		})
	}
}
