package format

import (
	"cmp"
	"context"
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
	kafkaPrefix = "ce_"
	httpPrefix  = "ce-"
	// longestExtension is the longest name that the specification advises.
	longestExtension = 20
)

// CloudEvents configures a sink's "format: cloudevents". A zero value means the default.
type CloudEvents struct {
	// Mode is "binary", with the payload as the body and the attributes as headers, or "structured", with
	// both in one JSON body. The default is "binary" on Kafka, HTTP and NATS, and "structured" elsewhere.
	Mode string `yaml:"mode" choices:"binary,structured"`
	// Source is the attribute "source": a URI reference that may hold {aggregate_type}, {event_type}
	// and {header.NAME}. The default is "/{aggregate_type}".
	Source string `yaml:"source" relay:"template"`
}

// cloudEventsEncoder writes CloudEvents 1.0, in the binary or the structured mode.
type cloudEventsEncoder struct {
	binding    Binding
	structured bool
	source     Template
}

func newCloudEventsEncoder(keys CloudEvents, binding Binding) (*cloudEventsEncoder, error) {
	structured, modeErr := isStructured(keys.Mode, binding)
	source, sourceErr := parseSource(cmp.Or(keys.Source, "/{aggregate_type}"))
	return &cloudEventsEncoder{binding: binding, structured: structured, source: source}, errors.Join(modeErr, sourceErr)
}

func isStructured(mode string, binding Binding) (bool, error) {
	const key = "cloudevents.mode"
	switch {
	case mode == "":
		return binding == NoHeaders || binding == Attributes, nil
	case mode != "binary" && mode != "structured":
		return false, &relay.ConfigError{Key: key, Problem: fmt.Sprintf("unknown mode %q; use binary or structured", mode)}
	case mode == "binary" && binding == NoHeaders:
		return false, &relay.ConfigError{Key: key, Problem: "binary needs headers, which this sink does not have; use structured"}
	}
	return mode == "structured", nil
}

func parseSource(text string) (Template, error) {
	const key = "cloudevents.source"
	source, err := ParseTemplate(text)
	if err != nil {
		return nil, &relay.ConfigError{Key: key, Problem: err.Error()}
	}
	// A path may hold a percent escape, and a scheme, a host or a port may not. So this sample finds a placeholder in those.
	sample := source.Sample("%20")
	notInURI := func(char rune) bool { return char <= ' ' || char > '~' || strings.ContainsRune("\"<>\\^`|", char) }
	if _, err := url.Parse(sample); err != nil || strings.ContainsFunc(sample, notInURI) {
		return nil, &relay.ConfigError{Key: key, Problem: "not a URI reference with any placeholders after its host; " +
			`write it like "https://example.com/{aggregate_type}" or /flights`}
	}
	return source, nil
}

// sourceOf leaves out a header that the event lacks.
func (c *cloudEventsEncoder) sourceOf(event *relay.Event) string {
	var source []byte
	for _, part := range c.source {
		if part.placeholder == "" {
			source = append(source, part.literal...)
			continue
		}
		value, _ := part.value(event)
		source = appendEscaped(source, value, isNameByte)
	}
	return cmp.Or(string(source), "/")
}

// attributes leaves out the content type, and any that are empty, as the specification asks.
func (c *cloudEventsEncoder) attributes(event *relay.Event) []relay.Header {
	own := [...]relay.Header{
		{Name: "specversion", Value: "1.0"},
		{Name: HeaderID, Value: event.ID},
		{Name: "source", Value: c.sourceOf(event)},
		{Name: "type", Value: cmp.Or(event.Type, "event")},
		{Name: HeaderTime, Value: string(AppendTime(nil, event.Time))},
		{Name: HeaderReplay, Value: event.Replay},
		{Name: "subject", Value: Text(event.AggregateID)},
		{Name: "partitionkey", Value: Text(event.AggregateID)},
		{Name: HeaderSequence, Value: event.Sequence},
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
		_, taken := headerValue(attributes, name)
		if !reserved && !taken && name != "" && len(name) <= longestExtension && header.Value != "" {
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
func dataType(headers []relay.Header, payload []byte) (contentType, mediaType string) {
	unprintable := func(char rune) bool { return char < ' ' || char > '~' }
	for _, header := range headers {
		if !strings.EqualFold(header.Name, contentTypeHeader) || strings.ContainsFunc(header.Value, unprintable) {
			continue
		}
		// A CloudEvents type would make a binary message pass for a structured one.
		media, _, err := mime.ParseMediaType(header.Value)
		if err == nil && strings.Contains(media, "/") && !strings.HasPrefix(media, "application/cloudevents") {
			return header.Value, media
		}
	}
	switch {
	case isJSON(payload):
		return jsonType, jsonType
	case utf8.Valid(payload):
		return "text/plain; charset=utf-8", "text/plain"
	}
	return "application/octet-stream", "application/octet-stream"
}

func (*cloudEventsEncoder) AppendKey(_ context.Context, key []byte, event *relay.Event) ([]byte, error) {
	return append(key, event.AggregateID...), nil
}

func (c *cloudEventsEncoder) EncodeInto(ctx context.Context, _ *Buffer, event *relay.Event) (Message, error) {
	return c.Encode(ctx, event)
}

func (c *cloudEventsEncoder) Encode(_ context.Context, event *relay.Event) (Message, error) {
	event = Render(event)
	var message Message
	if c.structured {
		message = Message{Body: structuredBody(c.attributes(event), event), ContentType: structuredType}
	} else {
		message = binaryMessage(c.attributes(event), event, c.binding)
	}
	message.Key = aggregateKey(event, c.binding)
	if message.ContentType != "" {
		// First, so that a sink with room for few headers keeps it.
		message.Headers = append([]relay.Header{{Name: contentTypeHeader, Value: message.ContentType}}, message.Headers...)
	}
	if event.Replay != "" {
		message.Headers = append(message.Headers, relay.Header{Name: HeaderReplay, Value: event.Replay})
	}
	for _, header := range event.Headers {
		name := strings.ToLower(header.Name)
		if !Reserved(name) && name != contentTypeHeader && !strings.HasPrefix(name, kafkaPrefix) && !strings.HasPrefix(name, httpPrefix) {
			message.Headers = append(message.Headers, header)
		}
	}
	return message, nil
}

func binaryMessage(attributes []relay.Header, event *relay.Event, binding Binding) Message {
	message := Message{Body: event.Payload}
	if event.Payload != nil {
		message.ContentType, _ = dataType(event.Headers, event.Payload)
		if binding == NATS {
			attributes = append(attributes, relay.Header{Name: "datacontenttype", Value: message.ContentType})
		}
	}
	prefix := httpPrefix
	if binding == Kafka || binding == Attributes {
		prefix = kafkaPrefix
	}
	for i := range attributes {
		attributes[i].Name = prefix + attributes[i].Name
		if binding == HTTP || binding == NATS {
			attributes[i].Value = EscapeHeader(attributes[i].Value)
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
	contentType, media := dataType(event.Headers, event.Payload)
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
