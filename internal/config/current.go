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

// followURL fills in the field CurrentURL, if an adapter's keys have one and its url names a file.
// A running command then logs in with a new password, and so does a route that is stopping because of it.
func (d *decoder) followURL(adapter place, keys reflect.Value) {
	field := keys.FieldByName("CurrentURL")
	at, found := d.child(adapter, "url")
	if !field.IsValid() || !found {
		return
	}
	current := &currentValue{key: at.key, masked: strings.TrimRight(at.node.Value, "\n"), variables: d.variables}
	current.variables.files = secretFiles{given: maps.Clone(d.variables.files.used)}
	var err error
	if current.last, err = current.variables.expand(current.key, current.masked); err == nil && len(current.variables.files.used) > 0 {
		field.Set(reflect.ValueOf(current))
	}
}
