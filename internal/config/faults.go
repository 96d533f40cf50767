package config

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"go.yaml.in/yaml/v3"
)

// maxFaults bounds the report on a file that is not a config at all.
const maxFaults = 500

// faults collects all that is wrong with a file. The decoder goes on past a value that it cannot read, and
// leaves that field empty. A later check may then complain of the empty field, so such complaints are left out.
type faults struct {
	found []fault
	// unread has the paths of the values that could not be read, or that were given under a wrong key.
	unread []string
	// unchecked has the values that are unknown for lack of a secret. Their paths are in unread too.
	unchecked []*Error
	// overflow is set once the file has expanded too far. Nothing that was read after that can be trusted.
	overflow error
}

type fault struct {
	*Error
	// node is the same for all the places that share a value through an anchor.
	node *yaml.Node
	// checked is set for a complaint about values that were read, and section is the mapping that has them.
	checked bool
	section string
}

// add records each *Error that err joins, with the other fields of a fault.
func (f *faults) add(err error, with fault) {
	for _, each := range leaves(err) {
		with.Error, _ = errors.AsType[*Error](each)
		switch {
		case with.unchecked:
			f.unchecked = append(f.unchecked, with.Error)
		case len(f.unchecked) > 0 && f.followsFromUnread(with):
			// The complaint only follows from an unknown value. Recording all such complaints could reach maxFaults in a valid config.
		case len(f.found) < maxFaults:
			f.found = append(f.found, with)
		}
	}
}

// isEmpty reports whether every value so far was read and accepted.
func (f *faults) isEmpty() bool { return len(f.found) == 0 && len(f.unchecked) == 0 }

// leaves undoes errors.Join.
func leaves(err error) (all []error) {
	if err == nil {
		return nil
	}
	joined, isJoined := err.(interface{ Unwrap() []error })
	if !isJoined {
		return []error{err}
	}
	for _, each := range joined.Unwrap() {
		all = append(all, leaves(each)...)
	}
	return all
}

// unreadable records why a value could not be read.
func (d *decoder) unreadable(at place, err error) {
	d.faults.add(err, fault{node: at.node})
	d.skip(at)
}

// skip leaves out the complaints that come from having no value at a place.
func (d *decoder) skip(at place) {
	if len(d.faults.found) < maxFaults && !slices.Contains(d.faults.unread, at.path) {
		d.faults.unread = append(d.faults.unread, at.path)
	}
}

// skipIfAbsent is skip for a dotted key that the user meant to give, but gave under another name.
func (d *decoder) skipIfAbsent(section place, keys string) {
	if at := d.descend(section, keys); isNull(at.node) {
		d.skip(at)
	}
}

// refuse records a complaint about a dotted key of a section, or with no key about the section itself.
func (d *decoder) refuse(section place, keys, problem string) {
	at := d.descend(section, keys)
	d.faults.add(d.errorAt(at, problem), fault{node: at.node, checked: true, section: section.path})
}

func isWithin(path, outer string) bool {
	return outer == "" || path == outer || strings.HasPrefix(path, outer+".")
}

// hasUnread reports whether the value at a path is wholly or partly unknown.
func (f *faults) hasUnread(path string) bool {
	return slices.ContainsFunc(f.unread, func(unread string) bool { return isWithin(path, unread) || isWithin(unread, path) })
}

// setBy lists the keys whose defaults a key sets.
var setBy = map[string][]string{"preset": {"progress"}}

// followsFromUnread reports whether a complaint may be only the result of a value that could not be read.
func (f *faults) followsFromUnread(complaint fault) bool {
	return complaint.checked && slices.ContainsFunc(f.unread, complaint.dependsOn)
}

// dependsOn reports whether a complaint is about the value at a path, or names that value's key in its
// text, as a complaint about two keys does: "has no use unless format is debezium".
func (f fault) dependsOn(path string) bool {
	section, key := cutLast(path)
	isAboutItsNestedSection := f.Key == section && section != f.section
	if isWithin(f.Key, path) || isAboutItsNestedSection {
		return true
	}
	// A key of one nested section, such as tls, has no bearing on the checks of another.
	related := section == f.section || isWithin(section, f.section) && isWithin(f.Key, section)
	if !related {
		return false
	}
	words := strings.FieldsFunc(f.Problem, func(char rune) bool { return !unicode.IsLetter(char) && char != '_' && char != '\'' })
	isNamed := func(key string) bool { return slices.Contains(words, key) }
	return isNamed(key) || slices.ContainsFunc(setBy[key], isNamed)
}

func cutLast(path string) (parent, key string) {
	dot := strings.LastIndexByte(path, '.')
	return path[:max(dot, 0)], path[dot+1:]
}

// err joins the faults in the order of their lines, or is nil.
func (f *faults) err() error {
	if f.overflow != nil {
		return f.overflow
	}
	own := slices.DeleteFunc(slices.Clone(f.found), f.followsFromUnread)
	if len(own) == 0 && len(f.unchecked) == 0 {
		own = f.found // A config with a fault is never accepted.
	}
	slices.SortStableFunc(own, func(a, b fault) int { return a.Line - b.Line })
	var all []error
	for i, each := range own {
		if !slices.ContainsFunc(own[:i], each.repeats) {
			all = append(all, each.Error)
		}
	}
	if len(f.found) == maxFaults {
		problem := fmt.Sprintf("relay stopped looking after %d faults; fix these and run it again", maxFaults)
		all = append(all, &Error{File: f.found[0].File, Problem: problem})
	}
	return errors.Join(all...)
}

func (f fault) repeats(earlier fault) bool {
	return f.Line == earlier.Line && f.Problem == earlier.Problem && (f.Key == earlier.Key || f.node != nil && f.node == earlier.node)
}
