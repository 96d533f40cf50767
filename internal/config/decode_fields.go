package config

import "reflect"

// decodeMap reads a mapping whose keys the user chooses, and whose values are text.
func (d *decoder) decodeMap(at place, field reflect.Value) error {
	entries, err := d.entries(at)
	if err != nil {
		return err
	}
	values := make(map[string]string, len(entries))
	for _, entry := range entries {
		if values[entry.key], err = d.scalar(entry); err != nil {
			return err
		}
	}
	field.Set(reflect.ValueOf(values))
	return nil
}

// clearIfUnused sets an inline pointer back to nil if the config has none of its keys.
func clearIfUnused(pointer reflect.Value) {
	if pointer.Elem().IsZero() {
		pointer.SetZero()
	}
}
