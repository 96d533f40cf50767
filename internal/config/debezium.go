package config

import (
	"cmp"
	"context"
	"reflect"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
)

// word is a key's value, or "". Faults are left to the decoding to report.
func (d *decoder) word(parent place, key string) (word string) {
	if at, found := d.child(parent, key); found {
		word, _ = d.scalar(at)
	}
	return word
}

// withDefault gives a sink a value for a key that its type has and that it leaves out or empty.
func (d *decoder) withDefault(sink place, key, value string) place {
	adapter, known := d.adapters.Sinks[d.word(sink, "type")]
	if !known || !slices.ContainsFunc(reflect.VisibleFields(adapter.keys), func(field reflect.StructField) bool { return field.Tag.Get("yaml") == key }) {
		return sink
	}
	if at, found := d.child(sink, key); found {
		if given, err := d.scalar(at); given != "" || err != nil {
			return sink
		}
	}
	return withValue(sink, key, value)
}

// withValue sets a key of a mapping, in place of any value that it has.
func withValue(at place, key, value string) place {
	merged := mapping(text(key), text(value), &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!merge"}, at.node)
	merged.Content[0].Line, at.node = at.line, merged
	return at
}

// mayBeDebezium reports whether a key could say "debezium" once its faults are fixed.
func (d *decoder) mayBeDebezium(at place, key string) bool {
	return len(d.faults.found) > 0 && (d.faults.hasUnread(joinPath(at.path, key)) || nearest(d.word(at, key), []string{format.DebeziumName}) != nil)
}

// headerless sinks keep their envelope under the preset, since in Debezium's format they would send no id.
var headerless = []string{"stdout", "eventbridge", "kinesis"}

func (d *decoder) withDebeziumDefaults(pipeline string, source, sink place) place {
	preset := d.word(source, "preset") == format.DebeziumName
	if preset && !slices.Contains(headerless, d.word(sink, "type")) {
		sink = d.withDefault(sink, "format", format.DebeziumName)
	}
	switch changes := d.word(source, "capture") == "changes"; {
	case d.wantsEnvelopes(source, sink):
		return d.withDefault(sink, "topic", cmp.Or(d.word(source, "topic_prefix"), pipeline)+".{header."+format.HeaderChangeTable+"}")
	case !changes && (preset || d.word(sink, "format") == format.DebeziumName):
		return d.withDefault(sink, "topic", "outbox.event.{aggregate_type}")
	}
	return sink
}

func (d *decoder) wantsEnvelopes(source, sink place) bool {
	return d.word(source, "capture") == "changes" && d.word(sink, "format") == format.DebeziumName
}

// sourceFor returns the pipeline's source as the sink needs it: with typed changes if the sink writes Debezium's change envelope.
func (d *decoder) sourceFor(pipeline Pipeline, sourceAt, sinkAt place) relay.Source {
	source := pipeline.Source
	if !d.wantsEnvelopes(sourceAt, sinkAt) {
		return source
	}
	typed := featuresOf(source).FetchChange != nil
	converter := d.word(sinkAt, "converter")
	switch {
	case !typed && source != nil:
		d.refuse(sinkAt, "format", "Debezium's change envelope is only for type postgres-wal; use raw, envelope or cloudevents")
	case converter != "" && converter != format.JSONConverter:
		d.refuse(sinkAt, "converter", "changes are written only as the converter json would, without schemas; remove the key")
	case typed:
		return format.TypedChanges(source, pipeline.Name)
	}
	return source
}

// checkDeadLetterFormat refuses a target that would be handed plain changes where it promises envelopes.
func (d *decoder) checkDeadLetterFormat(source, sink place, targets []target) {
	for _, each := range targets {
		if each.Name == d.word(sink, "dead_letter") && d.wantsEnvelopes(source, each.at) && !d.wantsEnvelopes(source, sink) {
			d.refuse(sink, "dead_letter", "that target has format debezium, which takes changes only from a sink that has it too; change one of the formats")
		}
	}
}

// sinkWithColumns gives a sink its source's OutboxColumns in the options of every Connect.
type sinkWithColumns struct {
	sink    relay.Sink
	columns func(context.Context) (relay.OutboxColumns, error)
}

func withOutboxColumns(sink relay.Sink, source relay.Source) relay.Sink {
	columns := featuresOf(source).OutboxColumns
	if sink == nil || columns == nil {
		return sink
	}
	return sinkWithColumns{sink: sink, columns: columns}
}

func (s sinkWithColumns) Connect(ctx context.Context, options relay.WriteOptions) (relay.Writer, error) {
	options.OutboxColumns = s.columns
	return s.sink.Connect(ctx, options)
}

func (s sinkWithColumns) Features() relay.SinkFeatures {
	features := s.sink.Features()
	if passive := features.Passive; passive != nil {
		features.Passive = func() relay.Sink { return sinkWithColumns{sink: passive(), columns: s.columns} }
	}
	return features
}
