package config

import (
	"crypto/sha256"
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
	name string
	keys reflect.Type
	// invalid is why the decoder cannot fill in the struct.
	invalid error
	// One of the constructors is set. Each takes a struct of the type keys.
	newSource func(keys reflect.Value) (relay.Source, error)
	newSink   func(keys reflect.Value) (relay.Sink, error)
}

// SourceAdapter is for a constructor of sources. The fields of Keys are matched by their yaml
// tags, and each *relay.ConfigError from the constructor is reported at its key's line.
func SourceAdapter[Keys any, S relay.Source](name string, constructor func(Keys) (S, error)) Adapter {
	adapter := newAdapter(name, reflect.TypeFor[Keys](), reflect.TypeFor[sourceKeys]())
	adapter.newSource = func(value reflect.Value) (relay.Source, error) {
		keys, _ := reflect.TypeAssert[Keys](value)
		return constructor(keys)
	}
	return adapter
}

// SinkAdapter is like SourceAdapter, for a constructor of sinks.
func SinkAdapter[Keys any, S relay.Sink](name string, constructor func(Keys) (S, error)) Adapter {
	adapter := newAdapter(name, reflect.TypeFor[Keys](), reflect.TypeFor[targetKeys](), reflect.TypeFor[sinkKeys]())
	adapter.newSink = func(value reflect.Value) (relay.Sink, error) {
		keys, _ := reflect.TypeAssert[Keys](value)
		return constructor(keys)
	}
	return adapter
}

// newAdapter takes the structs of the keys that relay itself reads from the same mapping.
func newAdapter(name string, keys reflect.Type, shared ...reflect.Type) Adapter {
	invalid := func(err error) Adapter { return Adapter{name: name, keys: reflect.TypeFor[struct{}](), invalid: err} }
	if err := checkStruct(keys, nil); err != nil {
		return invalid(err)
	}
	taken := map[string]bool{}
	for _, structType := range append(shared, keys) {
		for _, each := range keysOf(structType) {
			if taken[each.name] {
				return invalid(fmt.Errorf("field %s: relay or another field has the key %q already", each.field.Name, each.name))
			}
			taken[each.name] = true
		}
	}
	return Adapter{name: name, keys: keys}
}

// keysWith lists the adapter's keys that have any of the roles, in the order of their fields.
func (a Adapter) keysWith(roles ...role) []key {
	return findKeys(a.keys, func(each key) bool { return each.has(roles...) })
}

func (a Adapter) isHeaderless() bool {
	return slices.ContainsFunc(reflect.VisibleFields(a.keys), func(field reflect.StructField) bool {
		return slices.Contains(rolesOf(field), roleHeaderless)
	})
}

// Adapters maps each value of a "type" key to its adapter.
type Adapters struct {
	Sources, Sinks map[string]Adapter
}

// NewAdapters indexes adapters by name. A later source or sink replaces an earlier one of the same name.
func NewAdapters(list ...Adapter) Adapters {
	adapters := Adapters{Sources: map[string]Adapter{}, Sinks: map[string]Adapter{}}
	for _, adapter := range list {
		if adapter.newSource != nil {
			adapters.Sources[adapter.name] = adapter
		} else {
			adapters.Sinks[adapter.name] = adapter
		}
	}
	return adapters
}

// instance is a source or a sink of the config file.
type instance struct {
	// The Adapter has no name and no keys if the type is unknown.
	Adapter
	at place
	// source or sink is set if the constructor accepted the keys.
	source relay.Source
	sink   relay.Sink
	// digest changes with the type and with the adapter's own keys. It is empty if a fault kept the adapter from being built as written.
	digest string
}

func unknownInstance(at place) instance {
	return instance{Adapter: Adapter{keys: reflect.TypeFor[struct{}]()}, at: at}
}

// build decodes a mapping into the shared structs and into the keys of the type that it names, and calls that type's constructor.
func (d *decoder) build(at place, adapters map[string]Adapter, shared ...any) instance {
	var structs []reflect.Value
	for _, pointer := range shared {
		structs = append(structs, reflect.ValueOf(pointer).Elem())
	}
	adapter, known := adapters[d.adapterType(at, slices.Sorted(maps.Keys(adapters)))]
	if adapter.invalid != nil {
		d.refuse(at, "type", fmt.Sprintf("the Go struct of this type's keys is not usable: %v", adapter.invalid))
	}
	if !known || adapter.invalid != nil {
		d.decodeStructs(at, d.keyOfUnknownType, structs...)
		return unknownInstance(at)
	}
	keys := reflect.New(adapter.keys).Elem()
	d.decodeStructs(at, d.unknownKey, append(structs, keys)...)
	d.followFiles(at, keys)
	digest := sha256.New() // The keys hold secrets.
	writeValue(digest, keys)

	built := instance{Adapter: adapter, at: at}
	var err error
	if adapter.newSource != nil {
		built.source, err = adapter.newSource(keys)
	} else {
		built.sink, err = adapter.newSink(keys)
	}
	if err != nil {
		d.refuseConstructorError(at, err)
		return instance{Adapter: adapter, at: at}
	}
	if !d.faults.hasUnread(at.path) {
		built.digest = fmt.Sprintf("%s:%x", adapter.name, digest.Sum(nil))
	}
	return built
}

func (d *decoder) refuseConstructorError(at place, err error) {
	for _, each := range leaves(err) {
		switch complaint, ok := errors.AsType[*relay.ConfigError](each); {
		case !ok:
			d.refuse(at, "", each.Error())
		case complaint.MissingFile && d.withoutSecrets:
			value := d.descend(at, complaint.Key)
			const cause = "a file that it needs does not exist"
			d.unreadable(value, &Error{File: d.file, Line: value.line, Key: value.path, Problem: cause, unchecked: true})
		default:
			d.refuse(at, complaint.Key, complaint.Problem)
		}
	}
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
