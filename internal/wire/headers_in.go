package wire

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/relay/relay"
)

// MissingHeader says why no event has the header, or returns "".
func MissingHeader(s relay.Shape, name string) string {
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
