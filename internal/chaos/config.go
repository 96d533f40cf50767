package main

import (
	"fmt"
	"strings"

	"github.com/relay/relay/internal/testbed"
	"github.com/relay/relay/internal/testbed/fakestreams"
)

// The pipelines. The first two read the same outbox.
const poll, wal, dynamo = "poll", "wal", "dynamo"

// route has a topic to itself.
type route struct {
	pipeline    string
	exactlyOnce bool
}

var routes = []route{{poll, false}, {poll, true}, {wal, false}, {wal, true}, {dynamo, false}, {dynamo, true}}

// slots is the number of routes that read the WAL.
const slots = 2

func (r route) sink() string {
	if r.exactlyOnce {
		return "exactly-once"
	}
	return "at-least-once"
}

func (r route) String() string { return r.pipeline + "/" + r.sink() }
func (r route) topic() string  { return r.pipeline + "." + r.sink() }

// settings are what a reload changes: timeout and buffer in place, and compression by restarting every route.
type settings struct{ timeout, buffer, compression string }

// A sink's timeout is one that many faults outlast. In a rest it is long, or on a busy machine a backlog would never clear.
const timeoutInStorm, timeoutAtRest = "2s", "20s"

// The codecs must need about the same memory, or a measurement would take lz4's blocks of 4 MiB for a leak.
var buffers, compressions = []string{"32MiB", "2MiB"}, []string{"snappy", "none"}

func (i *instance) config() string {
	url := postgresURL(i.postgres[0].Port, i.postgres[1].Port)
	sources := map[string]string{
		poll:   fmt.Sprintf("type: postgres-poll, url: %q, retention: 5s", url),
		wal:    fmt.Sprintf("type: postgres-wal, url: %q", url),
		dynamo: fmt.Sprintf("type: dynamodb-streams, table: %s, endpoint: 'http://%s', poll_interval: 400ms, empty_pages: 3", fakestreams.Table, testbed.Loopback(i.dynamo[0].Port)),
	}
	var brokers []string
	for _, proxy := range i.kafka {
		brokers = append(brokers, "'"+testbed.Loopback(proxy.Port)+"'")
	}
	text := fmt.Sprintf("listen: %s\nlease: 2s\npipelines:\n", testbed.Loopback(i.port))
	for n, r := range routes {
		if n == 0 || routes[n-1].pipeline != r.pipeline {
			text += fmt.Sprintf("  %s:\n    source: {%s, timeout: 3s}\n    sinks:\n", r.pipeline, sources[r.pipeline])
		}
		text += fmt.Sprintf("      %s: {type: kafka, brokers: [%s], topic: %s, exactly_once: %t, compression: %s, limits: {buffer: %s},\n"+
			"        timeout: %s, backoff: {base: 50ms, max: 500ms}, breaker: {open_for: 500ms}}\n",
			r.sink(), strings.Join(brokers, ", "), r.topic(), r.exactlyOnce, i.settings.compression, i.settings.buffer, i.settings.timeout)
	}
	return text
}
