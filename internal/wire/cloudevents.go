package wire

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"mime"
	"net/url"
	"strings"
	"unicode/utf8"

	"github.com/relay/relay"
)

const (
	contentTypeHeader = "content-type"
	structuredType    = "application/cloudevents+json"
	// The prefixes of a binary CloudEvent's headers.
	kafkaPrefix, usualPrefix = "ce_", "ce-"
	// longestExtension is the longest name that the specification advises.
	longestExtension = 20
)

type cloudEvents struct {
	structured bool
	source     Template
}

func parseCloudEvents(keys relay.CloudEvents, binding Binding) (*cloudEvents, error) {
	c := &cloudEvents{structured: keys.Mode == "structured" || keys.Mode == "" && (binding == NoHeaders || binding == Attributes)}
	var modeErr error
	switch {
	case keys.Mode != "" && keys.Mode != "binary" && keys.Mode != "structured":
		modeErr = &relay.ConfigError{Key: "cloudevents.mode", Problem: fmt.Sprintf("unknown mode %q; use binary or structured", keys.Mode)}
	case !c.structured && binding == NoHeaders:
		modeErr = &relay.ConfigError{Key: "cloudevents.mode", Problem: "binary needs headers, which this sink does not have; use structured"}
	}
	var err error
	if c.source, err = ParseTemplate(cmp.Or(keys.Source, "/{aggregate_type}")); err != nil {
		return nil, errors.Join(modeErr, &relay.ConfigError{Key: "cloudevents.source", Problem: err.Error()})
	}
	// An escape is what a value may hold, and what a scheme, a host or a port may not.
	var sample string
	for _, part := range c.source {
		sample += cmp.Or(part.literal, "%20")
	}
	if _, err := url.Parse(sample); err != nil || strings.ContainsFunc(sample, func(char rune) bool { return char <= ' ' || char > '~' || strings.ContainsRune("\"<>\\^`|", char) }) {
		return nil, errors.Join(modeErr, &relay.ConfigError{Key: "cloudevents.source", Problem: "not a URI reference with any placeholders after its host; " +
			`write it like "https://example.com/{aggregate_type}" or /flights`})
	}
	return c, modeErr
}

// sourceOf leaves out a header that the event lacks.
func (c *cloudEvents) sourceOf(event *relay.Event) string {
	var source []byte
	for _, part := range c.source {
		value, _ := part.value(event)
		source = appendEscaped(source, value, func(char byte) bool { return part.placeholder == "" || IsNameChar(rune(char)) })
	}
	return cmp.Or(string(source), "/")
}

func appendEscaped(buffer []byte, text string, keeps func(byte) bool) []byte {
	for i := range len(text) {
		if keeps(text[i]) {
			buffer = append(buffer, text[i])
		} else {
			buffer = fmt.Appendf(buffer, "%%%02X", text[i])
		}
	}
	return buffer
}

// attributes leaves out the content type, and any that are empty, as the specification asks.
func (c *cloudEvents) attributes(event *relay.Event) []relay.Header {
	own := [...]relay.Header{
		{Name: "specversion", Value: "1.0"}, {Name: ID, Value: event.ID}, {Name: "source", Value: c.sourceOf(event)},
		{Name: "type", Value: cmp.Or(event.Type, "event")}, {Name: Time, Value: string(AppendTime(nil, event.Time))}, {Name: Replay, Value: event.Replay},
		{Name: "subject", Value: Text(event.AggregateID)}, {Name: "partitionkey", Value: Text(event.AggregateID)}, {Name: Sequence, Value: event.Sequence},
		{Name: "aggregatetype", Value: event.AggregateType},
		// No extension may have these names either.
		{Name: "data"}, {Name: "datacontenttype"}, {Name: "dataschema"}, {Name: "contenttype"},
	}
	attributes := make([]relay.Header, 0, len(own)+len(event.Headers))
	for _, attribute := range own {
		if attribute.Value != "" {
			attributes = append(attributes, attribute)
		}
	}
	for _, header := range event.Headers {
		name := extensionName(header.Name)
		_, reserved := headerValue(own[:], name)
		if _, taken := headerValue(attributes, name); !reserved && !taken && name != "" && len(name) <= longestExtension && header.Value != "" {
			attributes = append(attributes, relay.Header{Name: name, Value: header.Value})
		}
	}
	return attributes
}

