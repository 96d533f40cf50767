package config

import (
	"bytes"
	"regexp"
)

// pastedText lists what copying from a web page or a chat leaves in a file, and the YAML parser refuses without naming it.
var pastedText = []struct {
	pattern *regexp.Regexp
	problem string
}{
	{regexp.MustCompile("^(```|~~~)"), "this line is a Markdown code fence; remove it, and the one at the end"},
	{regexp.MustCompile(`^ *\t\s*[^\s#]`), "this line is indented with a tab; indent with spaces"},
	{regexp.MustCompile(`^ *(-|[\w.-]+:)?[\x{A0}\x{202F}\x{3000}]`), "this line has a no-break or wide space, which looks like a plain one; type the spaces again"},
}

// pastedTextError names such a cause of a syntax error, or is nil. The parser's line may be a little off.
func pastedTextError(file string, data []byte, reported int) error {
	const slack = 2
	number := 0
	for line := range bytes.Lines(data) {
		number++
		for _, known := range pastedText {
			if number >= reported-slack && number <= reported+slack && known.pattern.Match(line) {
				return &Error{File: file, Line: number, Problem: "not valid YAML: " + known.problem}
			}
		}
	}
	return nil
}
