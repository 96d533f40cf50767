package wire

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/relay/relay"
)

// Binding is how a sink's messages carry headers.
type Binding uint8

const (
	// NoHeaders is for a message that is only a body, as on stdout.
	NoHeaders Binding = iota
	// Kafka has a key as well, so no header holds the aggregate's id.
	Kafka
	// HTTP names CloudEvents' attributes "ce-…" and percent-encodes them.
	HTTP
	// NATS is like HTTP, but has "ce-datacontenttype" too.
	NATS
	// Attributes are those of SQS and SNS: few, and of any text. A CloudEvent's are named "ce_…", as on Kafka.
	Attributes
)

// The values of a sink's "format" key.
const (
	rawName         = "raw"
	envelopeName    = "envelope"
	cloudEventsName = "cloudevents"
	DebeziumName    = "debezium"
)

// Format turns events into messages.
type Format struct {
	name     string
	binding  Binding
	cloud    *cloudEvents
	debezium debezium
}

// The formats that have no settings.
var (
	Raw      = Format{name: rawName}
	Envelope = Format{name: envelopeName}
)

// Keys are a sink's "format", "converter" and "cloudevents".
type Keys struct {
	Format, Converter string
	CloudEvents       relay.CloudEvents
}

// ParseFormat reads a sink's keys. The fallback is Raw or Envelope.
func ParseFormat(keys Keys, fallback Format, binding Binding) (format Format, err error) {
	format = Format{name: cmp.Or(keys.Format, fallback.name), binding: binding}
	switch format.name {
	case rawName, envelopeName:
	case cloudEventsName:
		format.cloud, err = parseCloudEvents(keys.CloudEvents, binding)
	case DebeziumName:
		format.debezium, err = parseConverter(keys.Converter)
	default:
		return format, &relay.ConfigError{Key: "format", Problem: fmt.Sprintf("unknown format %q; use raw, envelope, cloudevents or debezium", keys.Format)}
	}
	if keys.Converter != "" && format.name != DebeziumName {
		err = errors.Join(err, &relay.ConfigError{Key: "converter", Problem: "has no use unless format is debezium; set that, or remove this"})
	}
	if keys.CloudEvents != (relay.CloudEvents{}) && format.name != cloudEventsName {
		err = errors.Join(err, &relay.ConfigError{Key: "cloudevents", Problem: "has no use unless format is cloudevents; set that, or remove this"})
	}
	return format, err
}

// Plain reports whether the format is raw or envelope, whose key is the aggregate's id and whose headers are the usual ones.
func (f Format) Plain() bool { return f.name == rawName || f.name == envelopeName }

// Message is an event in a format. Its parts may share the event's memory.
type Message struct {
	// Headers has the format's own and then the writer's, of which none passes for one of the former.
	// The sink must still fit names and values to its transport, apart from the attributes of a CloudEvent.
	Headers []relay.Header
	// Body is nil for a tombstone.
	Body []byte
	// ContentType is empty if the format does not say. In a CloudEvent it is also the header "content-type".
	ContentType string
}

const jsonType = "application/json"

// Message encodes an event.
func (f Format) Message(event *relay.Event) Message {
	switch f.name {
	case cloudEventsName:
		return f.cloud.message(event, f.binding)
	case DebeziumName:
		return f.debezium.message(event, f.binding)
	case envelopeName:
		return Message{Headers: usualHeaders(event, f.binding), Body: envelopeBody(event), ContentType: jsonType}
	}
	return Message{Headers: usualHeaders(event, f.binding), Body: event.Payload}
}

// Body is the Message's, for less work.
func (f Format) Body(event *relay.Event) []byte {
	switch f.name {
	case rawName:
		return event.Payload
	case envelopeName:
		return envelopeBody(event)
	}
	return f.Message(event).Body
}

// AppendKey appends the bytes that Kafka keys and partitions by. It reports false if the key is null.
func (f Format) AppendKey(buffer []byte, event *relay.Event) ([]byte, bool) {
	if f.name == DebeziumName {
		return f.debezium.appendKey(buffer, event)
	}
	return append(buffer, event.AggregateID...), true
}

func usualHeaders(event *relay.Event, binding Binding) []relay.Header {
	headers := append(make([]relay.Header, 0, 8+len(event.Headers)),
		relay.Header{Name: ID, Value: event.ID}, relay.Header{Name: AggregateType, Value: event.AggregateType})
	if binding != Kafka {
		headers = append(headers, relay.Header{Name: AggregateID, Value: Text(event.AggregateID)})
	}
	headers = append(headers, relay.Header{Name: EventType, Value: event.Type},
		relay.Header{Name: Time, Value: string(AppendTime(nil, event.Time))}, relay.Header{Name: Sequence, Value: event.Sequence})
	if event.Replay != "" {
		headers = append(headers, relay.Header{Name: Replay, Value: event.Replay})
	}
	for _, header := range event.Headers {
		if !Reserved(header.Name) {
			headers = append(headers, header)
		}
	}
	return headers
}
