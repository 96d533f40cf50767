package config

import (
	"reflect"

	"github.com/google/jsonschema-go/jsonschema"
)

// These patterns match the texts that setScalar reads, and a few that it refuses. A text with a variable may stand for any value.
const (
	variablePattern = `\$\{|^$`
	boolPattern     = `^\s*([Tt][Rr][Uu][Ee]|[Ff][Aa][Ll][Ss][Ee]|[Yy][Ee][Ss]|[Nn][Oo]|[Oo][Nn]|[Oo][Ff][Ff])\s*$`
	numberPattern   = `^\s*[-+]?[0-9.][-+0-9a-fA-FxXoO_.]*\s*$`
	sizePattern     = `^\s*[0-9._]+\s*([KkMmGgTt][Ii]?)?[Bb]?\s*$`
	durationPattern = `^\s*\+?([0-9.]+\s*(ns|us|µs|ms|s|m|h|d)\s*)+$|^0$`
)

func closedObject() *jsonschema.Schema {
	nothing := &jsonschema.Schema{Not: &jsonschema.Schema{}}
	return &jsonschema.Schema{Type: "object", Properties: map[string]*jsonschema.Schema{}, AdditionalProperties: nothing}
}

// sectionSchema describes a struct's keys. The prefix leads from the keys of described to the struct.
func sectionSchema(structType reflect.Type, prefix string, described map[string]Description) *jsonschema.Schema {
	section := closedObject()
	for _, each := range keysOf(structType) {
		value := valueSchema(each.field.Type, each, prefix, described)
		description := described[prefix+each.name]
		value.Description = description.Text
		section.Properties[each.name] = value
		if description.Required {
			section.Required = append(section.Required, each.name)
		}
	}
	return section
}

// valueSchema accepts what decodeValue does, for a key or for an item of one. Any value may be null, which means its default.
func valueSchema(t reflect.Type, of key, prefix string, described map[string]Description) *jsonschema.Schema {
	switch {
	case t == nodeType, t == anyType:
		return &jsonschema.Schema{}
	case isScalar(t):
		return scalarSchema(indirect(t), of)
	case t.Kind() == reflect.Slice:
		item := func() *jsonschema.Schema {
			if isScalar(t.Elem()) {
				return textSchema() // It may hold several values with commas between them.
			}
			return valueSchema(t.Elem(), of, prefix, described)
		}
		return &jsonschema.Schema{AnyOf: []*jsonschema.Schema{{Type: "array", Items: item()}, item()}}
	case t.Kind() == reflect.Map:
		mapping := &jsonschema.Schema{}
		setEntries(mapping, valueSchema(t.Elem(), of, prefix, described))
		return mapping
	}
	section := sectionSchema(indirect(t), prefix+of.name+".", described)
	section.Type = ""
	section.Types = []string{"object", "null"}
	if t.Kind() == reflect.Pointer { // As in `tls: true`.
		section.Types = append(section.Types, "boolean", "string")
		section.Pattern = boolPattern + "|" + variablePattern
	}
	return section
}

func scalarSchema(t reflect.Type, of key) *jsonschema.Schema {
	written := func(pattern string, types ...string) *jsonschema.Schema {
		return &jsonschema.Schema{Types: append(types, "string", "null"), Pattern: pattern + "|" + variablePattern}
	}
	switch {
	case len(of.choices()) > 0:
		choice := choiceSchema(of.choices())
		choice.AnyOf = append(choice.AnyOf, &jsonschema.Schema{Type: "null"})
		return choice
	case parsesText(t), t.Kind() == reflect.String, t.Kind() == reflect.Slice:
		return textSchema()
	case t.Kind() == reflect.Bool:
		return written(boolPattern, "boolean")
	case t == durationType:
		duration := written(durationPattern, "integer")
		duration.Maximum = new(0.0) // No other number is a duration.
		return duration
	case of.isSize():
		return written(sizePattern, "number")
	case reflect.Zero(t).CanFloat():
		return written(numberPattern, "number")
	}
	return written(numberPattern, "integer")
}

// textSchema accepts a number too, since the decoder reads a password of digits as text.
func textSchema() *jsonschema.Schema {
	return &jsonschema.Schema{Types: []string{"string", "number", "boolean", "null"}}
}

func choiceSchema(choices []string) *jsonschema.Schema {
	return &jsonschema.Schema{AnyOf: []*jsonschema.Schema{enumSchema(choices...), {Type: "string", Pattern: variablePattern}}}
}

func enumSchema(values ...string) *jsonschema.Schema {
	schema := &jsonschema.Schema{}
	for _, value := range values {
		schema.Enum = append(schema.Enum, value)
	}
	return schema
}
