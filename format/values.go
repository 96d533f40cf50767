package format

import (
	"bytes"
	"fmt"

	"github.com/relay/relay"
)

// AppendValue writes a column's value as JSON, as Postgres's to_jsonb would, except where that would lose something.
func AppendValue(out []byte, columnType relay.ColumnType, text []byte) []byte {
	if columnType.Delimiter == 0 {
		return appendScalar(out, columnType.Kind, text)
	}
	array, fits := appendArray(out, columnType.Delimiter, text, func(out, element []byte) ([]byte, bool) {
		// An element that is a JSON array or null would be taken for a further dimension or for NULL.
		trimmed := bytes.TrimSpace(element)
		ambiguous := columnType.Kind == relay.KindJSON && (string(trimmed) == "null" || bytes.HasPrefix(trimmed, []byte("[")))
		return appendScalar(out, columnType.Kind, element), !ambiguous
	})
	if fits {
		return array
	}
	return AppendString(out, text)
}

func appendScalar(out []byte, kind relay.Kind, text []byte) []byte {
	switch kind {
	case relay.KindBool:
		if string(text) == "t" {
			return append(out, "true"...)
		}
		return append(out, "false"...)
	case relay.KindInt16, relay.KindInt32, relay.KindInt64, relay.KindFloat32, relay.KindFloat64, relay.KindDecimal:
		// NaN and the infinities end in a letter.
		if last := len(text) - 1; last >= 0 && text[last] >= '0' && text[last] <= '9' {
			return append(out, text...)
		}
	case relay.KindJSON:
		return append(out, text...)
	case relay.KindTimestamp, relay.KindTimestampTZ:
		return appendISOTimestamp(out, text)
	default:
	}
	return AppendString(out, text)
}

func appendISOTimestamp(out, text []byte) []byte {
	date, clock, finite := bytes.Cut(text, []byte(" "))
	if !finite {
		return AppendString(out, text)
	}
	clock, era, zoned := bytes.Cut(clock, []byte("+00"))
	var buffer [48]byte
	iso := append(append(buffer[:0], date...), 'T')
	iso = append(iso, clock...)
	if zoned {
		iso = append(append(iso, "+00:00"...), era...)
	}
	return AppendString(out, iso)
}

// AppendString writes text as a JSON string. It escapes only what JSON requires, and does not check that the text is UTF-8.
func AppendString[T string | []byte](out []byte, text T) []byte {
	out = append(out, '"')
	start := 0
	for i := range len(text) {
		char := text[i]
		if char >= ' ' && char != '"' && char != '\\' {
			continue
		}
		out = append(out, text[start:i]...)
		start = i + 1
		switch char {
		case '"', '\\':
			out = append(out, '\\', char)
		case '\n':
			out = append(out, `\n`...)
		default:
			out = fmt.Appendf(out, `\u%04x`, char)
		}
	}
	return append(append(out, text[start:]...), '"')
}

// appendArray reports false for an array that JSON cannot hold: one whose
// bounds do not start at 1, or with an element that appendElement refuses.
func appendArray(out []byte, delimiter byte, text []byte, appendElement func(out, element []byte) ([]byte, bool)) ([]byte, bool) {
	depth := 0
	wantsItem := true
	for i := 0; i < len(text); i++ {
		switch char := text[i]; {
		case char == '{' && wantsItem && (depth > 0 || i == 0):
			out = append(out, '[')
			depth++
		case depth == 0:
			return nil, false
		case char == '}' && (!wantsItem || text[i-1] == '{'):
			out = append(out, ']')
			depth--
			wantsItem = false
		case char == delimiter && !wantsItem:
			out = append(out, ',')
			wantsItem = true
		default:
			element, size, null := cutElement(text[i:], delimiter)
			if !wantsItem || size == 0 {
				return nil, false
			}
			i += size - 1
			wantsItem = false
			if null {
				out = append(out, "null"...)
				continue
			}
			var fits bool
			if out, fits = appendElement(out, element); !fits {
				return nil, false
			}
		}
	}
	return out, depth == 0 && !wantsItem
}

// cutElement returns the first element of an array's text, and how many bytes of the text it takes. The size is 0 if there is none.
func cutElement(text []byte, delimiter byte) (element []byte, size int, null bool) {
	if text[0] != '"' {
		for size < len(text) && text[size] != delimiter && text[size] != '}' {
			size++
		}
		return text[:size], size, string(text[:size]) == "NULL"
	}
	for i := 1; i < len(text); i++ {
		if text[i] == '"' {
			return element, i + 1, false
		}
		if text[i] == '\\' && i+1 < len(text) {
			i++
		}
		element = append(element, text[i])
	}
	return nil, 0, false
}
