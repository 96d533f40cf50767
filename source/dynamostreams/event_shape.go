package dynamostreams

import (
	"github.com/relay/relay"
	"github.com/relay/relay/source/dynamostreams/internal/capture"
)

// EventShape is what the config says of the source's events.
func (s *source) EventShape() relay.Shape {
	if s.Capture.Mode != capture.Changes {
		return relay.Shape{}
	}
	shape := relay.Shape{
		Cause: "`capture: changes`", Operations: true, Headers: map[string][]string{"ttl": {"true"}},
		AggregateTypes: []string{s.Capture.Table}, EventTypes: []string{"insert", "update", "delete"},
	}
	if s.Segments > 0 {
		shape.EventTypes = append(shape.EventTypes, "snapshot")
	}
	return shape
}
