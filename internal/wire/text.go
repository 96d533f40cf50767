package wire

import (
	"encoding/hex"
	"unicode/utf8"

	"github.com/relay/relay"
)

// HexPrefix starts bytes that are written in hex, as Postgres writes a bytea.
const HexPrefix = `\x`

// Text returns a value that is UTF-8 as it is, and any other in hex. An aggregate's id may
// hold any bytes. A Kafka key takes them, but JSON, a header or a terminal cannot.
func Text(value string) string {
	if utf8.ValidString(value) {
		return value
	}
	return HexPrefix + hex.EncodeToString([]byte(value))
}

// SelfContained reports whether a message's body alone identifies its event. Such a body is a JSON object.
func (f Format) SelfContained() bool {
	return f.name == envelopeName || f.cloud != nil && f.cloud.structured
}

// IsCloudEvents reports whether a Message's headers that begin with "ce-" are the format's own.
func (f Format) IsCloudEvents() bool { return f.cloud != nil }

// MediaType is the content type of a body whose format does not say: the
// writer's header "content-type" if that is one, and otherwise what the body looks like.
func MediaType(event *relay.Event, body []byte) string {
	contentType, _ := dataType(&relay.Event{Headers: event.Headers, Payload: body})
	return contentType
}

// EscapeHeader percent-encodes a header's value as the HTTP binding of CloudEvents does.
func EscapeHeader(value string) string {
	return string(appendEscaped(nil, value, func(char byte) bool { return char > ' ' && char <= '~' && char != '"' && char != '%' }))
}

// Escaped is Append for a URL: every byte of a value is percent-encoded unless IsNameChar.
// It also returns the values alone, which hold nothing of the config.
func (t Template) Escaped(event *relay.Event) (text, values string, err error) {
	var all, chosen []byte
	for i, part := range t {
		if part.placeholder == "" {
			all = append(all, part.literal...)
			continue
		}
		value, err := t[i:i+1].Append(nil, event)
		if err != nil {
			return "", "", err
		}
		escaped := appendEscaped(nil, string(value), func(char byte) bool { return IsNameChar(rune(char)) })
		all, chosen = append(all, escaped...), append(append(chosen, '/'), escaped...)
	}
	return string(all), string(chosen), nil
}

// Sample puts the same text in every placeholder.
func (t Template) Sample(value string) (text string) {
	for _, part := range t {
		if text += part.literal; part.placeholder != "" {
			text += value
		}
	}
	return text
}
