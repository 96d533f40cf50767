// Package outline finds the members that name an event in a JSON message that is too large to load.
package outline

import (
	"bytes"
	"encoding/json"
	"slices"

	"github.com/relay/relay"
)

// outlineKeys are the keys of a logical message that name its event.
var outlineKeys = []string{"id", "aggregate_type", "aggregate_id", "event_type", "created_at"}

// longestMember allows for a key of relay.MaxKeySize bytes that are each written as \u0000.
const longestMember = 6*relay.MaxKeySize + 256

// Writer is written a JSON object of any size, and keeps only the members that name
// its event, in bounded memory. It does not check that the rest is JSON.
type Writer struct {
	depth           int
	quoted, escaped bool
	// member is the one being read, up to longestMember, and colon is where its name ends, or 0.
	member []byte
	colon  int
	kept   map[string]json.RawMessage
}

// Write implements io.Writer, and never fails.
func (o *Writer) Write(text []byte) (int, error) {
	for _, char := range text {
		if o.belongs(char) && len(o.member) < longestMember {
			o.member = append(o.member, char)
		}
	}
	return len(text), nil
}

// belongs follows the nesting, and reports whether the byte is part of a member.
func (o *Writer) belongs(char byte) bool {
	switch {
	case o.escaped:
		o.escaped = false
	case o.quoted:
		o.quoted = char != '"'
		o.escaped = char == '\\'
	case char == '"':
		o.quoted = true
	case char <= ' ':
		return false
	case o.depth == 1 && (char == ',' || char == '}'):
		o.endMember()
		return false
	case o.depth == 1 && char == ':':
		o.colon = len(o.member)
		return false
	case char == '{' || char == '[':
		o.depth++
		return o.depth > 1
	case char == '}' || char == ']':
		o.depth--
	}
	return true
}

func (o *Writer) endMember() {
	key, value := o.member[:o.colon], o.member[o.colon:]
	whole := len(o.member) < longestMember
	o.member = o.member[:0]
	o.colon = 0
	name := string(bytes.Trim(key, `"`))
	if bytes.IndexByte(key, '\\') >= 0 && json.Unmarshal(key, &name) != nil {
		return
	}
	if !slices.Contains(outlineKeys, name) {
		return
	}
	if o.kept == nil {
		o.kept = map[string]json.RawMessage{}
	}
	// As in a message that is read whole, the last of two with one name counts.
	delete(o.kept, name)
	if whole && json.Valid(value) {
		o.kept[name] = bytes.Clone(value)
	}
}

// Object returns the members that were kept, as a JSON object.
func (o *Writer) Object() []byte {
	object := []byte{'{'}
	for _, name := range outlineKeys {
		if value := o.kept[name]; value != nil {
			object = append(append(append(object, `"`+name+`":`...), value...), ',')
		}
	}
	return append(bytes.TrimSuffix(object, []byte(",")), '}')
}
