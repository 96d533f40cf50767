package config

import (
	"encoding"
	"fmt"
	"io"
	"reflect"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
)

// role is a word in a field's `relay` tag. It says what the key means to a route; docs/guides/embedding.md describes each.
type role string

const (
	// These say where a sink sends its events.
	roleDestination role = "destination"
	roleServer      role = "server"
	roleURL         role = "url"
	// These say whose account gets the events. roleLogin is for a URL that may hold a user or a token.
	roleLogin role = "login"
	roleUser  role = "user"
	roleToken role = "token"
	// These say what a source reads, and where it keeps its routes' state.
	roleTable role = "table"
	roleReads role = "reads"
	roleStore role = "store"
	// roleContent changes what a message holds.
	roleContent role = "content"
	// roleSecret keeps a key out of the fingerprint of an adapter that declares no destination or table.
	roleSecret role = "secret"
	// The status page shows the value of roleLabel, or the end of the URL or ARN in roleShortLabel.
	roleLabel      role = "label"
	roleShortLabel role = "shortlabel"
	// roleTemplate may hold placeholders such as {header.NAME}.
	roleTemplate role = "template"
	// roleHeaderless is for the format.Keys of a sink whose messages have no headers.
	roleHeaderless role = "headerless"
)

var allRoles = []role{
	roleDestination, roleServer, roleURL, roleLogin, roleUser, roleToken, roleTable, roleReads, roleStore,
	roleContent, roleSecret, roleLabel, roleShortLabel, roleTemplate, roleHeaderless,
}

func rolesOf(field reflect.StructField) (roles []role) {
	for _, word := range splitList(field.Tag.Get("relay")) {
		roles = append(roles, role(word))
	}
	return roles
}

// key is a field with a yaml tag.
type key struct {
	name string
	// The field's Index leads to it from the outermost struct, through any inline ones.
	field reflect.StructField
}

func (k key) has(roles ...role) bool {
	return slices.ContainsFunc(rolesOf(k.field), func(own role) bool { return slices.Contains(roles, own) })
}

func (k key) isSize() bool { return k.field.Tag.Get("unit") == "bytes" }

// choices lists the only values that the key takes, or is empty. Only the JSON Schema uses it: the adapter checks the value.
func (k key) choices() []string { return splitList(k.field.Tag.Get("choices")) }

// yamlTag returns no name for a field that is not a key.
func yamlTag(field reflect.StructField) (name string, inline bool) {
	name, options, _ := strings.Cut(field.Tag.Get("yaml"), ",")
	if name == "-" {
		return "", false
	}
	return name, slices.Contains(splitList(options), "inline")
}

// keysOf lists a struct's keys in order, with those of its inline structs in their place.
func keysOf(structType reflect.Type) (keys []key) {
	for field := range structType.Fields() {
		switch name, inline := yamlTag(field); {
		case inline:
			for _, inner := range keysOf(indirect(field.Type)) {
				inner.field.Index = slices.Concat(field.Index, inner.field.Index)
				keys = append(keys, inner)
			}
		case name != "":
			keys = append(keys, key{name: name, field: field})
		}
	}
	return keys
}

// findKeys lists the keys that match, with dotted names. It looks inside each nested section that does not match itself.
func findKeys(structType reflect.Type, matches func(key) bool) (keys []key) {
	for _, each := range keysOf(structType) {
		if matches(each) {
			keys = append(keys, each)
		} else if isSection(each.field.Type) {
			for _, inner := range findKeys(indirect(each.field.Type), matches) {
				inner.name = each.name + "." + inner.name
				keys = append(keys, inner)
			}
		}
	}
	return keys
}

var (
	nodeType     = reflect.TypeFor[*yaml.Node]()
	durationType = reflect.TypeFor[time.Duration]()
	anyType      = reflect.TypeFor[any]()
)

func indirect(t reflect.Type) reflect.Type {
	if t.Kind() == reflect.Pointer {
		return t.Elem()
	}
	return t
}

func parsesText(t reflect.Type) bool {
	return reflect.PointerTo(t).Implements(reflect.TypeFor[encoding.TextUnmarshaler]())
}

