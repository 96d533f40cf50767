package config

import "reflect"

// decodeMap reads a mapping whose keys the user chooses, and whose values are text.
func (d *decoder) decodeMap(at place, field reflect.Value) {
	values := map[string]string{}
	for _, entry := range d.readEntries(at) {
		values[entry.key] = d.readScalar(entry)
	}
	field.Set(reflect.ValueOf(values))
}

// clearIfUnused sets an inline pointer back to nil if the config has none of its keys.
func clearIfUnused(pointer reflect.Value) {
	if pointer.Elem().IsZero() {
		pointer.SetZero()
	}
}
