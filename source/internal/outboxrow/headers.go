package outboxrow

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/jsondepth"
)

var (
	errHeadersUnread = errors.New("its headers were not loaded")
	errHeadersShape  = errors.New("its headers name its aggregate, but are not a JSON object or a list of names and values")
	errHeadersCount  = fmt.Errorf("it has more than %d headers", relay.MaxHeaders)
	errHeadersDepth  = fmt.Errorf("its headers are nested more than %d deep", jsondepth.Max)
)

// wholeValueHeader carries a value of the column headers that is not a set of names and values.
const wholeValueHeader = "raw_headers"

// ParseHeaders reads a JSON object, a JSON list of entries or an hstore, keeping its order. Any other
// text becomes the value of one header. The only errors are for headers past the input limits.
func ParseHeaders(text []byte) ([]relay.Header, error) { return parseHeaders(text, false) }

func parseHeaders(text []byte, needed bool) ([]relay.Header, error) {
	if len(text) == 0 {
		return nil, nil
	}
	members, known, err := headerMembers(text)
	if err != nil {
		return nil, err
	}
	if !known && needed {
		return nil, errHeadersShape
	}
	if !known {
		return []relay.Header{{Name: wholeValueHeader, Value: string(text)}}, nil
	}
	headers := slices.Grow([]relay.Header(nil), len(members))
	for _, member := range members {
		value, isString := jsonString(member.value)
		if !isString {
			value = string(member.value)
		}
		headers = append(headers, relay.Header{Name: member.name, Value: value})
	}
	return headers, nil
}

// member is a name with a JSON value.
type member struct {
	name  string
	value json.RawMessage
}

func (m member) isHeader() bool { return string(m.value) != "null" && !format.IsChangeHeader(m.name) }

// headerMembers reports false for a text in none of the known forms.
func headerMembers(text []byte) (members []member, known bool, err error) {
	text = bytes.TrimSpace(text)
	if len(text) == 0 || string(text) == "null" {
		return nil, true, nil
	}
	if jsondepth.Exceeded(text) {
		return nil, false, errHeadersDepth
	}
	switch text[0] {
	case '{':
		return objectMembers(text)
	case '[':
		return listMembers(text)
	case '"':
		// A writer may have encoded its JSON twice. Each level is shorter than the one around it.
		if inner, isString := jsonString(text); isString {
			return headerMembers([]byte(inner))
		}
		return hstoreMembers(text)
	}
	return nil, false, nil
}

func jsonString(value json.RawMessage) (text string, isString bool) {
	isString = len(value) > 0 && value[0] == '"' && json.Unmarshal(value, &text) == nil
	return text, isString
}

// appendMembers bounds the memory that a large value takes, by leaving out all that is no header.
func appendMembers(members []member, more ...member) ([]member, error) {
	for _, next := range more {
		if next.isHeader() {
			members = append(members, next)
		}
	}
	if len(members) > relay.MaxHeaders {
		return nil, errHeadersCount
	}
	return members, nil
}

// endsWith reports whether the delimiter is all that the decoder has left of the text.
func endsWith(decoder *json.Decoder, text []byte, delimiter string) bool {
	return string(bytes.TrimSpace(text[decoder.InputOffset():])) == delimiter
}

func objectMembers(text []byte) (members []member, known bool, err error) {
	decoder := json.NewDecoder(bytes.NewReader(text))
	_, _ = decoder.Token() // The caller has seen the brace.
	for err == nil && decoder.More() {
		key, keyErr := decoder.Token()
		name, isName := key.(string)
		var value json.RawMessage
		if valid := keyErr == nil && isName && decoder.Decode(&value) == nil; !valid {
			return nil, false, nil
		}
		members, err = appendMembers(members, member{name, value})
	}
	return members, endsWith(decoder, text, "}"), err
}

func listMembers(text []byte) (members []member, known bool, err error) {
	decoder := json.NewDecoder(bytes.NewReader(text))
	_, _ = decoder.Token() // The caller has seen the bracket.
	for err == nil && decoder.More() {
		var entry json.RawMessage
		if valid := decoder.Decode(&entry) == nil; !valid {
			return nil, false, nil
		}
		var more []member
		if more, known, err = entryMembers(entry); !known {
			return nil, false, err
		}
		members, err = appendMembers(members, more...)
	}
	return members, endsWith(decoder, text, "]"), err
}

// entryMembers reads one entry of a list: ["a", 1], {"key": "a", "value": 1}, {"name": "a", "value": 1} or {"a": 1}.
func entryMembers(entry json.RawMessage) (members []member, known bool, err error) {
	switch entry[0] {
	case 'n':
		return nil, true, nil
	case '[':
		var pair [3]json.RawMessage
		_ = json.Unmarshal(entry, &pair) // It is a valid array, of which any further items are dropped.
		name, isName := jsonString(pair[0])
		return []member{{name, pair[1]}}, isName && pair[1] != nil && pair[2] == nil, nil
	case '{':
		if members, known, err = objectMembers(entry); err != nil {
			return nil, false, err
		}
		find := func(name string) json.RawMessage {
			if at := slices.IndexFunc(members, func(m member) bool { return strings.EqualFold(m.name, name) }); at >= 0 {
				return members[at].value
			}
			return nil
		}
		for _, label := range [...]string{"key", "name"} {
			name, isName := jsonString(find(label))
			switch value := find("value"); {
			case isName && value != nil:
				return []member{{name, value}}, true, nil
			case isName && len(members) == 1: // Its value is null.
				return nil, true, nil
			}
		}
	}
	return members, known, nil
}

// hstoreMembers reads what Postgres prints for an hstore: "a"=>"1", "b"=>NULL.
func hstoreMembers(text []byte) (members []member, known bool, err error) {
	for more := true; more && err == nil; {
		name, rest, hasName := cutQuoted(text)
		rest, hasArrow := bytes.CutPrefix(rest, []byte("=>"))
		if !hasName || !hasArrow {
			return nil, false, nil
		}
		rest, isNull := bytes.CutPrefix(rest, []byte("NULL"))
		if !isNull {
			var value string
			if value, rest, known = cutQuoted(rest); !known {
				return nil, false, nil
			}
			members, err = appendMembers(members, member{name, format.JSON(value)})
		}
		text, more = bytes.CutPrefix(rest, []byte(", "))
	}
	return members, len(text) == 0, err
}

// cutQuoted takes a string in double quotes, in which a backslash escapes the next byte, from the start of a text.
func cutQuoted(text []byte) (value string, rest []byte, found bool) {
	if len(text) == 0 || text[0] != '"' {
		return "", nil, false
	}
	var unquoted []byte
	for i := 1; i < len(text); i++ {
		if text[i] == '"' {
			return string(unquoted), text[i+1:], true
		}
		if text[i] == '\\' && i+1 < len(text) {
			i++
		}
		unquoted = append(unquoted, text[i])
	}
	return "", nil, false
}
