package outbox

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/relay/relay"
)

// ID is equal for equal mappings.
func (m Mapping) ID() string {
	text, _ := json.Marshal(m) // It has no type that can fail.
	return fmt.Sprintf("%.8x", sha256.Sum256(text))
}

// usedColumns is the relay.Origin.Columns of an outbox's event. It is stored, with the parts in the order of their constants.
type usedColumns struct {
	// Table is the table's bare name, and All its columns at the time.
	Table      string   `json:"table"`
	All        []string `json:"all"`
	Parts      Names    `json:"parts"`
	FromHeader Names    `json:"from_header,omitzero"`
	Extra      []Extra  `json:"extra,omitempty"`
	Envelope   Envelope `json:"envelope,omitempty"`
}

func (u usedColumns) origin(mapping string) *relay.Origin {
	text, _ := json.Marshal(u) // It has no type that can fail.
	return &relay.Origin{Mapping: mapping, Columns: string(text)}
}

// gives reports whether the column sets a header of this name.
func (e Extra) gives(header string) bool {
	if e.Header == "" {
		return header == "traceparent" || header == "tracestate"
	}
	return header == e.Header
}

// originOf takes an event that has only its writer's headers so far. If an Extra column
// is NULL, the writer's header of that name stays, and must not count as the column's.
func (l *Layout) originOf(event *relay.Event, values [][]byte) *relay.Origin {
	used := l.used
	for i, value := range values {
		if extra := l.Extra[i]; value == nil && slices.ContainsFunc(event.Headers, func(header relay.Header) bool { return extra.gives(header.Name) }) {
			used.Extra = slices.DeleteFunc(slices.Clone(used.Extra), func(other Extra) bool { return other == extra })
		}
	}
	if len(used.Extra) == len(l.Extra) {
		return l.origin
	}
	return used.origin(l.origin.Mapping)
}

// presentName follows a rename: the column's name is gone, and a new name has its place.
func (u usedColumns) presentName(column string, today []string) string {
	if at := slices.Index(u.All, column); at >= 0 && at < len(today) && !slices.Contains(today, column) && !slices.Contains(u.All, today[at]) {
		return today[at]
	}
	return column
}

// withoutUnmapped takes out of an event what came from columns that the mapping does not send. It returns the same
// event if there is nothing. An event that loses a part it needs becomes a stub with no payload, and so stays parked.
func (m Mapping) withoutUnmapped(event *relay.Event, used usedColumns, table Table) *relay.Event {
	var today, names []string
	for _, column := range table.Columns {
		today = append(today, column.Name)
	}
	for _, column := range used.All {
		names = append(names, used.presentName(column, today))
	}
	layout := m.Fit(used.Table, names)
	unmapped := func(column string) bool { return column != "" && !layout.Sends(used.presentName(column, today)) }

	// from has the column that each part's value came from.
	from := used.Parts
	if used.Envelope == Watermill {
		from[Headers] = from[Payload]
		if unmapped(from[Payload]) {
			from[ID], from[AggregateType] = from[Payload], from[Payload]
		}
	}
	if used.Envelope == Eventuate && unmapped(from[Headers]) {
		from[Payload] = from[Headers]
	}
	columnOf := func(header string) string {
		if at := slices.IndexFunc(used.Extra, func(extra Extra) bool { return extra.gives(header) }); at >= 0 {
			return used.Extra[at].Column
		}
		return from[Headers]
	}
	for _, part := range textParts {
		if header := used.FromHeader[part]; header != "" && headerIndex(event, header) >= 0 {
			from[part] = columnOf(header)
		}
	}

	redacted := *event
	redacted.Headers = slices.DeleteFunc(slices.Clone(event.Headers), func(header relay.Header) bool { return unmapped(columnOf(header.Name)) })
	changed, missing := len(redacted.Headers) < len(event.Headers), []Part(nil)
	texts := [partCount]*string{ID: &redacted.ID, AggregateType: &redacted.AggregateType, AggregateID: &redacted.AggregateID, EventType: &redacted.Type}
	for _, part := range []Part{ID, AggregateType, AggregateID, EventType, Payload, CreatedAt} {
		switch {
		case !unmapped(from[part]):
		case layout.fixed[part] != nil && layout.fromHeader[part] == "" && (m.Constants[part] != "" || table.Layout != nil && !table.Has(part)):
			changed = changed || *texts[part] != string(layout.fixed[part])
			*texts[part] = string(layout.fixed[part])
		default:
			if changed, missing = true, append(missing, part); texts[part] != nil {
				*texts[part] = ""
			}
		}
	}
	if slices.Contains(missing, ID) {
		redacted.ID = "parked-" + event.Sequence // The commands need something to name it by.
	}
	if slices.Contains(missing, CreatedAt) {
		redacted.Time = time.Time{}
	}
	if len(missing) > 0 {
		redacted.Payload = nil
		redacted.SetFault(fmt.Errorf("its %s came from the column %q, which the config no longer maps; "+
			"map that column again and retry the event, or drop it with `relay parked skip`", missing[0], from[missing[0]]))
	}
	if !changed {
		return event
	}
	return &redacted
}
