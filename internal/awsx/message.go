package awsx

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
)

const (
	maxAttributes    = 10
	maxAttributeName = 256
	maxGroupID       = 128

	encodingAttribute = "encoding"
	packedAttribute   = "headers"

	// AttributeType is the data type of every attribute.
	AttributeType = "String"
)

// Message is an event in a form that SQS accepts.
type Message struct {
	Body       string
	Attributes []relay.Header
}

// Size counts as SQS does: the body, and each attribute's name, type and value.
func (m Message) Size() int {
	size := len(m.Body)
	for _, attribute := range m.Attributes {
		size += len(attribute.Name) + len(AttributeType) + len(attribute.Value)
	}
	return size
}

// NewMessage encodes an event reversibly. A body that would be refused is marked
// by the attribute "encoding", and attributes that would be refused, or are too
// many, are packed into the attribute "headers" as a JSON object.
func NewMessage(encoded format.Message) Message {
	message := Message{Attributes: make([]relay.Header, 0, maxAttributes)}
	body := encoded.Body
	message.Body = string(body)
	var encoding string
	switch {
	case body == nil:
		message.Body, encoding = "null", "null"
	case len(body) == 0:
		message.Body, encoding = `""`, "empty"
	case !fitText(message.Body):
		message.Body, encoding = base64.StdEncoding.EncodeToString(body), "base64"
	}
	if encoding != "" {
		message.Attributes = append(message.Attributes, relay.Header{Name: encodingAttribute, Value: encoding})
	}

	packed := map[string]string{}
	for _, header := range encoded.Headers {
		if fitName(header.Name) && fitText(header.Value) {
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

// keepTraceContext moves it among the first so many attributes, since a tracing library would not look for it among the packed.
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

// fitText reports whether text is not empty and has only characters that XML allows.
func fitText(text string) bool {
	return text != "" && utf8.ValidString(text) && !strings.ContainsFunc(text, func(char rune) bool {
		return char < ' ' && char != '\t' && char != '\n' && char != '\r' || char == 0xfffe || char == 0xffff
	})
}

func fitName(name string) bool {
	if name == "" || len(name) > maxAttributeName || name == encodingAttribute || name == packedAttribute {
		return false
	}
	lower := strings.ToLower(name)
	if strings.HasPrefix(lower, "aws.") || strings.HasPrefix(lower, "amazon.") || strings.Contains("."+name+".", "..") {
		return false
	}
	return !strings.ContainsFunc(name, func(char rune) bool { return !format.IsNameChar(char) })
}

// GroupID is the aggregate's id if that is fit for a message group, and otherwise
// its SHA-256 in hex. Cutting it short could merge two groups.
func GroupID(aggregateID string) string {
	unfit := strings.ContainsFunc(aggregateID, func(char rune) bool { return char < '!' || char > '~' })
	if !unfit && aggregateID != "" && len(aggregateID) <= maxGroupID {
		return aggregateID
	}
	return hashed(aggregateID)
}

// Label is text if that has 1 to so many characters, not all blank and none a
// control, and otherwise its SHA-256 in hex.
func Label(text string, mostChars int) string {
	if strings.TrimSpace(text) == "" || !fitText(text) || strings.ContainsFunc(text, unicode.IsControl) {
		return hashed(text)
	}
	chars := 0
	for _, char := range text {
		chars += utf16.RuneLen(char) // The stricter of the two ways in which a service may count.
	}
	if chars > mostChars {
		return hashed(text)
	}
	return text
}

func hashed(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:])
}
