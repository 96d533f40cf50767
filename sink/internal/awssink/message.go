package awssink

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"strings"
	"sync/atomic"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/relay/relay"
	"github.com/relay/relay/dedupe"
	"github.com/relay/relay/format"
)

const (
	maxAttributes    = 10
	maxAttributeName = 256
	maxGroupID       = 128

	encodingAttribute = "encoding"
	packedAttribute   = "headers"

	// attributeType is the data type of every attribute.
	attributeType = "String"
)

// Message is an event in a form that SQS accepts. SNS gets the same form, since it silently drops what a subscribed queue would refuse.
type Message struct {
	Body       string
	Attributes []relay.Header
	// GroupID and DeduplicationID are nil unless the destination is FIFO.
	GroupID, DeduplicationID *string
}

// Builder makes the messages of one SQS or SNS writer.
type Builder struct {
	// Kind is "queue" or "topic".
	Kind  string
	FIFO  bool
	Scope string
	// MaxSize is the destination's MaximumMessageSize.
	MaxSize atomic.Int64
}

// Build returns an event's message and its size, or an error if the message is too large.
func (b *Builder) Build(event *relay.Event, encoded format.Message) (Message, int, error) {
	message := newMessage(encoded)
	size := message.size()
	if limit := int(b.MaxSize.Load()); size > limit {
		return Message{}, 0, fmt.Errorf("it takes %d bytes with its attributes, and the %s's MaximumMessageSize is %d", size, b.Kind, limit)
	}
	if b.FIFO {
		message.GroupID = new(groupID(event.AggregateID))
		message.DeduplicationID = new(dedupe.TransportID(b.Scope, event.Sequence, event.ID))
	}
	return message, size, nil
}

// AttributeMap converts a message's attributes to the type of a service's client.
func AttributeMap[Value any](message Message, newValue func(dataType, text *string) Value) map[string]Value {
	values := make(map[string]Value, len(message.Attributes))
	dataType := new(attributeType)
	for i, attribute := range message.Attributes {
		values[attribute.Name] = newValue(dataType, &message.Attributes[i].Value)
	}
	return values
}

// size counts as SQS does: the body, and each attribute's name, type and value.
func (m Message) size() int {
	size := len(m.Body)
	for _, attribute := range m.Attributes {
		size += len(attribute.Name) + len(attributeType) + len(attribute.Value)
	}
	return size
}

// newMessage encodes an event reversibly. A body that would be refused is marked
// by the attribute "encoding", and attributes that would be refused, or are too
// many, are packed into the attribute "headers" as a JSON object.
func newMessage(encoded format.Message) Message {
	message := Message{Attributes: make([]relay.Header, 0, maxAttributes)}
	body := encoded.Body
	message.Body = string(body)
	var encoding string
	switch {
	case body == nil:
		encoding = "null"
		message.Body = "null"
	case len(body) == 0:
		encoding = "empty"
		message.Body = `""`
	case !validText(message.Body):
		encoding = "base64"
		message.Body = base64.StdEncoding.EncodeToString(body)
	}
	if encoding != "" {
		message.Attributes = append(message.Attributes, relay.Header{Name: encodingAttribute, Value: encoding})
	}

	packed := map[string]string{}
	for _, header := range encoded.Headers {
		if validName(header.Name) && validText(header.Value) {
			message.Attributes = append(message.Attributes, header)
		} else {
			packed[header.Name] = header.Value
		}
	}
	if len(packed) == 0 && len(message.Attributes) <= maxAttributes {
		return message
	}
	kept := min(len(message.Attributes), maxAttributes-1)
	keepTraceContext(message.Attributes, kept)
	for _, surplus := range message.Attributes[kept:] {
		packed[surplus.Name] = surplus.Value
	}
	message.Attributes = append(message.Attributes[:kept], relay.Header{Name: packedAttribute, Value: string(format.JSON(packed))})
	return message
}

// keepTraceContext moves traceparent and tracestate into attributes[:kept], since a tracing library would not look among the packed ones.
func keepTraceContext(attributes []relay.Header, kept int) {
	isTrace := func(at int) bool {
		return strings.EqualFold(attributes[at].Name, "traceparent") || strings.EqualFold(attributes[at].Name, "tracestate")
	}
	// Only the last two places are given up, whatever the writer sends.
	for place, at := kept-1, kept; place >= kept-2 && at < len(attributes); {
		switch {
		case isTrace(place):
			place--
		case isTrace(at):
			attributes[place], attributes[at] = attributes[at], attributes[place]
		default:
			at++
		}
	}
}

// validText reports whether text is not empty and has only characters that XML allows.
func validText(text string) bool {
	return text != "" && utf8.ValidString(text) && !strings.ContainsFunc(text, func(char rune) bool {
		return char < ' ' && char != '\t' && char != '\n' && char != '\r' || char == 0xfffe || char == 0xffff
	})
}

func validName(name string) bool {
	if name == "" || len(name) > maxAttributeName || name == encodingAttribute || name == packedAttribute {
		return false
	}
	lower := strings.ToLower(name)
	if strings.HasPrefix(lower, "aws.") || strings.HasPrefix(lower, "amazon.") || strings.Contains("."+name+".", "..") {
		return false
	}
	return !strings.ContainsFunc(name, func(char rune) bool { return !format.IsNameChar(char) })
}

// groupID is the aggregate's id if that is valid as a message group, and otherwise
// its SHA-256 in hex. Cutting it short could merge two groups.
func groupID(aggregateID string) string {
	invalid := strings.ContainsFunc(aggregateID, func(char rune) bool { return char < '!' || char > '~' })
	if !invalid && aggregateID != "" && len(aggregateID) <= maxGroupID {
		return aggregateID
	}
	return hashed(aggregateID)
}

// Label returns text if it has 1 to maxChars characters, is not blank and has no control
// character. Otherwise it returns the text's SHA-256 in hex.
func Label(text string, maxChars int) string {
	if strings.TrimSpace(text) == "" || !validText(text) || strings.ContainsFunc(text, unicode.IsControl) {
		return hashed(text)
	}
	chars := 0
	for _, char := range text {
		chars += utf16.RuneLen(char) // The stricter of the two ways in which a service may count.
	}
	if chars > maxChars {
		return hashed(text)
	}
	return text
}

func hashed(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:])
}
