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

func (d *decoder) decode(at place, pointerToStruct any) {
	d.decodeStructs(at, d.unknownKey, reflect.ValueOf(pointerToStruct).Elem())
}

// decodeStructs spreads one mapping over the tagged fields of several structs, and passes any other key to unknown.
func (d *decoder) decodeStructs(at place, unknown func(sectionKeys, place), targets ...reflect.Value) {
	section := sectionKeys{at: at}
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
				section.add(key, field.Type)
				fields, units = append(fields, value), append(units, field.Tag.Get("unit"))
			}
		}
	}
	d.sections[at.path] = section
	for _, entry := range d.readEntries(at) {
		index := slices.Index(section.own, entry.key)
		switch {
		case at.path == "" && strings.HasPrefix(entry.key, extensionPrefix):
		case index < 0:
			unknown(section, entry)
		case !isNull(entry.node):
			d.decodeField(entry, fields[index], units[index])
		}
	}
}

func (d *decoder) decodeField(at place, field reflect.Value, unit string) {
	switch {
	case field.Type() == reflect.TypeFor[*yaml.Node]():
		field.Set(reflect.ValueOf(at.node))
	case field.Kind() == reflect.Struct:
		d.decodeStructs(at, d.unknownKey, field)
	case field.Kind() == reflect.Pointer && field.Type().Elem().Kind() == reflect.Struct && at.node.Kind != yaml.ScalarNode:
		field.Set(reflect.New(field.Type().Elem()))
		d.decodeStructs(at, d.unknownKey, field.Elem())
	case field.Kind() == reflect.Slice:
		d.decodeList(at, field)
	case field.Type() == reflect.TypeFor[map[string]string]():
		d.decodeMap(at, field)
	default:
		if text := d.readScalar(at); text != "" {
			if err := setScalar(field, text, unit); err != nil {
				d.unreadable(at, d.errorAt(at, fmt.Sprintf("%s is %v", d.quote(at), err)))
			}
		}
	}
}

// readScalar is scalar, and records the faults.
func (d *decoder) readScalar(at place) string {
	text, err := d.scalar(at)
	if err != nil {
		d.unreadable(at, err)
	}
	return text
}

// decodeList also splits at commas, so that one variable can hold a whole list.
func (d *decoder) decodeList(at place, field reflect.Value) {
	items := []*yaml.Node{at.node}
	if at.node.Kind == yaml.SequenceNode {
		items = at.node.Content
	}
	var list []string
	for _, item := range items {
		if d.faults.overflow != nil {
			return
		}
		for part := range strings.SplitSeq(d.readScalar(place{node: followAlias(item), path: at.path, line: item.Line}), ",") {
			if part = strings.TrimSpace(part); part != "" {
				list = append(list, part)
			}
		}
	}
	field.Set(reflect.ValueOf(list))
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
