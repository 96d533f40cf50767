package outboxrow

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
)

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

// originOf returns the Origin of an event that has only its writer's headers so far. If an
// Extra column is NULL, the writer's header of that name stays, and must not count as the column's.
func (l *Layout) originOf(event *relay.Event, values [][]byte) *relay.Origin {
	used := l.used
	for i, value := range values {
		extra := l.Extra[i]
		if value == nil && slices.ContainsFunc(event.Headers, func(header relay.Header) bool { return extra.gives(header.Name) }) {
			used.Extra = slices.DeleteFunc(slices.Clone(used.Extra), func(other Extra) bool { return other == extra })
		}
	}
	if len(used.Extra) == len(l.Extra) {
		return l.origin
	}
	return used.origin(l.origin.Mapping)
}

// presentName follows a rename: the column's name is gone, and a new name is at its index.
func (u usedColumns) presentName(column string, today []string) string {
	at := slices.Index(u.All, column)
	if at >= 0 && at < len(today) && !slices.Contains(today, column) && !slices.Contains(u.All, today[at]) {
		return today[at]
	}
	return column
}

// HeaderLookup returns what the row with an event's id has in its column of headers, if that can be known.
type HeaderLookup func(id string) (headers []relay.Header, known bool, err error)

// Redact removes from a parked event what the mapping does not send; see relay.SourceFeatures.Redact.
// today is the table's present layout, or nil if the table is gone.
func (m Mapping) Redact(event *relay.Event, today *Layout, lookUp HeaderLookup) (_ *relay.Event, err error) {
	var used usedColumns
	if event.Origin != nil && json.Unmarshal([]byte(event.Origin.Columns), &used) == nil {
		event = m.withoutUnmapped(event, used, today)
	} else if today != nil {
		if event, err = today.withoutUnmappedHeaders(event, lookUp); err != nil {
			return nil, err
		}
	}
	return m.redactRow(event), nil
}

// redactRow takes the columns that are not mapped out of a stub's payload, which is its row as JSON.
func (m Mapping) redactRow(event *relay.Event) *relay.Event {
	var row map[string]string
	if event.Fault == nil || json.Unmarshal(event.Payload, &row) != nil {
		return event
	}
	layout := m.Fit("", slices.Collect(maps.Keys(row)))
	before := len(row)
	maps.DeleteFunc(row, func(column, _ string) bool { return !layout.Sends(column) })
	if len(row) == before {
		return event
	}
	redacted := *event
	redacted.Payload = format.JSON(row)
	return &redacted
}

// withoutUnmappedHeaders is for an event that was parked with no Origin. A header stays if today's mapping would give
// the event's row one of that name. If the row is gone, only a header with an unmapped column's name is known to be from one.
func (l *Layout) withoutUnmappedHeaders(event *relay.Event, lookUp HeaderLookup) (_ *relay.Event, err error) {
	unmapped := slices.DeleteFunc(slices.Clone(l.used.All), func(column string) bool {
		return slices.Contains(l.Columns[:], column) || l.Sends(column)
	})
	mapped := func(header relay.Header) bool {
		return slices.ContainsFunc(l.Extra, func(extra Extra) bool { return extra.gives(header.Name) })
	}
	if len(unmapped) == 0 || !slices.ContainsFunc(event.Headers, func(header relay.Header) bool { return !mapped(header) }) {
		return event, nil
	}
	var own []relay.Header
	known := false
	if l.envelope != Watermill { // Watermill's headers are inside the payload.
		if own, known, err = lookUp(event.ID); err != nil {
			return nil, err
		}
	}
	redacted := *event
	redacted.Headers = nil
	for _, header := range event.Headers {
		at := slices.IndexFunc(own, func(other relay.Header) bool { return other.Name == header.Name })
		switch {
		case mapped(header), !known && findColumn(unmapped, header.Name) == "":
			redacted.Headers = append(redacted.Headers, header)
		case at >= 0:
			redacted.Headers = append(redacted.Headers, own[at])
		}
	}
	if slices.Equal(redacted.Headers, event.Headers) {
		return event, nil
	}
	return &redacted, nil
}

// withoutUnmapped takes out of an event what came from columns that the mapping does not send. It returns the same
// event if there is nothing to take out.
// An event that loses a part it needs becomes a stub with no payload, and so stays parked.
func (m Mapping) withoutUnmapped(event *relay.Event, used usedColumns, present *Layout) *relay.Event {
	var today, names []string
	if present != nil {
		today = present.used.All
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
			from[ID] = from[Payload]
			from[AggregateType] = from[Payload]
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
	redacted.Headers = slices.DeleteFunc(slices.Clone(event.Headers), func(header relay.Header) bool {
		return unmapped(columnOf(header.Name))
	})
	changed := len(redacted.Headers) < len(event.Headers)
	var missing []Part
	texts := [PartCount]*string{
		ID: &redacted.ID, AggregateType: &redacted.AggregateType, AggregateID: &redacted.AggregateID, EventType: &redacted.Type,
	}
	for _, part := range []Part{ID, AggregateType, AggregateID, EventType, Payload, CreatedAt} {
		switch {
		case !unmapped(from[part]):
		case layout.fixed[part] != nil && layout.fromHeader[part] == "" &&
			(m.Constants[part] != "" || present != nil && present.Columns[part] == ""):
			changed = changed || *texts[part] != string(layout.fixed[part])
			*texts[part] = string(layout.fixed[part])
		default:
			changed = true
			missing = append(missing, part)
			if texts[part] != nil {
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
