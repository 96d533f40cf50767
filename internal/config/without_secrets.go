package config

import (
	"os"
	"slices"
)

// missingError is for a variable that is not set, or a file that does not exist.
type missingError struct{ cause, fix string }

func (e *missingError) Error() string { return e.cause + "; " + e.fix }

// PartialCheck is the result of checking a config whose secrets may be missing.
type PartialCheck struct {
	Routes []string
	// Unchecked has an entry for each value that needs a missing variable or file, in the order of their lines.
	Unchecked []*Error
}

// CheckWithoutSecrets is like Load, but takes a value as unknown if its variable is not set or its file does not exist.
// It leaves out the checks that depend on an unknown value.
func CheckWithoutSecrets(path string, adapters Adapters, unreadableFix string) (PartialCheck, error) {
	data, err := readConfig(path, unreadableFix)
	if err != nil {
		return PartialCheck{}, err
	}
	// CI services give a job an empty variable in place of a secret that it may not read.
	lookup := func(name string) (string, bool) {
		value := os.Getenv(name)
		return value, value != ""
	}
	d := &decoder{file: path, adapters: adapters, variables: variables{lookup: lookup}, withoutSecrets: true}
	root, err := d.parse(data)
	if err != nil {
		return PartialCheck{}, err
	}
	if _, err := d.config(root); err != nil {
		return PartialCheck{}, err
	}
	var result PartialCheck
	result.Routes, _ = Names(data)
	seen := map[Error]bool{}
	for _, each := range d.faults.unchecked {
		if !seen[*each] {
			seen[*each] = true
			result.Unchecked = append(result.Unchecked, each)
		}
	}
	slices.SortStableFunc(result.Unchecked, func(a, b *Error) int { return a.Line - b.Line })
	return result, nil
}
