package config

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
)

// extensionPrefix marks a top-level key that only holds anchors, as in Compose files.
const extensionPrefix = "x-"

func (d *decoder) decode(at place, pointerToStruct any) error {
	return d.decodeStructs(at, reflect.ValueOf(pointerToStruct).Elem())
}

// decodeStructs spreads one mapping over the tagged fields of several structs.
func (d *decoder) decodeStructs(at place, targets ...reflect.Value) error {
	var keys []string
	var fields []reflect.Value
	var units []string
	for ; len(targets) > 0; targets = targets[1:] {
		for field, value := range targets[0].Fields() {
			if key := field.Tag.Get("yaml"); key == ",inline" && value.Kind() == reflect.Pointer {
				value.Set(reflect.New(field.Type.Elem()))
				targets = append(targets, value.Elem())
				defer clearIfUnused(value)
			} else if key == ",inline" {
				targets = append(targets, value)
			} else if key != "" && key != "-" {
				keys, fields, units = append(keys, key), append(fields, value), append(units, field.Tag.Get("unit"))
			}
		}
	}
	entries, err := d.entries(at)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		index := slices.Index(keys, entry.key)
		switch {
		case at.path == "" && strings.HasPrefix(entry.key, extensionPrefix):
		case index < 0:
			return d.errorAt(entry.under(at), unknownKey(entry.key, keys))
		case !isNull(entry.node):
			if err := d.decodeField(entry, fields[index], units[index]); err != nil {
				return err
			}
		}
	}
	return nil
}

func unknownKey(key string, keys []string) string {
	// In {password:hunter2}, all of it is the key.
	if name, _, joined := strings.Cut(key, ":"); joined {
		return fmt.Sprintf("key %.80q needs a space after its colon", name)
	}
	return fmt.Sprintf("unknown key %.80q; %s", key, suggest(key, "keys here", keys))
}

func (d *decoder) decodeField(at place, field reflect.Value, unit string) error {
	switch {
	case field.Type() == reflect.TypeFor[*yaml.Node]():
		field.Set(reflect.ValueOf(at.node))
		return nil
	case field.Kind() == reflect.Struct:
		return d.decodeStructs(at, field)
	case field.Kind() == reflect.Pointer && field.Type().Elem().Kind() == reflect.Struct && at.node.Kind != yaml.ScalarNode:
		field.Set(reflect.New(field.Type().Elem()))
		return d.decodeStructs(at, field.Elem())
	case field.Kind() == reflect.Slice:
		return d.decodeList(at, field)
	case field.Type() == reflect.TypeFor[map[string]string]():
		return d.decodeMap(at, field)
	}
	text, err := d.scalar(at)
	if err != nil || text == "" {
		return err
	}
	if err := setScalar(field, text, unit); err != nil {
		return d.errorAt(at, fmt.Sprintf("%s is %v", d.quote(at), err))
	}
	return nil
}

// decodeList also splits at commas, so that one variable can hold a whole list.
func (d *decoder) decodeList(at place, field reflect.Value) error {
	items := []*yaml.Node{at.node}
	if at.node.Kind == yaml.SequenceNode {
		items = at.node.Content
	}
	var list []string
	for _, item := range items {
		text, err := d.scalar(place{node: followAlias(item), path: at.path, line: item.Line})
		if err != nil {
			return err
		}
		for part := range strings.SplitSeq(text, ",") {
			if part = strings.TrimSpace(part); part != "" {
				list = append(list, part)
			}
		}
	}
	field.Set(reflect.ValueOf(list))
	return nil
}

func setScalar(field reflect.Value, text, unit string) error {
	switch {
	case field.Kind() == reflect.String:
		field.SetString(text)
	case field.Kind() == reflect.Bool, field.Kind() == reflect.Pointer:
		on, err := parseBool(text)
		if err != nil {
			return err
		}
		switch {
		case field.Kind() == reflect.Bool:
			field.SetBool(on)
		case field.Type() == reflect.TypeFor[*bool]():
			field.Set(reflect.ValueOf(&on))
		case on: // `tls: true` is a section with all its defaults.
			field.Set(reflect.New(field.Type().Elem()))
		}
	case field.Type() == reflect.TypeFor[time.Duration]():
		duration, err := ParseDuration(text)
		field.SetInt(int64(duration))
		return err
	case unit == "bytes":
		size, err := parseSize(text)
		field.SetInt(size)
		return err
	case field.Kind() == reflect.Int:
		count, err := parseCount(text)
		field.SetInt(count)
		return err
	default:
		return errors.New("of a kind that relay cannot read")
	}
	return nil
}
