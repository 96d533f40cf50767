// Package jsondepth bounds how deep the JSON that relay parses or embeds may be nested.
package jsondepth

import "bytes"

// Max leaves room to wrap a value within the 10,000 levels that Go decodes. docs/reference/input-limits.md lists it.
const Max = 1000

// Exceeded reports whether an array or object lies deeper than Max. It does not check that the text is JSON.
func Exceeded(text []byte) bool {
	_, tooDeep := Truncate(text)
	return tooDeep
}

// Truncate puts null for each array or object that lies deeper than Max,
// and reports whether there was one. It does not check that the text is JSON.
func Truncate(text []byte) (truncated []byte, tooDeep bool) {
	if len(text) <= Max || bytes.Count(text, []byte("["))+bytes.Count(text, []byte("{")) <= Max {
		return text, false
	}
	var depth, copyFrom int
	quoted := false
	for i := 0; i < len(text); i++ {
		switch char := text[i]; {
		case char == '"':
			quoted = !quoted
		case quoted && char == '\\':
			i++
		case quoted:
		case char == '[' || char == '{':
			depth++
			if depth == Max+1 {
				truncated = append(append(truncated, text[copyFrom:i]...), "null"...)
				copyFrom = len(text) // Nothing more is copied unless the value is closed.
			}
		case char == ']' || char == '}':
			depth--
			if depth == Max {
				copyFrom = i + 1
			}
		}
	}
	if truncated == nil {
		return text, false
	}
	return append(truncated, text[copyFrom:]...), true
}
