package config

import (
	"cmp"
	_ "embed"
	"encoding/json"
	"maps"
	"reflect"
	"regexp"
	"slices"

	"github.com/google/jsonschema-go/jsonschema"
)

// Descriptions has what the config reference says of each key, by the full name of a struct type and then by dotted key.
type Descriptions map[string]map[string]Description

// Description is one row of the config reference.
type Description struct {
	Text     string `json:"text"`
	Required bool   `json:"required,omitempty"`
}

// descriptionsJSON holds the Descriptions of the built-in types. `make docs` generates it from their doc comments.
//
//go:embed descriptions.json
var descriptionsJSON []byte

// Schema returns a JSON Schema of the config file. It reads the same structs as the decoder, so it has the keys of
// an adapter from outside this module too. It checks each key alone, and leaves the rest to `relay check`.
func Schema(adapters Adapters) (*jsonschema.Schema, error) {
	b := schemaBuilder{definitions: map[string]*jsonschema.Schema{}}
	if err := json.Unmarshal(descriptionsJSON, &b.descriptions); err != nil {
		return nil, err
	}
	pipeline := b.object(reflect.TypeFor[pipelineKeys]())
	source := b.byType(adapters.Sources, reflect.TypeFor[sourceKeys]())
	source.Description = pipeline.Properties["source"].Description
	pipeline.Properties["source"] = source
	setEntries(pipeline.Properties["sinks"], b.byType(adapters.Sinks, reflect.TypeFor[targetKeys](), reflect.TypeFor[sinkKeys]()))
	setEntries(pipeline.Properties["targets"], b.byType(adapters.Sinks, reflect.TypeFor[targetKeys]()))

	root := b.object(reflect.TypeFor[fileKeys]())
	setEntries(root.Properties["pipelines"], pipeline)
	root.Schema = "http://json-schema.org/draft-07/schema#" // Editors support this draft best.
	root.Title = "relay.yaml"
	root.PatternProperties = map[string]*jsonschema.Schema{"^" + extensionPrefix: {}}
	root.Definitions = b.definitions
	return root, nil
}

type schemaBuilder struct {
	descriptions Descriptions
	// definitions has each key of a source or a sink once, since several types refer to it.
	definitions map[string]*jsonschema.Schema
}

// setEntries makes the schema accept a mapping with any keys, whose values must each fit entry.
func setEntries(mapping, entry *jsonschema.Schema) {
	mapping.Types = []string{"object", "null"}
	mapping.AdditionalProperties = entry
}

// object returns the schema of a mapping that has the keys of a struct, and no others.
func (b *schemaBuilder) object(structType reflect.Type) *jsonschema.Schema {
	return sectionSchema(structType, "", b.descriptions[structType.PkgPath()+"."+structType.Name()])
}

// byType returns the schema of a source or a sink, whose key "type" decides which other keys it may have.
func (b *schemaBuilder) byType(adapters map[string]Adapter, shared ...reflect.Type) *jsonschema.Schema {
	names := slices.Sorted(maps.Keys(adapters))
	typeKey := choiceSchema(names)
	typeKey.Description = b.object(shared[0]).Properties["type"].Description
	schema := &jsonschema.Schema{Type: "object", Required: []string{"type"}, Properties: map[string]*jsonschema.Schema{"type": typeKey}}
	for _, name := range names {
		keys := closedObject()
		for _, structType := range slices.Concat(shared, []reflect.Type{adapters[name].keys}) {
			b.addKeys(keys, structType)
		}
		keys.Properties["type"] = &jsonschema.Schema{Type: "string", Description: typeKey.Description}
		hasType := &jsonschema.Schema{Required: []string{"type"}, Properties: map[string]*jsonschema.Schema{"type": enumSchema(name)}}
		schema.AllOf = append(schema.AllOf, &jsonschema.Schema{If: hasType, Then: keys})
	}
	return schema
}

var notInDefinitionName = regexp.MustCompile(`[^\w.-]`)

// addKeys adds a struct's keys to a mapping's schema, as references to definitions.
func (b *schemaBuilder) addKeys(mapping *jsonschema.Schema, structType reflect.Type) {
	own := b.object(structType)
	mapping.Required = append(mapping.Required, own.Required...)
	for key, schema := range own.Properties {
		name := notInDefinitionName.ReplaceAllString(structType.PkgPath()+"."+cmp.Or(structType.Name(), structType.String())+"."+key, ".")
		b.definitions[name] = schema
		mapping.Properties[key] = &jsonschema.Schema{Ref: "#/definitions/" + name}
	}
}
