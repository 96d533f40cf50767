package config

import (
	"maps"
	"reflect"
	"strings"
	"sync"
)

// currentValue is a value with ${file:PATH} in it, which can be expanded again while its adapter runs.
type currentValue struct {
	key, masked string

	mutex     sync.Mutex
	variables variables
	last      string
}

// Value reads the files again. One that cannot be read keeps its last value.
func (c *currentValue) Value() string {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	secrets := c.variables.files.used
	if changed := secrets.Changed(); len(changed) > 0 {
		maps.Copy(secrets, changed)
		if value, err := c.variables.expand(c.key, c.masked); err == nil {
			c.last = value
		}
	}
	return c.last
}

// followFiles fills in each field that has a tag like `follows:"url"`, if the value of that key names a file.
// A running command then logs in with a new password, and so does a route that is stopping because of it.
func (d *decoder) followFiles(adapter place, keys reflect.Value) {
	for _, field := range reflect.VisibleFields(keys.Type()) {
		name := field.Tag.Get("follows")
		if name == "" || !field.IsExported() || !reflect.TypeFor[*currentValue]().AssignableTo(field.Type) {
			continue
		}
		at, found := d.child(adapter, name)
		if !found {
			continue
		}
		current := &currentValue{key: at.key, masked: strings.TrimRight(at.node.Value, "\n"), variables: d.variables}
		current.variables.files = secretFiles{given: maps.Clone(d.variables.files.used)}
		var err error
		current.last, err = current.variables.expand(current.key, current.masked)
		if err == nil && len(current.variables.files.used) > 0 {
			setField(keys, field.Index, reflect.ValueOf(current))
		}
	}
}
