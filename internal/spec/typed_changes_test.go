package spec

import (
	"context"
	"slices"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/sink/stdout"
)

type changeSource struct{ relay.Source }

func (changeSource) Store(string) relay.Store { return nil }

func (changeSource) Features() relay.SourceFeatures {
	return relay.SourceFeatures{FetchChange: func(context.Context, *relay.Event, relay.ChangeOptions) (*relay.Event, error) { return nil, nil }}
}

func TestOnlyASinkWithDebeziumsFormatReadsTypedChanges(t *testing.T) {
	pipeline := PipelineDraft{Name: "app", Source: changeSource{}}
	for _, name := range []string{"debezium", "raw"} {
		sink := testkit.Must(stdout.New(stdout.Config{Keys: format.Keys{Format: name}}))(t)
		pipeline.Sinks = append(pipeline.Sinks, SinkDraft{Name: name, Sink: sink})
	}
	config, faults := Build(Draft{Pipelines: []PipelineDraft{pipeline}})
	if len(faults) > 0 {
		t.Fatal(faults)
	}
	for _, each := range config.Routes() {
		if typed := slices.Contains(each.Source.Features().Shape.EventTypes, relay.ChangeTombstone); typed != (each.Name == "app/debezium") {
			t.Errorf("%s reads typed changes: %t", each.Name, typed)
		}
	}
}

func TestAFaultySourceIsNotBlamedOnTheHeadersOfItsChanges(t *testing.T) {
	sink := SinkDraft{
		Name:         "rows",
		TypedChanges: true,
		Templates:    []Template{{Key: "topic", Text: "app.{header." + format.HeaderChangeTable + "}"}},
		Filter:       NewFilter(nil, nil, map[string][]string{format.HeaderChangeTable: {"public.flights"}}),
	}
	if _, faults := Build(Draft{Pipelines: []PipelineDraft{{Name: "app", Sinks: []SinkDraft{sink}}}}); len(faults) > 0 {
		t.Errorf("the sink of a source that could not be built has faults: %v", faults)
	}
}
