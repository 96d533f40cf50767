package main

import (
	"fmt"
	"strings"
	"time"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakestreams"
)

// The pipelines. The first two read the same outbox, and begin with the source type of their name.
const poll, wal, dynamo = "poll", "wal", "dynamo"

// route has a topic to itself.
type route struct {
	pipeline    string
	exactlyOnce bool
}

var routes = []route{{poll, false}, {poll, true}, {wal, false}, {wal, true}, {dynamo, false}, {dynamo, true}}

const lease = 2 * time.Second

// slots is the number of routes that read the WAL.
const slots = 2

func (r route) sink() string {
	if r.exactlyOnce {
		return "exactly-once"
	}
	return "at-least-once"
}

// nameIn is the route's name in a deploy's config. It is stored under its first name, which String gives.
func (r route) nameIn(d deploy) string { return r.String() + nameSuffixes[d.renames%len(nameSuffixes)] }

func (r route) String() string { return r.pipeline + "/" + r.sink() }
func (r route) topic() string  { return r.pipeline + "." + r.sink() }

// settings are what a reload changes: timeout and buffer in place, and compression by restarting every route.
type settings struct {
	timeout, buffer, compression string
	deploy
}

// deploy is the part of the config that changes on one instance, and then on the other.
type deploy struct {
	renames int
	// filtered gives the Postgres routes a filter that keeps every event, and switched swaps their source types.
	filtered, switched bool
}

var nameSuffixes = []string{"", "-2", "-3"}

// reading returns the pipeline that has this source type, poll or wal.
func (d deploy) reading(kind string) string {
	if (kind == poll) != d.switched {
		return poll
	}
	return wal
}

// A sink's timeout is one that many faults outlast. In a rest it is long, or on a busy machine a backlog would never clear.
const timeoutInStorm, timeoutAtRest = "2s", "20s"

// The codecs must need about the same memory, or a measurement would take lz4's blocks of 4 MiB for a leak.
var buffers, compressions = []string{"32MiB", "2MiB"}, []string{"snappy", "none"}

func (i *instance) config() string {
	return i.configWith(postgresURL("postgres", i.links[0].Port, i.links[1].Port))
}

func (i *instance) configWith(url string) string {
	sources := map[string]string{
		i.settings.reading(poll): fmt.Sprintf("type: postgres-poll, url: %q, retention: 5s", url),
		i.settings.reading(wal):  fmt.Sprintf("type: postgres-wal, url: %q", url),
		dynamo:                   fmt.Sprintf("type: dynamodb-streams, table: %s, endpoint: 'http://%s', poll_interval: 400ms, empty_pages: 3", fakestreams.Table, testbed.Loopback(i.dynamo[0].Port)),
	}
	var brokers []string
	for _, proxy := range i.kafka {
		brokers = append(brokers, "'"+testbed.Loopback(proxy.Port)+"'")
	}
	brokers = append(brokers, "'"+testbed.Loopback(i.sharedBroker)+"'")
	text := fmt.Sprintf("listen: %s\nlease: %s\npipelines:\n", testbed.Loopback(i.port), lease)
	for n, r := range routes {
		if n == 0 || routes[n-1].pipeline != r.pipeline {
			text += fmt.Sprintf("  %s:\n    source: {%s, timeout: 3s}\n    sinks:\n", r.pipeline, sources[r.pipeline])
		}
		filter := ""
		if i.settings.filtered && r.pipeline != dynamo {
			filter = ", filter: {aggregate_type: [flight]}"
		}
		_, sink, _ := strings.Cut(r.nameIn(i.settings.deploy), "/")
		text += fmt.Sprintf("      %s: {type: kafka, brokers: [%s], topic: %s, exactly_once: %t, compression: %s, limits: {buffer: %s},\n"+
			"        timeout: %s, backoff: {base: 50ms, max: 500ms}, breaker: {open_for: 500ms}%s}\n",
			sink, strings.Join(brokers, ", "), r.topic(), r.exactlyOnce, i.settings.compression, i.settings.buffer, i.settings.timeout, filter)
	}
	return text
}
