package config

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// decoder walks the YAML tree itself, so that every error has a line and a path.
type decoder struct {
	file      string
	adapters  Adapters
	variables variables
	// steps bounds the walk, which aliases could otherwise make endless.
	steps int
	// expanded counts the bytes of the values read, which aliases and variables can multiply.
	expanded int
	// anyDepth is how deep decodeAny is in a value, which an alias could make endless.
	anyDepth int
	faults   faults
	// withoutSecrets makes an unset variable or a missing file no fault. The config that results cannot be run.
	withoutSecrets bool
	// sections has the valid keys of each mapping that was decoded, by its path.
	sections map[string]sectionKeys
}

const (
	maxSteps    = 2_000_000
	maxExpanded = 8 << 20

	aliasesExpandTooFar = "its aliases expand too far or refer to themselves; write the keys out"
)

// place is a value in the file, with the key that leads to it, and that key's dotted path and line.
type place struct {
	node *yaml.Node // nil if absent
	key  string
	path string
	line int
}

// under keeps the line but takes the parent's path, for reporting a key that is itself at fault.
func (p place) under(parent place) place {
	p.path = parent.path
	return p
}

func joinPath(path, key string) string { return strings.TrimPrefix(path+"."+key, ".") }

func (d *decoder) errorAt(at place, problem string) error {
	return &Error{File: d.file, Line: at.line, Key: at.path, Problem: d.hideSecrets(at, problem)}
}

// overflow records that the file expands too far. From then on, the decoder reads nothing.
func (d *decoder) overflow(at place, problem string) {
	if d.faults.overflow == nil {
		d.faults.overflow = d.errorAt(at, problem)
	}
}

// step counts nodes that are about to be visited, and returns an error once the file has expanded too far.
func (d *decoder) step(at place, nodes int) error {
	d.steps += nodes
	if d.steps > maxSteps {
		d.overflow(at, aliasesExpandTooFar)
	}
	return d.faults.overflow
}

// descend finds a dotted key below a place. For a key that is absent, the line is as near to it as the file goes.
func (d *decoder) descend(at place, keys string) place {
	for key := range strings.FieldsFuncSeq(keys, func(char rune) bool { return char == '.' }) {
		at, _ = d.child(at, key)
	}
	return at
}

func isNull(node *yaml.Node) bool {
	return node == nil || node.Kind == yaml.ScalarNode && node.ShortTag() == "!!null"
}

func followAlias(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

// child finds a key that has a value. Faults in the parent are left to entries to report.
func (d *decoder) child(parent place, key string) (place, bool) {
	entries, _ := d.entries(parent)
	if at := slices.IndexFunc(entries, func(entry place) bool { return entry.key == key }); at >= 0 {
		return entries[at], !isNull(entries[at].node)
	}
	return place{key: key, path: joinPath(parent.path, key), line: parent.line}, false
}

// entries lists a mapping's own keys, then those that it merges in with "<<".
// If keys are repeated, it returns the first of each, and an error.
func (d *decoder) entries(parent place) ([]place, error) {
	if isNull(parent.node) {
		return nil, nil
	}
	if d.faults.overflow != nil {
		return nil, d.faults.overflow
	}
	var entries []place
	var repeats []error
	taken := map[string]bool{}
	for sources := []*yaml.Node{parent.node}; len(sources) > 0; {
		source := sources[0]
		if source.Kind != yaml.MappingNode {
			return nil, d.errorAt(parent, "expected keys and values; write each as `key: value` on its own indented line, with no dash")
		}
		var merged []*yaml.Node
		lines := map[string]int{}
		for pair := range slices.Chunk(source.Content, 2) {
			keyNode, value := followAlias(pair[0]), followAlias(pair[1])
			if err := d.step(parent, 1+len(value.Content)); err != nil {
				return nil, err
			}
			key := d.variables.unmask(keyNode.Value)
			entry := place{node: value, key: key, path: joinPath(parent.path, key), line: pair[0].Line}
			switch {
			case keyNode.ShortTag() == "!!merge" && value.Kind == yaml.SequenceNode:
				for _, item := range value.Content {
					merged = append(merged, followAlias(item))
				}
			case keyNode.ShortTag() == "!!merge":
				merged = append(merged, value)
			case lines[key] > 0:
				problem := fmt.Sprintf("key %q is already set on line %d; remove one", key, lines[key])
				repeats = append(repeats, d.errorAt(entry.under(parent), problem))
			case !taken[key]:
				entries = append(entries, entry)
			}
			lines[key] = entry.line
			taken[key] = true
		}
		sources = slices.Concat(merged, sources[1:])
	}
	return entries, errors.Join(repeats...)
}

// readEntries is entries, and records the faults.
func (d *decoder) readEntries(parent place) []place {
	entries, err := d.entries(parent)
	d.faults.add(err, fault{node: parent.node})
	if err != nil && entries == nil {
		d.skip(parent)
	}
	return entries
}

// items lists the items of a sequence, or else the value itself. They have the path of the whole list.
func (d *decoder) items(list place) (items []place) {
	nodes := []*yaml.Node{list.node}
	if list.node.Kind == yaml.SequenceNode {
		nodes = list.node.Content
	}
	if d.step(list, len(nodes)) != nil {
		return nil
	}
	for _, node := range nodes {
		items = append(items, place{node: followAlias(node), path: list.path, line: node.Line})
	}
	return items
}

// scalar returns a single value with its variables expanded.
func (d *decoder) scalar(at place) (string, error) {
	if d.faults.overflow != nil {
		return "", d.faults.overflow
	}
	if at.node.Kind != yaml.ScalarNode {
		return "", d.errorAt(at, "expected a single value; put quotes around one that starts with { or [")
	}
	text := at.node.Value
	if at.node.Style&(yaml.LiteralStyle|yaml.FoldedStyle) != 0 {
		text = strings.TrimRight(text, "\n")
	}
	written := len(text)
	text, err := d.variables.expand(at.key, text)
	d.expanded += max(written, len(text))
	if d.expanded > maxExpanded {
		d.overflow(at, "with aliases and variables expanded, the values pass 8 MiB; split the config over several files and processes")
		return "", d.faults.overflow
	}
	if err != nil {
		var each []error
		for _, failure := range leaves(err) {
			if missing, ok := errors.AsType[*missingError](failure); ok && d.withoutSecrets {
				each = append(each, &Error{File: d.file, Line: at.line, Key: at.path, Problem: missing.cause, unchecked: true})
			} else {
				each = append(each, d.errorAt(at, failure.Error()))
			}
		}
		return "", errors.Join(each...)
	}
	return text, nil
}

// readScalar is scalar, and records the faults.
func (d *decoder) readScalar(at place) string {
	text, err := d.scalar(at)
	if err != nil {
		d.unreadable(at, err)
	}
	return text
}

// word is the value of a dotted key, or "". Faults are left to the decoding to report.
func (d *decoder) word(parent place, keys string) (word string) {
	if at := d.descend(parent, keys); !isNull(at.node) {
		word, _ = d.scalar(at)
	}
	return word
}

// quote shows a value as it was written, so that no variable's content reaches an error.
func (d *decoder) quote(at place) string {
	return fmt.Sprintf("%.80q", d.variables.unmask(at.node.Value))
}
