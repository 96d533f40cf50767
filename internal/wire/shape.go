package wire

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Shape is what all of a source's events have in common. The zero Shape allows any event.
type Shape struct {
	// AggregateTypes and EventTypes list all that can occur. Nil allows any.
	AggregateTypes, EventTypes []string
	// Operations is set if the event types are the operations of captured changes.
	Operations bool
	// Headers has the only headers that can occur, each with its values or with nil for any. A nil map allows any header.
	Headers map[string][]string
	// Cause completes "with", as in "with `capture: changes`".
	Cause string
}

// MissingHeader says why no event has the header, or returns "".
func (s Shape) MissingHeader(name string) string {
	if _, occurs := s.Headers[name]; occurs {
		return ""
	}
	if IsChangeHeader(name) {
		return fmt.Sprintf("only changes in the format debezium have the header %q", name)
	}
	if s.Headers == nil {
		return ""
	}
	if len(s.Headers) == 0 {
		return fmt.Sprintf("with %s, events have no headers, so none has %q", s.Cause, name)
	}
	return fmt.Sprintf("with %s, no event has the header %q, only %s", s.Cause, name, strings.Join(slices.Sorted(maps.Keys(s.Headers)), ", "))
}

// HeadersIn lists the headers that a template's text has placeholders for.
func HeadersIn(text string) (names []string) {
	template, _ := ParseTemplate(text) // The sink reports a text that is no template.
	for _, part := range template {
		if name, isHeader := strings.CutPrefix(part.placeholder, headerPrefix); isHeader {
			names = append(names, name)
		}
	}
	return names
}
