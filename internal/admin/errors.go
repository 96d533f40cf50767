package admin

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// ErrNoHistory is for a source that keeps nothing of what it has delivered.
var ErrNoHistory = errors.New("this source keeps no history that relay can read again; " +
	"that takes `progress: cursor`, the WAL, DynamoDB, or a custom source with the feature History")

// UsageError is a request that is wrong in itself, such as one for an unknown route. Trying it again cannot help.
type UsageError struct{ error }

// Usagef returns a UsageError whose text is formatted as by fmt.Errorf.
func Usagef(format string, arguments ...any) error {
	return UsageError{fmt.Errorf(format, arguments...)}
}

// failureList collects the failures of several pipelines or sinks. Each line of a failure's text is one problem.
type failureList struct {
	causes []error
	// lines has each problem once, and names has the pipelines or sinks that have it.
	lines []string
	names map[string][]string
}

// add ignores a nil error. The name may be empty.
func (f *failureList) add(name string, err error) {
	if err == nil {
		return
	}
	if f.names == nil {
		f.names = map[string][]string{}
	}
	f.causes = append(f.causes, err)
	for line := range strings.SplitSeq(err.Error(), "\n") {
		if !slices.Contains(f.lines, line) {
			f.lines = append(f.lines, line)
		}
		if name != "" && !slices.Contains(f.names[line], name) {
			f.names[line] = append(f.names[line], name)
		}
	}
}

// err returns the list, or nil if it is empty.
func (f *failureList) err() error {
	if len(f.causes) == 0 {
		return nil
	}
	return f
}

// Error gives a problem that several share one line, with all their names.
func (f *failureList) Error() string {
	lines := slices.Clone(f.lines)
	for i, line := range lines {
		if names := f.names[line]; len(names) > 0 {
			lines[i] = strings.Join(names, ", ") + ": " + line
		}
	}
	return strings.Join(lines, "\n")
}

func (f *failureList) Unwrap() []error { return f.causes }
