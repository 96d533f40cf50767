package config

import (
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// extensionPrefix marks a top-level key that only holds anchors, as in Compose files.
const extensionPrefix = "x-"

func (d *decoder) decode(at place, pointerToStruct any) {
	d.decodeStructs(at, d.unknownKey, reflect.ValueOf(pointerToStruct).Elem())
}

// decodeStructs spreads one mapping over the keys of several structs, and passes any other key to unknown.
func (d *decoder) decodeStructs(at place, unknown func(sectionKeys, place), targets ...reflect.Value) {
	section := sectionKeys{at: at}
	var keys []key
	var owners []reflect.Value
	for _, target := range targets {
		for _, each := range keysOf(target.Type()) {
			section.add(each)
			keys = append(keys, each)
			owners = append(owners, target)
		}
	}
	d.sections[at.path] = section
	for _, entry := range d.readEntries(at) {
		i := slices.Index(section.own, entry.key)
		switch {
		case at.path == "" && strings.HasPrefix(entry.key, extensionPrefix):
		case i < 0:
			unknown(section, entry)
		case !isNull(entry.node):
			setField(owners[i], keys[i].field.Index, d.decodeValue(entry, keys[i].field.Type, keys[i].isSize()))
		}
	}
}

// setField allocates the inline pointers that lead to the field. They stay nil while all their keys are zero.
func setField(field reflect.Value, index []int, value reflect.Value) {
	if value.IsZero() {
		return
	}
	for _, i := range index {
		if field.Kind() == reflect.Pointer && field.IsNil() {
			field.Set(reflect.New(field.Type().Elem()))
		}
		field = reflect.Indirect(field).Field(i)
	}
	field.Set(value)
}

// decodeValue takes a type that checkType accepts. After a fault, the result is wholly or partly zero.
func (d *decoder) decodeValue(at place, t reflect.Type, isSize bool) reflect.Value {
	value := reflect.New(t).Elem()
	switch {
	case t == nodeType:
		value.Set(reflect.ValueOf(at.node))
	case isScalar(t), t.Kind() == reflect.Pointer && at.node.Kind == yaml.ScalarNode:
		return d.decodeScalar(at, d.readScalar(at), t, isSize)
	case isNull(at.node):
	case t == anyType:
		return d.decodeAny(at)
	case t.Kind() == reflect.Slice:
		return d.decodeList(at, t, isSize)
	case t.Kind() == reflect.Map:
		value.Set(reflect.MakeMap(t))
		for _, entry := range d.readEntries(at) {
			value.SetMapIndex(reflect.ValueOf(entry.key).Convert(t.Key()), d.decodeValue(entry, t.Elem(), isSize))
		}
	case t.Kind() == reflect.Pointer:
		value.Set(reflect.New(t.Elem()))
		d.decodeStructs(at, d.unknownKey, value.Elem())
	default:
		d.decodeStructs(at, d.unknownKey, value)
	}
	return value
}

// decodeScalar returns the zero value for an empty text.
func (d *decoder) decodeScalar(at place, text string, t reflect.Type, isSize bool) reflect.Value {
	value := reflect.New(t).Elem()
	if text == "" {
		return value
	}
	if err := setScalar(value, text, isSize); err != nil {
		d.unreadable(at, d.errorAt(at, fmt.Sprintf("%s is %v", d.quote(at), err)))
		return reflect.Zero(t)
	}
	return value
}

// decodeList takes a single item for a list of one. It also splits values at commas, so that one variable can hold a whole list.
func (d *decoder) decodeList(at place, t reflect.Type, isSize bool) reflect.Value {
	list := reflect.Zero(t)
	for i, item := range d.items(at) {
		if !isScalar(t.Elem()) {
			item.path = joinPath(at.path, strconv.Itoa(i))
			list = reflect.Append(list, d.decodeValue(item, t.Elem(), isSize))
			continue
		}
		for _, text := range splitList(d.readScalar(item)) {
			list = reflect.Append(list, d.decodeScalar(item, text, t.Elem(), isSize))
		}
	}
	return list
}

// splitList cuts at commas, and leaves out spaces and empty items.
func splitList(text string) (items []string) {
	for item := range strings.SplitSeq(text, ",") {
		item = strings.TrimSpace(item)
		if item != "" {
			items = append(items, item)
		}
	}
	return items
}

// decodeAny returns a map[string]any, an []any, a string, an int, a float64 or a bool, as YAML reads the value.
// A value with a variable in it is always a string.
func (d *decoder) decodeAny(at place) reflect.Value {
	const maxDepth = 32
	d.anyDepth++
	defer func() { d.anyDepth-- }()
	if d.anyDepth > maxDepth {
		d.overflow(at, aliasesExpandTooFar)
		return reflect.Zero(anyType)
	}
	switch at.node.Kind {
	case yaml.MappingNode:
		return d.decodeValue(at, reflect.TypeFor[map[string]any](), false)
	case yaml.SequenceNode:
		return d.decodeValue(at, reflect.TypeFor[[]any](), false)
	default: // A single value is decoded below.
	}
	var value any
	if !slices.Contains([]string{"!!int", "!!float", "!!bool"}, at.node.ShortTag()) || at.node.Decode(&value) != nil {
		value = d.readScalar(at)
	}
	return reflect.ValueOf(&value).Elem()
}
