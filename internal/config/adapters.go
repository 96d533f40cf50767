package config

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/relay/relay"
)

// Adapter is a type of source or sink: its name, the struct that holds its keys, and its constructor.
type Adapter struct {
	name     string
	isSource bool
	keys     reflect.Type
	build    func(keys reflect.Value) (built, error)
}

// built is what an Adapter's constructor made. One of its fields is set.
type built struct {
	source relay.Source
	sink   relay.Sink
}

// SourceAdapter is for a constructor of sources. The fields of Keys are matched by their yaml
// tags, and each *relay.ConfigError from the constructor is reported at its key's line.
func SourceAdapter[Keys any, S relay.Source](name string, constructor func(Keys) (S, error)) Adapter {
	return Adapter{name: name, isSource: true, keys: reflect.TypeFor[Keys](), build: func(value reflect.Value) (built, error) {
		keys, _ := reflect.TypeAssert[Keys](value)
		source, err := constructor(keys)
		if err != nil {
			return built{}, err
		}
		return built{source: source}, nil
	}}
}

// SinkAdapter is like SourceAdapter, for a constructor of sinks.
func SinkAdapter[Keys any, S relay.Sink](name string, constructor func(Keys) (S, error)) Adapter {
	return Adapter{name: name, keys: reflect.TypeFor[Keys](), build: func(value reflect.Value) (built, error) {
		keys, _ := reflect.TypeAssert[Keys](value)
		sink, err := constructor(keys)
		if err != nil {
			return built{}, err
		}
		return built{sink: sink}, nil
	}}
}

// Adapters maps each value of a "type" key to its adapter.
type Adapters struct {
	Sources, Sinks map[string]Adapter
}

// NewAdapters indexes adapters by name. A later source or sink replaces an earlier one of the same name.
func NewAdapters(list ...Adapter) Adapters {
	adapters := Adapters{Sources: map[string]Adapter{}, Sinks: map[string]Adapter{}}
	for _, adapter := range list {
		if adapter.isSource {
			adapters.Sources[adapter.name] = adapter
		} else {
			adapters.Sinks[adapter.name] = adapter
		}
	}
	return adapters
}

// build decodes a mapping into the shared structs and into the keys of the type that it names. The fingerprint
// changes with the type and with those keys. It is empty if a fault kept the adapter from being built as written.
func build(d *decoder, at place, adapters map[string]Adapter, shared ...any) (built built, fingerprint string) {
	var structs []reflect.Value
	for _, pointer := range shared {
		structs = append(structs, reflect.ValueOf(pointer).Elem())
	}
	name := d.adapterType(at, slices.Sorted(maps.Keys(adapters)))
	adapter, known := adapters[name]
	if !known {
		d.decodeStructs(at, d.keyOfUnknownType, structs...)
		return built, ""
	}
	keys := reflect.New(adapter.keys).Elem()
	d.decodeStructs(at, d.unknownKey, append(structs, keys)...)
	d.followURL(at, keys)
	values, err := json.Marshal(keys.Interface())
	if err == nil {
		built, err = adapter.build(keys)
	}
	for _, each := range leaves(err) {
		if complaint, ok := errors.AsType[*relay.ConfigError](each); ok {
			d.refuse(at, complaint.Key, complaint.Problem)
		} else {
			d.refuse(at, "", each.Error())
		}
	}
	if err != nil || d.faults.hasUnread(at.path) {
		return built, ""
	}
	// A hash, since the keys hold secrets.
	return built, fmt.Sprintf("%s:%x", name, sha256.Sum256(values))
}

// adapterType returns the type that a mapping names, or "". For a misspelt type it records
// the fault and returns the type that was meant, so that the other keys are checked too.
func (d *decoder) adapterType(at place, types []string) string {
	typeAt, found := d.child(at, "type")
	if !found {
		d.refuse(at, "type", "required; "+listing("types", types))
		return ""
	}
	name := d.word(at, "type")
	if slices.Contains(types, name) {
		return name
	}
	near := nearest(name, types)
	d.refuse(at, "type", fmt.Sprintf("unknown type %s; %s", d.quote(typeAt), suggest(near, "types", types)))
	if len(near) != 1 {
		return ""
	}
	return near[0]
}

// keyOfUnknownType records the faults that a key has whatever the type is.
func (d *decoder) keyOfUnknownType(section sectionKeys, entry place) {
	meansType := entry.key == "kind" || strings.HasPrefix(entry.key, "type:") || nearest(entry.key, []string{"type"}) != nil
	if meansType && d.word(section.at, "type") == "" {
		d.unknownKey(section, entry)
	} else if entry.node.Kind == yaml.ScalarNode {
		d.readScalar(entry)
	}
}
