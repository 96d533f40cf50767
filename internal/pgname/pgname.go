// Package pgname reads Postgres names in the same way for the daemon and the libraries.
package pgname

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"unicode"
)

const (
	namePart          = `("(?:[^"]|"")+"|[^".]+)`
	maxIdentifierSize = 63
)

var namePattern = regexp.MustCompile(`^(?:` + namePart + `\.)?` + namePart + `$`)

// Name is a table's name, after its schema if it has one.
type Name []string

// Sanitize quotes the name for use in a statement, as pgx does. This package does not import pgx, since package cli uses it.
func (n Name) Sanitize() string {
	quoted := make([]string, len(n))
	for i, part := range n {
		quoted[i] = `"` + strings.ReplaceAll(part, `"`, `""`) + `"`
	}
	return strings.Join(quoted, ".")
}

// Parse reads "table" or "schema.table". A part that holds a dot goes in double quotes.
func Parse(text string) (Name, error) {
	match := namePattern.FindStringSubmatch(text)
	if match == nil {
		return nil, fmt.Errorf("%q is not a table's name; write it as outbox or schema.outbox", text)
	}
	// The name is written into dollar-quoted scripts and string literals.
	if strings.ContainsAny(text, `$\`) || strings.ContainsFunc(text, unicode.IsControl) {
		return nil, errors.New("relay cannot use a name with a dollar sign, a backslash or a control character; rename the table")
	}
	var name Name
	for _, part := range match[1:] {
		part = Unquote(part)
		if len(part) > maxIdentifierSize {
			return nil, fmt.Errorf("%q is too long; Postgres allows %d bytes", part, maxIdentifierSize)
		}
		if part != "" {
			name = append(name, part)
		}
	}
	return name, nil
}

// Unquote takes the double quotes off a name and undoes the doubled ones inside. A bare name stays as it is.
func Unquote(name string) string {
	quoted, ok := strings.CutPrefix(name, `"`)
	if !ok {
		return name
	}
	return strings.ReplaceAll(strings.TrimSuffix(quoted, `"`), `""`, `"`)
}
