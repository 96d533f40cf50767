package spec

import (
	"context"
	"maps"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/route"
)

// This file fits a source's events to each sink, and refuses settings that no such event can meet.

// wantsTypedChanges reports whether a sink writes row changes in Debezium's envelope.
func (p PipelineDraft) wantsTypedChanges(sink SinkDraft) bool {
	capturesChanges := featuresOf(p.Source).FetchChange != nil
	return sink.TypedChanges || capturesChanges && sink.Sink != nil && sink.Sink.Features().TypedChanges
}

// sourceFor returns the pipeline's source, with its events in the shape that the sink's format needs.
func (p PipelineDraft) sourceFor(sink SinkDraft) relay.Source {
	if p.wantsTypedChanges(sink) && featuresOf(p.Source).FetchChange != nil {
		return format.TypedChanges(p.Source, p.Name)
	}
	return p.Source
}

func (p PipelineDraft) shapeFor(sink SinkDraft) relay.Shape {
	return featuresOf(p.sourceFor(sink)).Shape
}

// lacksTypedChanges reports whether the config asks for typed changes from a source that has none, or that could not be built.
// That is a fault already. The shape of the sink's events is then unknown, so no setting is checked against it.
func (p PipelineDraft) lacksTypedChanges(sink SinkDraft) bool {
	return sink.TypedChanges && featuresOf(p.Source).FetchChange == nil
}

func (p PipelineDraft) checkTypedChanges(at section, sink SinkDraft) {
	if p.Source != nil && p.lacksTypedChanges(sink) {
		at.refuse("format", "Debezium's change envelope is only for type postgres-wal; use raw, envelope or cloudevents")
	}
}

// NoValues is the problem of a filter's condition that is present but empty, as when a variable is.
// To send everything then would be a bad guess, and so would to send nothing.
const NoValues = "has no values; list those to send, or remove the key"

// checkFilter returns the sink's filter without the conditions that it has refused.
func (p PipelineDraft) checkFilter(at section, sink SinkDraft) route.Filter {
	filter := sink.Filter
	filter.Headers = nil
	for _, condition := range sink.Filter.Headers {
		headerAt := at.child("filter", "header", condition.Name)
		switch {
		case format.Reserved(condition.Name):
			headerAt.refuse("", "is one of relay's own headers; name one of the writer's, or use filter.aggregate_type or filter.event_type")
		case len(condition.Values) == 0:
			headerAt.refuse("", NoValues)
		default:
			filter.Headers = append(filter.Headers, condition)
		}
	}
	if key, problem := filter.Unmatched(p.shapeFor(sink)); key != "" && !p.lacksTypedChanges(sink) {
		at.refuse("filter."+key, "%s", problem)
	}
	return filter
}

// targetShape is the shape of the events that a target can get. Dead letters have their route's headers, and some of their own.
func (p PipelineDraft) targetShape(target SinkDraft) relay.Shape {
	shape := p.shapeFor(target)
	if shape.Headers == nil {
		return shape
	}
	shape.Headers = maps.Clone(shape.Headers)
	for _, sink := range p.Sinks {
		if sink.DeadLetter != target.Name {
			continue
		}
		maps.Copy(shape.Headers, p.shapeFor(sink).Headers)
		for _, name := range route.DeadLetterHeaders() {
			shape.Headers[name] = nil
		}
	}
	return shape
}

// checkTemplates refuses a placeholder for a header that no event of the shape has.
func (p PipelineDraft) checkTemplates(at section, sink SinkDraft, shape relay.Shape) {
	if p.lacksTypedChanges(sink) {
		return
	}
	for _, template := range sink.Templates {
		for _, header := range format.HeadersIn(template.Text) {
			if reason := format.MissingHeader(shape, header); reason != "" {
				at.refuse(template.Key, "no event can fill its placeholder: %s; use {aggregate_type} or {event_type} instead", reason)
			}
		}
	}
}

// featuresOf allows for a source that could not be built.
func featuresOf(source relay.Source) relay.SourceFeatures {
	if source == nil {
		return relay.SourceFeatures{}
	}
	return source.Features()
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
