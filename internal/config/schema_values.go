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

// sectionSchema describes a struct's keys. The prefix is the struct's dotted path in described, such as "tls.".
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
		return scalarSchema(t, of)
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
	var schema *jsonschema.Schema
	switch value := indirect(t); {
	case len(of.choices()) > 0:
		schema = choiceSchema(of.choices())
		schema.AnyOf = append(schema.AnyOf, &jsonschema.Schema{Type: "null"})
		return schema
	case parsesText(value), value.Kind() == reflect.String, value.Kind() == reflect.Slice:
		return textSchema()
	case value.Kind() == reflect.Bool:
		return patternSchema(boolPattern, "true or false", "boolean")
	case reflect.Zero(value).CanFloat():
		return patternSchema(numberPattern, "a number", "number")
	case value == durationType:
		schema = patternSchema(durationPattern, "a duration such as 50ms, 1h30m or 7d")
		if t.Kind() == reflect.Pointer { // It may be a bare 0.
			schema.Types = append(schema.Types, "integer")
			schema.Maximum = new(0.0)
		}
		return schema
	case of.isSize():
		schema = patternSchema(sizePattern, "a size such as 512KiB or 32MiB", "number")
	default:
		schema = patternSchema(numberPattern, "a whole number", "integer")
	}
	if t.Kind() != reflect.Pointer {
		schema.Minimum = new(1.0)
	}
	return schema
}

// patternSchema accepts the types, and a text that matches the pattern. An editor shows the example in place of the pattern.
func patternSchema(pattern, example string, types ...string) *jsonschema.Schema {
	return &jsonschema.Schema{
		Types:   append(types, "string", "null"),
		Pattern: pattern + "|" + variablePattern,
		Extra:   map[string]any{"patternErrorMessage": "Write " + example + "."},
	}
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
