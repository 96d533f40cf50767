package main

import (
	"errors"
	"fmt"
	"testing"

	"github.com/relay/relay/internal/config"
)

// adapters are the built-in ones, as the config's decoder takes them.
var adapters = func() config.Adapters {
	var list []config.Adapter
	for _, adapter := range builtIn {
		list = append(list, config.Adapter(adapter))
	}
	return config.NewAdapters(list...)
}()

// FuzzAdapterKeys reaches each adapter's own reading of a value. Building an adapter connects to nothing.
func FuzzAdapterKeys(f *testing.F) {
	const poll, wal, stdout = "type: postgres-poll, url: 'postgres://db/app'", "type: postgres-wal, url: 'postgres://db/app'", "type: stdout"
	places := []struct{ source, sink, valid string }{
		{poll + ", table: ${V}", stdout, `app."Out.box"`},
		{poll + ", columns: {extra_headers: ${V}}", stdout, "a:b,c"},
		{poll + ", columns: {aggregate_id: ${V}}", stdout, "header.key"},
		{wal + ", capture: changes, tables: ${V}", stdout, "a.b,c"},
		{wal + ", capture: changes, tables: [a], exclude_columns: ${V}", stdout, "a.secret"},
		{"type: dynamodb-kinesis, table: orders, stream: ${V}", stdout, "arn:aws:kinesis:eu-west-1:123456789012:stream/orders"},
		{poll, "type: stdout, format: cloudevents, cloudevents: {source: ${V}}", "https://example.com/{aggregate_type}"},
		{poll, "type: kafka, topic: t, brokers: ${V}", "a:1,[::1]:2"},
		{poll, "type: kafka, brokers: [a:1], topic: ${V}", "a.{header.h}"},
		{poll, "type: nats, subject: s, url: ${V}", "nats://u:p@a:1,tls://b"},
		{poll, "type: nats, url: 'nats://a', subject: ${V}", "a.{event_type}"},
		{poll, "type: sqs, queue_url: ${V}", "https://sqs.eu-west-1.amazonaws.com/1/q.fifo"},
		{poll, "type: sns, topic_arn: ${V}", "arn:aws:sns:eu-west-1:123456789012:t.fifo"},
		{poll, "type: kinesis, stream: ${V}", "arn:aws:kinesis:eu-west-1:123456789012:stream/s"},
		{poll, "type: eventbridge, bus: ${V}", "arn:aws:events:eu-west-1:123456789012:event-bus/b"},
	}
	parse := func(place uint8, value string) error {
		at := places[int(place)%len(places)]
		text := fmt.Appendf(nil, "pipelines: {p: {source: {%s}, sinks: {s: {%s}}}}", at.source, at.sink)
		_, err := config.Parse("relay.yaml", text, adapters, func(string) (string, bool) { return value, true })
		return err
	}
	for i, place := range places {
		if f.Add(uint8(i), place.valid); parse(uint8(i), place.valid) != nil {
			f.Fatal(parse(uint8(i), place.valid))
		}
	}
	f.Fuzz(func(t *testing.T, place uint8, value string) {
		err := parse(place, value)
		if fault, ok := errors.AsType[*config.Error](err); err != nil && (!ok || fault.Key == "" || fault.Line == 0) {
			t.Errorf("the error has no place: %#v", err)
		}
	})
}