// isScalar reports whether a type, or the type that it points to, is written as a single value.
func isScalar(t reflect.Type) bool {
	t = indirect(t)
	zero := reflect.Zero(t)
	isNumber := zero.CanInt() || zero.CanUint() || zero.CanFloat()
	isBytes := t.Kind() == reflect.Slice && t.Elem() == reflect.TypeFor[byte]()
	return t.Kind() == reflect.String || t.Kind() == reflect.Bool || isNumber || isBytes || parsesText(t)
}

// isSection reports whether a type is a struct of keys, or a pointer to one.
func isSection(t reflect.Type) bool {
	return indirect(t).Kind() == reflect.Struct && t != nodeType && !isScalar(t)
}

// checkStruct returns why the decoder could not fill in a struct. outer lists the types that contain it.
func checkStruct(structType reflect.Type, outer []reflect.Type) error {
	if structType.Kind() != reflect.Struct {
		return fmt.Errorf("%s is not a struct", structType)
	}
	if slices.Contains(outer, structType) {
		return fmt.Errorf("%s contains itself", structType)
	}
	for field := range structType.Fields() {
		if err := checkField(field, append(outer, structType)); err != nil {
			return fmt.Errorf("field %s: %w", field.Name, err)
		}
	}
	return nil
}

func checkField(field reflect.StructField, outer []reflect.Type) error {
	for _, each := range rolesOf(field) {
		if !slices.Contains(allRoles, each) {
			return fmt.Errorf("its relay tag has the unknown word %q", each)
		}
	}
	name, inline := yamlTag(field)
	// Reflection can set the exported fields of an embedded struct, even if the struct's type is not exported.
	settable := field.IsExported() || inline && field.Anonymous && field.Type.Kind() == reflect.Struct
	switch {
	case name == "" && !inline:
		return nil
	case !settable:
		return fmt.Errorf("it has the tag `%s` but is not exported", field.Tag)
	case inline:
		return checkStruct(indirect(field.Type), outer)
	}
	return checkType(field.Type, outer)
}

func checkType(t reflect.Type, outer []reflect.Type) error {
	_, parsesYAML := reflect.PointerTo(indirect(t)).MethodByName("UnmarshalYAML")
	switch {
	case parsesYAML && !parsesText(indirect(t)):
		return fmt.Errorf("relay does not call the UnmarshalYAML of %s; give it an UnmarshalText", t)
	case isScalar(t), t == anyType:
		return nil
	case slices.Contains(outer, t):
		return fmt.Errorf("%s contains itself", t)
	case t.Kind() == reflect.Slice, t.Kind() == reflect.Map && t.Key().Kind() == reflect.String:
		return checkType(t.Elem(), append(outer, t))
	case isSection(t):
		err := checkStruct(indirect(t), outer)
		if err != nil || len(keysOf(indirect(t))) > 0 {
			return err
		}
	}
	return fmt.Errorf("relay cannot read a %s from YAML", t)
}

// writeValue writes a text that is the same for two values only if they were decoded from equal settings.
func writeValue(w io.Writer, value reflect.Value) {
	switch {
	case !value.IsValid(), value.Kind() != reflect.Struct && value.IsZero():
	case value.Kind() == reflect.Pointer, value.Kind() == reflect.Interface:
		fmt.Fprint(w, "&")
		writeValue(w, value.Elem())
	case value.Kind() == reflect.String:
		fmt.Fprintf(w, "%q", value.String()) // The type's own String method may hide a secret.
	case isScalar(value.Type()):
		fmt.Fprintf(w, "%#v", value)
	case value.Kind() == reflect.Slice:
		for i := range value.Len() {
			writeValue(w, value.Index(i))
		}
	case value.Kind() == reflect.Map:
		names := value.MapKeys()
		slices.SortFunc(names, func(a, b reflect.Value) int { return strings.Compare(a.String(), b.String()) })
		for _, name := range names {
			writeValue(w, name)
			writeValue(w, value.MapIndex(name))
		}
	default:
		for _, each := range keysOf(value.Type()) {
			if field, err := value.FieldByIndexErr(each.field.Index); err == nil { // An inline pointer may be nil.
				fmt.Fprint(w, each.name)
				writeValue(w, field)
			}
		}
	}
	fmt.Fprint(w, ";")
}