// extensionName keeps a header's letters, in lower case, and its digits.
func extensionName(header string) string {
	return strings.Map(func(char rune) rune {
		if char >= 'a' && char <= 'z' || char >= '0' && char <= '9' {
			return char
		}
		return -1
	}, strings.ToLower(header))
}

// dataType is the writer's header "content-type" if that is one, and otherwise what the payload looks like.
func dataType(event *relay.Event) (contentType, mediaType string) {
	for _, header := range event.Headers {
		if !strings.EqualFold(header.Name, contentTypeHeader) || strings.ContainsFunc(header.Value, func(char rune) bool { return char < ' ' || char > '~' }) {
			continue
		}
		// A CloudEvents type would make a binary message pass for a structured one.
		media, _, err := mime.ParseMediaType(header.Value)
		if err == nil && strings.Contains(media, "/") && !strings.HasPrefix(media, "application/cloudevents") {
			return header.Value, media
		}
	}
	switch {
	case isJSON(event.Payload):
		return jsonType, jsonType
	case utf8.Valid(event.Payload):
		return "text/plain; charset=utf-8", "text/plain"
	}
	return "application/octet-stream", "application/octet-stream"
}

func (c *cloudEvents) message(event *relay.Event, binding Binding) Message {
	var message Message
	if c.structured {
		message = Message{Body: structuredBody(c.attributes(event), event), ContentType: structuredType}
	} else {
		message = binaryMessage(c.attributes(event), event, binding)
	}
	if message.ContentType != "" {
		// First, so that a sink with room for few headers keeps it.
		message.Headers = append([]relay.Header{{Name: contentTypeHeader, Value: message.ContentType}}, message.Headers...)
	}
	if event.Replay != "" {
		message.Headers = append(message.Headers, relay.Header{Name: Replay, Value: event.Replay})
	}
	for _, header := range event.Headers {
		name := strings.ToLower(header.Name)
		if !Reserved(name) && name != contentTypeHeader && !strings.HasPrefix(name, kafkaPrefix) && !strings.HasPrefix(name, usualPrefix) {
			message.Headers = append(message.Headers, header)
		}
	}
	return message
}

func binaryMessage(attributes []relay.Header, event *relay.Event, binding Binding) Message {
	message := Message{Body: event.Payload}
	if event.Payload != nil {
		if message.ContentType, _ = dataType(event); binding == NATS {
			attributes = append(attributes, relay.Header{Name: "datacontenttype", Value: message.ContentType})
		}
	}
	prefix := usualPrefix
	if binding == Kafka || binding == Attributes {
		prefix = kafkaPrefix
	}
	for i := range attributes {
		if attributes[i].Name = prefix + attributes[i].Name; binding == HTTP || binding == NATS {
			attributes[i].Value = string(appendEscaped(nil, attributes[i].Value, func(char byte) bool { return char > ' ' && char <= '~' && char != '"' && char != '%' }))
		}
	}
	message.Headers = attributes
	return message
}

func structuredBody(attributes []relay.Header, event *relay.Event) []byte {
	members := make(map[string]json.RawMessage, len(attributes)+2)
	for _, attribute := range attributes {
		members[attribute.Name] = JSON(attribute.Value)
	}
	if event.Payload == nil {
		return JSON(members)
	}
	contentType, media := dataType(event)
	members["datacontenttype"] = JSON(contentType)
	// Readers differ on which types mean JSON data, and all read base64 alike.
	switch {
	case media == jsonType && isJSON(event.Payload):
		members["data"] = event.Payload
	case media == "text/plain" && utf8.Valid(event.Payload):
		members["data"] = JSON(string(event.Payload))
	default:
		members["data_base64"] = JSON(base64.StdEncoding.EncodeToString(event.Payload))
	}
	return JSON(members)
}
