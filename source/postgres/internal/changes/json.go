package changes

import (
	"bytes"
	"fmt"

	"github.com/jackc/pgx/v5/pgtype"
)

// Type is what it takes to turn a column's text into JSON.
type Type struct {
	// Base is the type's OID, seen through domains, or that of its elements.
	Base uint32
	// Delimiter is zero unless the type is an array.
	Delimiter byte
}

func (t Type) isJSON() bool { return t.Base == pgtype.JSONOID || t.Base == pgtype.JSONBOID }

// appendValue writes what to_jsonb would, except where that would lose something.
// The text must have been printed under the settings that pgdb gives every connection.
func appendValue(out []byte, t Type, text []byte) []byte {
	if t.Delimiter == 0 {
		return appendScalar(out, t.Base, text)
	}
	// An element that is a JSON array or null would be taken for a further dimension or for NULL.
	array, fits := appendArray(out, t.Delimiter, text, func(out, element []byte) ([]byte, bool) {
		return appendScalar(out, t.Base, element), !t.isJSON() || !isJSONNull(element) && !bytes.HasPrefix(bytes.TrimSpace(element), []byte("["))
	})
	if fits {
		return array
	}
	return appendString(out, text)
}

func appendScalar(out []byte, oid uint32, text []byte) []byte {
	switch oid {
	case pgtype.BoolOID:
		if string(text) == "t" {
			return append(out, "true"...)
		}
		return append(out, "false"...)
	case pgtype.Int2OID, pgtype.Int4OID, pgtype.Int8OID, pgtype.Float4OID, pgtype.Float8OID, pgtype.NumericOID:
		// NaN and the infinities end in a letter.
		if last := len(text) - 1; last >= 0 && text[last] >= '0' && text[last] <= '9' {
			return append(out, text...)
		}
	case pgtype.JSONOID, pgtype.JSONBOID:
		return append(out, text...)
	case pgtype.TimestampOID, pgtype.TimestamptzOID:
		if date, clock, finite := bytes.Cut(text, []byte(" ")); finite {
			var buffer [48]byte
			iso := append(append(buffer[:0], date...), 'T')
			clock, era, zoned := bytes.Cut(clock, []byte("+00"))
			if iso = append(iso, clock...); zoned {
				iso = append(append(iso, "+00:00"...), era...)
			}
			return appendString(out, iso)
		}
	}
	return appendString(out, text)
}

func appendString[Text string | []byte](out []byte, text Text) []byte {
	out = append(out, '"')
	start := 0
	for i := range len(text) {
		char := text[i]
		if char >= ' ' && char != '"' && char != '\\' {
			continue
		}
		out, start = append(out, text[start:i]...), i+1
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
	depth, wantsItem := 0, true
	for i := 0; i < len(text); i++ {
		switch char := text[i]; {
		case char == '{' && wantsItem && (depth > 0 || i == 0):
			depth, out = depth+1, append(out, '[')
		case depth == 0:
			return nil, false
		case char == '}' && (!wantsItem || text[i-1] == '{'):
			depth, wantsItem, out = depth-1, false, append(out, ']')
		case char == delimiter && !wantsItem:
			wantsItem, out = true, append(out, ',')
		default:
			element, size, null := cutElement(text[i:], delimiter)
			if !wantsItem || size == 0 {
				return nil, false
			}
			if i, wantsItem = i+size-1, false; null {
				out = append(out, "null"...)
			} else if longer, fits := appendElement(out, element); fits {
				out = longer
			} else {
				return nil, false
			}
		}
	}
	return out, depth == 0 && !wantsItem
}

// cutElement returns the first element of an array's text, and how much of the text it takes, or 0.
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

func isJSONNull(text []byte) bool { return string(bytes.TrimSpace(text)) == "null" }
