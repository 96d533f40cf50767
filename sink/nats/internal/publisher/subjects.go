package publisher

import (
	"regexp"
	"strconv"
	"strings"

	"github.com/nats-io/nats.go/jetstream"
)

// overlap reports whether some subject matches both a and b. Either may have wildcards.
func overlap(a, b string) bool {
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

// storedSubject applies a stream's subject transform, since consumers' filters see its result.
// From the first function other than wildcard on, the result is ">", which every filter matches.
func storedSubject(subject string, transform *jetstream.SubjectTransformConfig) string {
	if transform == nil || transform.Destination == "" {
		return subject
	}
	source := transform.Source
	if source == "" {
		source = ">"
	}
	if !overlap(source, subject) {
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
