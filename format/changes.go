package format

import (
	"context"
	"slices"

	"github.com/relay/relay"
)

// The headers by which templates, filters and operators see the key and the table of a typed change.
// The format "debezium" does not send them.
const (
	// HeaderChangeKey is the record's key in Debezium's format, or empty for a null one.
	HeaderChangeKey = "__relay.key"
	// HeaderChangeTable is "schema.table", as it ends the topic that Debezium would choose.
	HeaderChangeTable = "__relay.table"
)

// The headers by which the insert and the delete that a change of key makes name each other's key.
const (
	headerOldKey = "__debezium.oldkey"
	headerNewKey = "__debezium.newkey"
)

// changeHeaders are all that a typed change can have, in their order.
var changeHeaders = [...]string{HeaderChangeKey, HeaderChangeTable, headerOldKey, headerNewKey}

// IsChangeHeader reports whether a source must leave a writer's header out, since with
// it an outbox row would pass for a rendered change and choose its own key.
func IsChangeHeader(name string) bool { return name == HeaderChangeKey || name == HeaderChangeTable }

// Header returns an event's header of exactly that name. For a typed change it includes the headers that Render adds.
func Header(event *relay.Event, name string) (value string, found bool) {
	value, found = headerValue(event.Headers, name)
	if found || event.Change == nil {
		return value, found
	}
	switch name {
	case HeaderChangeKey:
		return string(appendChangeKey(nil, event.Change, event.Change.Key, false)), true
	case HeaderChangeTable:
		return topicSuffix(event.Change.Table), true
	}
	if other, moved := otherKeyHeader(event); moved && other.Name == name {
		return other.Value, true
	}
	return "", false
}

// Render returns a copy of a typed change that also has Debezium's envelope as its payload, and its key and table as
// headers. That is how a change is shown, parked, and sent in any format but "debezium". Any other event is returned as it is.
func Render(event *relay.Event) *relay.Event {
	if event.Change == nil || isRendered(event) {
		return event
	}
	rendered := *event
	rendered.Payload = changeEnvelope(event)
	rendered.Headers = slices.Clone(event.Headers)
	for _, name := range changeHeaders {
		if value, found := Header(event, name); found {
			rendered.Headers = append(rendered.Headers, relay.Header{Name: name, Value: value})
		}
	}
	return &rendered
}

// isRendered reports whether the event is a result of Render. An older release parked changes in that form, without a Change.
func isRendered(event *relay.Event) bool {
	_, found := headerValue(event.Headers, HeaderChangeKey)
	return found
}

// TypedChanges returns the view of a source that a sink with the format "debezium" needs: every read asks for
// typed changes. The source itself does not change, and can serve other sinks. It must have the feature FetchChange.
func TypedChanges(source relay.Source, pipeline string) relay.Source {
	return typedSource{Source: source, options: relay.ChangeOptions{Typed: true, Pipeline: pipeline}}
}

type typedSource struct {
	relay.Source
	options relay.ChangeOptions
}

func (s typedSource) Open(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	options.Changes = s.options
	return s.Source.Open(ctx, options)
}

func (s typedSource) Features() relay.SourceFeatures {
	features := s.Source.Features()
	fetch := features.FetchChange
	features.Fetch = func(ctx context.Context, stub *relay.Event) (*relay.Event, error) { return fetch(ctx, stub, s.options) }
	if features.History != nil {
		features.History = typedHistory{History: features.History, options: s.options}
	}
	features.Shape.EventTypes = append(slices.Clone(features.Shape.EventTypes), relay.ChangeTombstone)
	features.Shape.Headers = map[string][]string{}
	for _, name := range changeHeaders {
		features.Shape.Headers[name] = nil
	}
	features.TableShape = nil // The config says all there is to say of changes.
	return features
}

type typedHistory struct {
	relay.History
	options relay.ChangeOptions
}

func (h typedHistory) Read(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	options.Changes = h.options
	return h.History.Read(ctx, options)
}
