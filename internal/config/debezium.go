package config

import (
	"cmp"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/relay/relay"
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
	if len(d.faults.found) == 0 {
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

// typedChanges reports whether the sink writes Debezium's change envelope, and refuses a source or a converter that cannot give it.
func (d *decoder) typedChanges(source relay.Source, sourceAt, sinkAt place) bool {
	if !d.wantsEnvelopes(sourceAt, sinkAt) {
		return false
	}
	converter := d.word(sinkAt, "converter")
	switch {
	case source != nil && source.Features().FetchChange == nil:
		d.refuse(sinkAt, "format", "Debezium's change envelope is only for type postgres-wal; use raw, envelope or cloudevents")
	case converter != "" && converter != format.JSONConverter:
		d.refuse(sinkAt, "converter", "changes are written only as the converter json would, without schemas; remove the key")
	}
	return true
}

// checkDeadLetterFormat refuses a target that would be handed plain changes where it promises envelopes.
func (d *decoder) checkDeadLetterFormat(source, sink place, targets []place) {
	for _, each := range targets {
		if each.key == d.word(sink, "dead_letter") && d.wantsEnvelopes(source, each) && !d.wantsEnvelopes(source, sink) {
			d.refuse(sink, "dead_letter", "that target has format debezium, which takes changes only from a sink that has it too; "+
				"change one of the formats")
		}
	}
}
