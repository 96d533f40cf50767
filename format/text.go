package format

import (
	"bytes"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"time"
	"unicode/utf8"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/jsondepth"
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

// MediaType is the content type of a body whose format does not say: the
// writer's header "content-type" if that is one, and otherwise what the body looks like.
func MediaType(event *relay.Event, body []byte) string {
	contentType, _ := dataType(event.Headers, body)
	return contentType
}

// EscapeHeader percent-encodes a header's value as the HTTP binding of CloudEvents does.
func EscapeHeader(value string) string {
	return string(appendEscaped(nil, value, isHeaderByte))
}

func isHeaderByte(char byte) bool { return char > ' ' && char <= '~' && char != '"' && char != '%' }

func isNameByte(char byte) bool { return IsNameChar(rune(char)) }

// appendEscaped percent-encodes every byte that keep does not accept.
func appendEscaped(buffer []byte, text string, keep func(byte) bool) []byte {
	for i := range len(text) {
		if keep(text[i]) {
			buffer = append(buffer, text[i])
		} else {
			buffer = fmt.Appendf(buffer, "%%%02X", text[i])
		}
	}
	return buffer
}

// AppendTime appends t in RFC 3339 and UTC.
func AppendTime(buffer []byte, t time.Time) []byte {
	return t.UTC().AppendFormat(buffer, time.RFC3339Nano)
}

func isJSON(payload []byte) bool {
	return !jsondepth.Exceeded(payload) && utf8.Valid(payload) && json.Valid(payload)
}

// JSON encodes a value on one line. Characters that a terminal would obey or
// that SQS refuses are escaped, and every other one is left as it is.
func JSON[T map[string]string | map[string]json.RawMessage | string](value T) []byte {
	return marshal(value)
}

func marshal(value any) []byte {
	var buffer bytes.Buffer
	encoder := json.NewEncoder(&buffer)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		panic(err) // Strings and checked JSON always encode.
	}
	return EscapeJSON(bytes.TrimSuffix(buffer.Bytes(), []byte("\n")))
}

// EscapeJSON escapes the characters that JSON's encoders leave, but that a terminal would obey or SQS refuse.
func EscapeJSON(text []byte) []byte {
	if !bytes.ContainsFunc(text, needsEscape) {
		return text
	}
	escaped := make([]byte, 0, len(text)+16)
	for _, char := range string(text) {
		if needsEscape(char) {
			escaped = fmt.Appendf(escaped, `\u%04x`, char)
		} else {
			escaped = utf8.AppendRune(escaped, char)
		}
	}
	return escaped
}

// needsEscape matches only characters that JSON allows nowhere but in strings.
func needsEscape(char rune) bool {
	return char >= 0x7f && (char <= 0x9f || char == 0xfffe || char == 0xffff)
}
