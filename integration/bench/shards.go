package main

import (
	"fmt"
	"runtime/debug"
	"strconv"
	"strings"
	"time"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakestreams"
)

const (
	// callDelay is added to each call to the stream, so that one shard is bound by waiting.
	callDelay = 100 * time.Millisecond
	// Sixteen shards must beat one by this much, and 150 keep this much of the rate of sixteen.
	shardGain, shardKeep = 3, 0.7
)

func (r *rig) rateAgainstShards() error {
	moto, err := testbed.StartMoto()
	if err != nil {
		return err
	}
	defer moto.Close()
	var measured []samples
	for _, run := range []struct{ shards, events int }{{1, r.events / 20}, {16, r.events / 2}, {150, r.events / 2}} {
		one, err := r.measureShards(moto, run.shards, run.events)
		if err != nil {
			return err
		}
		measured = append(measured, one)
		debug.FreeOSMemory()
	}
	gain, keep := measured[1].rate.median()/measured[0].rate.median(), measured[2].rate.median()/measured[1].rate.median()
	peak := max(measured[1].peakMiB.median(), measured[2].peakMiB.median())
	r.target(gain >= shardGain, "16 shards give %.1f times the rate of one (at least %d)", gain, shardGain)
	r.target(keep >= shardKeep, "150 shards give %.0f%% of the rate of 16 (at least %.0f%%)", 100*keep, 100*shardKeep)
	r.target(peak <= memoryTarget, "relay peaks at %.0f MiB (at most %d)", peak, memoryTarget)
	return nil
}

func (r *rig) measureShards(moto *testbed.Moto, shards, events int) (samples, error) {
	stream, err := fakestreams.Start(fakestreams.Options{Shards: shards, Others: moto.Endpoint, Delay: callDelay})
	if err != nil {
		return samples{}, err
	}
	defer stream.Close()
	note := strings.Repeat("a window seat, please. ", 11)[:236] // The payload is 256 bytes.
	for n := range events {
		stream.BookWithNote("flight-"+strconv.Itoa(n%usualAggregates), note)
	}
	// The fake has no empty pages to cross, and the usual run of them would only add to the CPU time.
	source := fmt.Sprintf("{type: dynamodb-streams, table: %s, endpoint: %q, empty_pages: 3}", fakestreams.Table, stream.Endpoint)
	measured, err := r.compare(r.draining(fmt.Sprintf("relay, %d shards", shards), source, events))
	if err != nil {
		return samples{}, err
	}
	return measured[0], nil
}
