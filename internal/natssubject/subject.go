// Package natssubject has the rules of NATS subjects. It is not under sink/nats because the
// integration tests compare it with the NATS server's own code.
package natssubject

import (
	"cmp"
	"errors"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/nats-io/nats.go/jetstream"
)

// MaxLength leaves room in the protocol's line of 4,096 bytes, past which the server closes the connection.
const MaxLength = 1024

var errSubject = errors.New("a subject is at most 1,024 bytes of words with one dot between them, has no space, * or >, " +
	"and does not begin with $ or _")

// Check accepts a subject to which an event may be published. It keeps an event from addressing the server's API or another client's inbox.
func Check(subject string) error {
	forbidden := func(char rune) bool {
		return char == '*' || char == '>' || unicode.IsSpace(char) || unicode.IsControl(char)
	}
	switch {
	case len(subject) > MaxLength, !utf8.ValidString(subject), strings.ContainsFunc(subject, forbidden):
		return errSubject
	case slices.Contains(strings.Split(subject, "."), ""), subject[0] == '$', subject[0] == '_':
		return errSubject
	}
	return nil
}

// Overlap reports whether some subject matches both a and b. Either may have wildcards.
func Overlap(a, b string) bool {
	for {
		tokenA, restA, moreA := strings.Cut(a, ".")
		tokenB, restB, moreB := strings.Cut(b, ".")
		switch {
		case tokenA == ">" || tokenB == ">":
			return true
		case tokenA != tokenB && tokenA != "*" && tokenB != "*":
			return false
		case !moreA || !moreB:
			return moreA == moreB
		}
		a, b = restA, restB
	}
}

var wildcardReference = regexp.MustCompile(`^(?:\$(\d+)|\{\{\s*[wW]ildcard\s*\(\s*(\d+)\s*\)\s*\}\})$`)

// Stored applies a stream's subject transform, since consumers' filters see its result.
// From the first function other than wildcard on, the result is ">", which every filter matches.
func Stored(subject string, transform *jetstream.SubjectTransformConfig) string {
	if transform == nil || transform.Destination == "" {
		return subject
	}
	source := cmp.Or(transform.Source, ">")
	if !Overlap(source, subject) {
		return subject
	}
	tokens := strings.Split(subject, ".")
	var wildcards, tail, stored []string
	for i, token := range strings.Split(source, ".") {
		if token == "*" && i < len(tokens) {
			wildcards = append(wildcards, tokens[i])
		}
		if token == ">" && i < len(tokens) {
			tail = tokens[i:]
		}
	}
	for token := range strings.SplitSeq(transform.Destination, ".") {
		number := 0
		if match := wildcardReference.FindStringSubmatch(token); match != nil {
			number, _ = strconv.Atoi(match[1] + match[2]) // One that is too large refers to no wildcard.
		}
		switch {
		case number >= 1 && number <= len(wildcards):
			stored = append(stored, wildcards[number-1])
		case token == ">":
			stored = append(stored, tail...)
		case strings.Contains(token, "{{"):
			return strings.Join(append(stored, ">"), ".")
		default:
			stored = append(stored, token)
		}
	}
	return strings.Join(stored, ".")
}
