package config

import (
	"reflect"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/route"
)

type filterKeys struct {
	// AggregateType lists the aggregate types to send, in exact spelling. Default: all.
	AggregateType []string `yaml:"aggregate_type"`
	// EventType lists the event types to send, in exact spelling. Default: all.
	EventType []string `yaml:"event_type"`
	// Header maps names of the writer's headers to lists of values. An event is sent
	// only if it has each of these headers, with one of its values. Default: none.
	Header *yaml.Node `yaml:"header"`
}

func (d *decoder) filter(sink place, keys filterKeys) route.Filter {
	// To send everything because a variable was empty would be a bad guess, and so would to send nothing.
	const noValues = "has no values; list those to send, or remove the key"
	filter := route.Filter{AggregateTypes: keys.AggregateType, EventTypes: keys.EventType}
	at, _ := d.child(sink, "filter")
	if listAt, found := d.child(at, "aggregate_type"); found && len(keys.AggregateType) == 0 {
		d.refuse(listAt, "", noValues)
	}
	if listAt, found := d.child(at, "event_type"); found && len(keys.EventType) == 0 {
		d.refuse(listAt, "", noValues)
	}
	headersAt, _ := d.child(at, "header")
	for _, entry := range d.readEntries(headersAt) {
		condition := route.HeaderCondition{Name: entry.key}
		d.decodeList(entry, reflect.ValueOf(&condition.Values).Elem())
		switch {
		case format.Reserved(entry.key):
			d.refuse(entry, "", "is one of relay's own headers; name one of the writer's, or use filter.aggregate_type or filter.event_type")
		case isNull(entry.node) || len(condition.Values) == 0:
			d.refuse(entry, "", noValues)
		default:
			filter.Headers = append(filter.Headers, condition)
		}
	}
	slices.SortFunc(filter.Headers, func(a, b route.HeaderCondition) int { return strings.Compare(a.Name, b.Name) })
	return filter
}
