package config

import "strings"

// Label says what a source or a sink is, in words that anyone may see.
type Label struct {
	Type string `json:"type"`
	// Name is its table, topic, queue or the like, as the file spells it: a variable is not expanded.
	Name string `json:"name,omitempty"`
}

// label takes only keys that hold no secret. A "url" may hold one in any part.
func (d *decoder) label(at place) Label {
	kind := d.word(at, "type")
	for _, key := range []string{"table", "topic", "queue_url", "topic_arn", "bus", "stream", "subject", "capture"} {
		value, found := d.child(at, key)
		if !found {
			continue
		}
		name := d.variables.unmask(value.node.Value)
		if key == "queue_url" || key == "topic_arn" {
			name, _, _ = strings.Cut(name, "?")
			if name = name[strings.LastIndexAny(name, "/:")+1:]; !strings.Contains(name, "{") {
				name = strings.TrimSuffix(name, "}") // It was the end of a variable's default.
			}
		}
		return Label{kind, name}
	}
	return Label{Type: kind}
}
