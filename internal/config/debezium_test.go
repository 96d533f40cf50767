package config_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/sink/kafka"
	"github.com/relay/relay/sink/stdout"
)

type captureKeys struct {
	Capture string `yaml:"capture"`
	Preset  string `yaml:"preset"`
}

type envelopingSource struct {
	relay.Source
	prefix string
}

// Features has a FetchChange that notes the prefix of its options.
func (s *envelopingSource) Features() relay.SourceFeatures {
	return relay.SourceFeatures{FetchChange: func(_ context.Context, stub *relay.Event, options relay.ChangeOptions) (*relay.Event, error) {
		s.prefix = options.Pipeline
		return stub, nil
	}}
}

// describeDebezium gives the one route's format, topic and envelope prefix, or the error.
func describeDebezium(source, sink string) string {
	sources := func(build func() relay.Source) config.Adapter {
		return config.SourceAdapter("", func(captureKeys) (relay.Source, error) { return build(), nil })
	}
	loaded, err := config.Parse("f", fmt.Appendf(nil, `x-kafka: &kafka {type: kafka, brokers: [a:1]}
pipelines:
  app:
    source: {%s}
    sinks: {s: {%s}}
    targets: {dead: {type: stdout, format: %s}}`, source, sink, map[bool]string{true: "debezium", false: "raw"}[strings.Contains(sink, "dead_letter")]),
		config.Adapters{Sinks: adapters.Sinks, Sources: map[string]config.Adapter{
			"wal": sources(func() relay.Source { return &envelopingSource{} }), "other": sources(func() relay.Source { return sourceKeys{} }),
		}}, func(string) (string, bool) { return "", true })
	if err != nil {
		return err.Error()
	}
	route := loaded.Routes()[0]
	enveloping, _ := loaded.Pipelines[0].Source.(*envelopingSource)
	if fetch := route.Source.Features().Fetch; fetch != nil {
		_, _ = fetch(context.Background(), nil)
	}
	if printer, prints := route.Sink.(sinkKeys[stdout.Config]); prints {
		return fmt.Sprintf("%s||%s.", printer.keys.Format, enveloping.prefix)
	}
	producer, _ := route.Sink.(sinkKeys[kafka.Config])
	return fmt.Sprintf("%s|%s|%s.", producer.keys.Format, producer.keys.Topic, enveloping.prefix)
}

func TestDebeziumDefaults(t *testing.T) {
	const preset, changes = "type: wal, preset: debezium", "type: wal, capture: changes"
	for _, each := range [][3]string{
		{preset, "<<: *kafka", "debezium|outbox.event.{aggregate_type}|."},
		{preset, "<<: *kafka, topic: '${EMPTY}', format: ", "debezium|outbox.event.{aggregate_type}|."},
		{preset, "<<: *kafka, topic: mine, format: cloudevents", "cloudevents|mine|."},
		{preset, "<<: *kafka, topic: [a]", "f:5: pipelines.app.sinks.s.topic: expected a single value"},
		{preset, "<<: *kafka, convertor: json", `f:5: pipelines.app.sinks.s: unknown key "convertor"`},
		{preset, "type: stdout", "||."},
		{"type: wal", "<<: *kafka, format: debezium", "debezium|outbox.event.{aggregate_type}|."},
		{"type: wal", "<<: *kafka", "f:5: pipelines.app.sinks.s.topic: required"},
		{preset + ", capture: changes", "<<: *kafka", "debezium|app.{header.__relay.table}|app."},
		{preset + ", capture: changes", "<<: *kafka, format: raw", "f:5: pipelines.app.sinks.s.topic: required"},
		{changes, "type: stdout, format: debezium, converter: json", "debezium||app."},
		{changes, "type: stdout, format: debezium, converter: json-schema", "f:5: pipelines.app.sinks.s.converter: changes are written only"},
		{changes, "type: stdout, on_reject: dead_letter, dead_letter: dead", "f:5: pipelines.app.sinks.s.dead_letter: that target has format debezium"},
		{"type: other, capture: changes", "type: stdout, format: debezium", "f:5: pipelines.app.sinks.s.format: Debezium's change envelope is only for"},
	} {
		if got := describeDebezium(each[0], each[1]); !strings.HasPrefix(got, each[2]) {
			t.Errorf("%s; %s:\n got %s\nwant %s", each[0], each[1], got, each[2])
		}
	}
}

func (*envelopingSource) Store(string) relay.Store { return nil }
