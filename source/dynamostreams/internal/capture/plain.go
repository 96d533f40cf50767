package capture

import (
	"bytes"
	"encoding/base64"
	"errors"
	"fmt"
	"slices"
)

// deepest is twice the nesting that DynamoDB allows.
const deepest = 64

// typed splits an attribute value such as {"N": "1"}. The kind is empty for anything else.
func typed(attribute JSON) (kind []byte, value JSON) {
	for name, content := range attribute.Members() {
		return name.Bytes(), content
	}
	return nil, nil
}

// converter turns attribute values into plain JSON. Names and the members of
// sets are sorted, so that equal values give equal bytes. It keeps its first error.
type converter struct {
	// doubled is set where binary values are in base64 twice.
	doubled bool
	err     error
}

func (c *converter) failf(format string, arguments ...any) {
	if c.err == nil {
		c.err = fmt.Errorf(format, arguments...)
	}
}

// appendImage writes null for an image that is absent or, as emulators send it, empty.
func (c *converter) appendImage(out []byte, image JSON) []byte {
	for range image.Members() {
		return c.appendMap(out, image, 0)
	}
	return append(out, "null"...)
}

func (c *converter) appendMap(out []byte, attributes JSON, depth int) []byte {
	type member struct{ name, value JSON }
	members := make([]member, 0, 16)
	for name, value := range attributes.Members() {
		members = append(members, member{name, value})
	}
	slices.SortFunc(members, func(a, b member) int { return bytes.Compare(a.name, b.name) })
	out = append(out, '{')
	for _, m := range members {
		out = append(append(out, m.name...), ':')
		out = append(c.appendValue(out, m.value, depth+1), ',')
	}
	return closeWith(out, '}')
}

// closeWith ends an object or an array, each of whose members was followed by a comma.
func closeWith(out []byte, closing byte) []byte {
	return append(bytes.TrimSuffix(out, []byte(",")), closing)
}

func (c *converter) appendValue(out []byte, attribute JSON, depth int) []byte {
	kind, value := typed(attribute)
	switch name := string(kind); {
	case depth > deepest:
		c.failf("a value is nested more than %d deep", deepest)
	case name == "S", name == "N", name == "B":
		return c.appendScalar(out, kind[0], value)
	case name == "BOOL" && (value.is('t') || value.is('f')):
		return append(out, value...)
	case name == "NULL":
		return append(out, "null"...)
	case name == "M" && value.is('{'):
		return c.appendMap(out, value, depth)
	case name == "L" && value.is('['):
		out = append(out, '[')
		for element := range value.Elements() {
			out = append(c.appendValue(out, element, depth+1), ',')
		}
		return closeWith(out, ']')
	case (name == "SS" || name == "NS" || name == "BS") && value.is('['):
		out = append(out, '[')
		for _, element := range slices.SortedFunc(value.Elements(), func(a, b JSON) int { return bytes.Compare(a, b) }) {
			out = append(c.appendScalar(out, kind[0], element), ',')
		}
		return closeWith(out, ']')
	default:
		c.failf("a value of type %.20q is not one that DynamoDB defines", string(kind))
	}
	return out
}

func (c *converter) appendScalar(out []byte, kind byte, value JSON) []byte {
	switch {
	case !value.is('"'):
		c.failf("a value of type %c is not written as a string", kind)
		return out
	case kind == 'N':
		number, err := appendNumber(out, value.Bytes())
		if err != nil {
			c.failf("%w", err)
		}
		return number
	case kind == 'B':
		return append(base64.StdEncoding.AppendEncode(append(out, '"'), c.binary(value)), '"')
	}
	return append(out, value...)
}

func (c *converter) binary(value JSON) []byte {
	data, err := base64.StdEncoding.AppendDecode([]byte{}, value.Bytes())
	if err == nil && c.doubled {
		data, err = base64.StdEncoding.AppendDecode([]byte{}, data)
	}
	if err != nil {
		c.failf("a binary value is not in base64")
	}
	return data
}

// text gives a string as it is, binary in base64, and anything else as plain
// JSON. It reports false for a value that is absent or NULL.
func (c *converter) text(attribute JSON) (string, bool) {
	kind, value := typed(attribute)
	switch {
	case attribute == nil, string(kind) == "NULL":
		return "", false
	case string(kind) == "S" && value.is('"'):
		return value.Text(), true
	case string(kind) == "B":
		return base64.StdEncoding.EncodeToString(c.binary(value)), true
	}
	return string(c.appendValue(nil, attribute, 0)), true
}

// payload gives a string or binary as it is, and nil for a value that is absent or NULL.
func (c *converter) payload(attribute JSON) []byte {
	kind, value := typed(attribute)
	switch {
	case attribute == nil, string(kind) == "NULL":
		return nil
	case string(kind) == "S" && value.is('"'):
		return append([]byte{}, value.Bytes()...)
	case string(kind) == "B":
		return c.binary(value)
	}
	return c.appendValue(make([]byte, 0, len(value)), attribute, 0)
}

var errNumber = errors.New("a value of type N is not a number")

// appendNumber respells what DynamoDB allows and JSON does not: "+1", "007", ".5" and "5.".
func appendNumber(out, text []byte) ([]byte, error) {
	if bytes.HasPrefix(text, []byte("-")) {
		out = append(out, '-')
	}
	whole, rest := cutDigits(trimSign(text))
	var fraction []byte
	if bytes.HasPrefix(rest, []byte(".")) {
		fraction, rest = cutDigits(rest[1:])
	}
	if len(whole)+len(fraction) == 0 || len(rest) > 0 && !isExponent(rest) {
		return out, errNumber
	}
	whole = bytes.TrimLeft(whole, "0")
	if len(whole) == 0 {
		out = append(out, '0')
	}
	out = append(out, whole...)
	if len(fraction) > 0 {
		out = append(append(out, '.'), fraction...)
	}
	return append(out, rest...), nil
}

func trimSign(text []byte) []byte {
	if len(text) > 0 && (text[0] == '+' || text[0] == '-') {
		return text[1:]
	}
	return text
}

func cutDigits(text []byte) (digits, rest []byte) {
	rest = bytes.TrimLeft(text, "0123456789")
	return text[:len(text)-len(rest)], rest
}

func isExponent(text []byte) bool {
	digits, rest := cutDigits(trimSign(text[1:]))
	return (text[0] == 'e' || text[0] == 'E') && len(digits) > 0 && len(rest) == 0
}
