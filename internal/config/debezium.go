package config

import (
	"cmp"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/relay/relay/format"
)

// withDefault gives a sink a value for a key that its type has and that it leaves out or empty.
func (d *decoder) withDefault(sink place, name, value string) place {
	adapter, known := d.adapters.Sinks[d.word(sink, "type")]
	if !known || !slices.ContainsFunc(keysOf(adapter.keys), func(each key) bool { return each.name == name }) {
		return sink
	}
	if at, found := d.child(sink, name); found {
		if given, err := d.scalar(at); given != "" || err != nil {
			return sink
		}
	}
	return withValue(sink, name, value)
}

// withValue sets a key of a mapping, in place of any value that it has.
func withValue(at place, key, value string) place {
	merged := mapping(text(key), text(value), &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!merge"}, at.node)
	merged.Content[0].Line = at.line
	at.node = merged
	return at
}

// mayBeDebezium reports whether a key could say "debezium" once its faults are fixed.
func (d *decoder) mayBeDebezium(at place, key string) bool {
	if d.faults.isEmpty() {
		return false
	}
	return d.faults.hasUnread(joinPath(at.path, key)) || nearest(d.word(at, key), []string{format.DebeziumName}) != nil
}

// withDebeziumDefaults gives a sink the format and the topic that Debezium would use, where the config implies them.
func (d *decoder) withDebeziumDefaults(pipeline string, source, sink place) place {
	preset := d.word(source, "preset") == format.DebeziumName
	// A headerless sink keeps its envelope under the preset, since in Debezium's format it would send no id.
	if adapter, known := d.adapters.Sinks[d.word(sink, "type")]; preset && known && !adapter.isHeaderless() {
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

// wantsEnvelopes reports whether the sink sends row changes in Debezium's envelope.
func (d *decoder) wantsEnvelopes(source, sink place) bool {
	return d.word(source, "capture") == "changes" && d.word(sink, "format") == format.DebeziumName
}

// needsTypedChanges is wantsEnvelopes, and refuses a converter that cannot write those envelopes.
func (d *decoder) needsTypedChanges(source, sink place) bool {
	if !d.wantsEnvelopes(source, sink) {
		return false
	}
	if converter := d.word(sink, "converter"); converter != "" && converter != format.JSONConverter {
		d.refuse(sink, "converter", "changes are written only as the converter json would, without schemas; remove the key")
	}
	return true
}
