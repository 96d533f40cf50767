package format

import (
	"fmt"
	"regexp"
	"strings"

	"github.com/relay/relay"
)

const headerPrefix = "header."

// Template is a destination's name with placeholders for parts of the event.
type Template []templatePart

// templatePart is literal text, or else a placeholder.
type templatePart struct {
	literal     string
	placeholder string
	// slug is set if the placeholder has that filter.
	slug bool
}

// ParseTemplate accepts {aggregate_type}, {event_type} and {header.NAME}. Each may end in the filter |slug.
func ParseTemplate(text string) (Template, error) {
	var template Template
	for text != "" {
		literal, rest, opened := strings.Cut(text, "{")
		name, rest, closed := strings.Cut(rest, "}")
		if opened != closed || strings.Contains(literal, "}") {
			return nil, fmt.Errorf("unmatched brace; write a placeholder like {%s}", HeaderAggregateType)
		}
		if literal != "" {
			template = append(template, templatePart{literal: literal})
		}
		if opened {
			part, err := parsePlaceholder(name)
			if err != nil {
				return nil, err
			}
			template = append(template, part)
		}
		text = rest
	}
	return template, nil
}

// parsePlaceholder takes the text between the braces. A header's name may have a | of its own.
func parsePlaceholder(text string) (templatePart, error) {
	part := templatePart{placeholder: text}
	if at := strings.LastIndexByte(text, '|'); at >= 0 && strings.TrimSpace(text[at+1:]) == "slug" {
		part = templatePart{placeholder: strings.TrimSpace(text[:at]), slug: true}
	}
	name := part.placeholder
	if name != HeaderAggregateType && name != HeaderEventType && (!strings.HasPrefix(name, headerPrefix) || name == headerPrefix) {
		return part, fmt.Errorf("unknown placeholder %q; use {aggregate_type}, {event_type} or {header.NAME}, "+
			"or one of them with the filter |slug", "{"+text+"}")
	}
	return part, nil
}

// Literal returns the text outside the placeholders, and whether that is all there is.
func (t Template) Literal() (text string, whole bool) {
	whole = true
	for _, part := range t {
		text += part.literal
		whole = whole && part.placeholder == ""
	}
	return text, whole
}

// Pattern matches every name that the template can give.
func (t Template) Pattern() *regexp.Regexp {
	pattern := "^"
	for _, part := range t {
		pattern += regexp.QuoteMeta(part.literal)
		if part.placeholder != "" {
			pattern += ".*"
		}
	}
	return regexp.MustCompile(pattern + "$")
}

// Append appends the event's destination. The values are not escaped, so the
// sink must check the result against its own rules. If the event lacks a header
// that the template names, the error has the outcome relay.Rejected.
func (t Template) Append(buffer []byte, event *relay.Event) ([]byte, error) {
	for _, part := range t {
		value, found := part.value(event)
		if !found {
			header := part.placeholder[len(headerPrefix):]
			return buffer, relay.Rejected.Wrap(fmt.Errorf("it has no header %q, which the destination's name needs", header))
		}
		buffer = append(buffer, value...)
	}
	return buffer, nil
}

// Escaped is Append for a URL: every byte of a value is percent-encoded unless IsNameChar.
// It also returns the values alone, each after a slash. Those can be logged, since they hold nothing of the config.
func (t Template) Escaped(event *relay.Event) (text, values string, err error) {
	var whole, onlyValues []byte
	for i, part := range t {
		if part.placeholder == "" {
			whole = append(whole, part.literal...)
			continue
		}
		value, err := t[i:i+1].Append(nil, event)
		if err != nil {
			return "", "", err
		}
		escaped := appendEscaped(nil, string(value), isNameByte)
		whole = append(whole, escaped...)
		onlyValues = append(append(onlyValues, '/'), escaped...)
	}
	return string(whole), string(onlyValues), nil
}

// Sample puts the same text in every placeholder.
func (t Template) Sample(value string) (text string) {
	for _, part := range t {
		text += part.literal
		if part.placeholder != "" {
			text += value
		}
	}
	return text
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

func (p templatePart) value(event *relay.Event) (value string, found bool) {
	value, found = p.unfiltered(event)
	if found && p.slug {
		value = slug(value)
	}
	return value, found
}

func (p templatePart) unfiltered(event *relay.Event) (value string, found bool) {
	switch p.placeholder {
	case "":
		return p.literal, true
	case HeaderAggregateType:
		return event.AggregateType, true
	case HeaderEventType:
		return event.Type, true
	}
	return Header(event, p.placeholder[len(headerPrefix):])
}

// IsNameChar reports whether char is one of A-Z a-z 0-9 . _ -, the alphabet of
// Kafka's topics and of SQS's attribute names.
func IsNameChar(char rune) bool {
	return char >= 'a' && char <= 'z' || char >= 'A' && char <= 'Z' || char >= '0' && char <= '9' ||
		char == '.' || char == '_' || char == '-'
}
