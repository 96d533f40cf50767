package config

import (
	"maps"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/route"
)

// templateKeys are the keys, of any type of sink, whose values may have placeholders.
var templateKeys = []string{"topic", "subject", "url", "detail_type", "cloudevents.source"}

func shapeOf(source relay.Source) relay.Shape { return featuresOf(source).Shape }

// checkMatches refuses a filter or a template that no event of the pipeline's source can match. The sinks are in the order of its routes.
func (d *decoder) checkMatches(pipeline Pipeline, sinks []place, targets []target) {
	for i, config := range pipeline.Routes {
		shape := shapeOf(config.Source)
		if key, problem := config.Filter.Unmatched(shape); key != "" {
			d.refuse(sinks[i], "filter."+key, problem)
		}
		d.checkTemplates(sinks[i], shape)
	}
	for _, each := range targets {
		shape := shapeOf(each.Source)
		for _, config := range pipeline.Routes {
			if config.DeadLetter != each.Target || shape.Headers == nil {
				continue
			}
			maps.Copy(shape.Headers, shapeOf(config.Source).Headers)
			for _, name := range route.DeadLetterHeaders() {
				shape.Headers[name] = nil
			}
		}
		d.checkTemplates(each.at, shape)
	}
}

func (d *decoder) checkTemplates(sink place, shape relay.Shape) {
	for _, key := range templateKeys {
		parent, name := sink, key
		if outer, inner, nested := strings.Cut(key, "."); nested {
			var found bool
			if parent, found = d.child(sink, outer); !found {
				continue
			}
			name = inner
		}
		for _, header := range format.HeadersIn(d.word(parent, name)) {
			if reason := format.MissingHeader(shape, header); reason != "" {
				d.refuse(sink, key, "no event can fill its placeholder: "+reason+"; use {aggregate_type} or {event_type} instead")
			}
		}
	}
}
