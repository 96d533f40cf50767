package outbox

import (
	"encoding/json"
	"maps"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/wire"
)

// Redact is custody.Redactor's for an outbox. A stub's payload is its row as JSON, from which it takes the columns that are not mapped.
func (m Mapping) Redact(events []*relay.Event) []*relay.Event {
	redacted := slices.Clone(events)
	for i, event := range events {
		var row map[string]string
		if event.Defect == nil || json.Unmarshal(event.Payload, &row) != nil {
			continue
		}
		layout, before := m.Fit("", slices.Collect(maps.Keys(row))), len(row)
		maps.DeleteFunc(row, func(column, _ string) bool { return !layout.Sends(column) })
		if len(row) < before {
			redacted[i] = new(*event)
			redacted[i].Payload = wire.JSON(row)
		}
	}
	return redacted
}
