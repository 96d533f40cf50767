package cli

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// namedError is the failure of one pipeline, route or target. Each line of its text is a fault.
type namedError struct {
	name string
	err  error
}

func (e namedError) Error() string { return e.name + ": " + e.err.Error() }
func (e namedError) Unwrap() error { return e.err }

// faultList is several failures, worded so that each fault appears once.
type faultList struct {
	text   string
	causes []error
}

func (f faultList) Error() string   { return f.text }
func (f faultList) Unwrap() []error { return f.causes }

// joinFaults is errors.Join, but a fault that several namedErrors share gets one line with all their names.
func joinFaults(failures ...error) error {
	failures = slices.DeleteFunc(slices.Clone(failures), func(err error) bool { return err == nil })
	if len(failures) == 0 {
		return nil
	}
	var lines []string
	names := map[string][]string{}
	for _, failure := range failures {
		named, isNamed := errors.AsType[namedError](failure)
		if isNamed {
			failure = named.err
		}
		for line := range strings.SplitSeq(failure.Error(), "\n") {
			if _, seen := names[line]; !seen {
				lines, names[line] = append(lines, line), nil
			}
			if isNamed && !slices.Contains(names[line], named.name) {
				names[line] = append(names[line], named.name)
			}
		}
	}
	for i, line := range lines {
		if sharers := names[line]; sharers != nil {
			lines[i] = fmt.Sprintf("%s: %s", strings.Join(sharers, ", "), line)
		}
	}
	return faultList{strings.Join(lines, "\n"), failures}
}
