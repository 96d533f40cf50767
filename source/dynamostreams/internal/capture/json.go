package capture

import (
	"bytes"
	"encoding/json"
	"errors"
	"iter"
	"slices"
	"unicode/utf8"
)

// JSON is the text of one valid JSON value, with no space around it. Nil stands
// for a value that is absent. Walking it copies nothing, which makes it several
// times faster than decoding into maps, and keeps every digit.
type JSON []byte

// Check is the way to get a JSON from bytes that came from outside.
func Check(text []byte) (JSON, error) {
	if !json.Valid(text) || !utf8.Valid(text) {
		return nil, errors.New("not valid JSON")
	}
	return bytes.TrimSpace(text), nil
}

func (j JSON) is(opening byte) bool { return len(j) > 0 && j[0] == opening }

// Members yields an object's names, still quoted, and values. Any other value has none.
func (j JSON) Members() iter.Seq2[JSON, JSON] {
	return func(yield func(JSON, JSON) bool) {
		if !j.is('{') {
			return
		}
		for name, rest := cut(j[1:]); name != nil; name, rest = cut(rest) {
			var value JSON
			value, rest = cut(rest)
			if !yield(name, value) {
				return
			}
		}
	}
}

// Elements yields an array's values. Any other value has none.
func (j JSON) Elements() iter.Seq[JSON] {
	return func(yield func(JSON) bool) {
		if !j.is('[') {
			return
		}
		value, rest := cut(j[1:])
		for value != nil && yield(value) {
			value, rest = cut(rest)
		}
	}
}

// Get returns an object's member, or nil.
func (j JSON) Get(name string) JSON {
	for candidate, value := range j.Members() {
		if string(candidate.Bytes()) == name {
			return value
		}
	}
	return nil
}

// only copies an object with just the named members.
func (j JSON) only(names []string) []byte {
	out := []byte{'{'}
	for name, value := range j.Members() {
		if slices.Contains(names, string(name.Bytes())) {
			out = append(append(out, name...), ':')
			out = append(append(out, value...), ',')
		}
	}
	return closeWith(out, '}')
}

// Bytes is a string's content, or nil for any other value. It may share memory with j.
func (j JSON) Bytes() []byte {
	if !j.is('"') {
		return nil
	}
	if bytes.IndexByte(j, '\\') < 0 {
		return j[1 : len(j)-1]
	}
	var text string
	_ = json.Unmarshal(j, &text) // It is valid.
	return []byte(text)
}

// Text is a copy of Bytes.
func (j JSON) Text() string { return string(j.Bytes()) }

// cut returns the next value inside an object or array, or nil at its end.
func cut(text []byte) (value JSON, rest []byte) {
	for text[0] <= ' ' || text[0] == ',' || text[0] == ':' {
		text = text[1:]
	}
	end := 0
	switch text[0] {
	case '}', ']':
		return nil, nil
	case '"':
		end = closingQuote(text, 0) + 1
	case '{', '[':
		for depth := 0; end == 0 || depth > 0; end++ {
			switch text[end] {
			case '"':
				end = closingQuote(text, end)
			case '{', '[':
				depth++
			case '}', ']':
				depth--
			}
		}
	default:
		end = bytes.IndexAny(text, ",]} \t\r\n")
	}
	return text[:end], text[end:]
}

func closingQuote(text []byte, at int) int {
	for at++; text[at] != '"'; at++ {
		if text[at] == '\\' {
			at++
		}
	}
	return at
}
