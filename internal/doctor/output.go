package doctor

import (
	"fmt"
	"strings"

	"github.com/relay/relay/internal/exam"
	"github.com/relay/relay/internal/term"
)

// Result is the stable form of the findings.
type Result struct {
	Findings []Entry `json:"findings"`
	Passed   int     `json:"passed"`
	Skipped  int     `json:"skipped"`
	Warnings int     `json:"warnings"`
	Failures int     `json:"failures"`
}

// Entry is a finding with its subject.
type Entry struct {
	Kind string `json:"kind"`
	Name string `json:"name"`
	exam.Finding
}

// Sum lists and counts the subjects' findings.
func Sum(subjects []*Subject) Result {
	result, counts := Result{Findings: []Entry{}}, map[exam.Level]int{}
	for _, subject := range subjects {
		for _, finding := range subject.Findings {
			result.Findings = append(result.Findings, Entry{subject.Kind, subject.Name, finding})
			counts[finding.Level]++
		}
	}
	result.Passed, result.Skipped, result.Warnings, result.Failures = counts[exam.OK], counts[exam.Skipped], counts[exam.Warning], counts[exam.Failure]
	return result
}

var marks = map[exam.Level]term.Cell{
	exam.OK:      {Text: "ok", Style: term.Good},
	exam.Skipped: {Text: "skip", Style: term.Faint},
	exam.Warning: {Text: "WARN", Style: term.Warning},
	exam.Failure: {Text: "FAIL", Style: term.Bad},
}

// Text has a heading for each subject, and a line for each finding and each cure. A fault that several subjects share is spelled out once.
func (r Result) Text(screen term.Screen) string {
	var rows [][]term.Cell
	var heading string
	firstWith := map[exam.Finding]string{}
	for _, entry := range r.Findings {
		if next := strings.TrimSpace(entry.Kind + " " + entry.Name); next != heading {
			heading = next
			rows = append(rows, nil, term.Cells(term.Heading, heading))
		}
		if first, repeated := firstWith[entry.Finding]; repeated {
			entry.Message, entry.Cure = "the same as for "+first, ""
		} else if entry.Cure != "" {
			firstWith[entry.Finding] = heading
		}
		rows = append(rows, []term.Cell{{}, marks[entry.Level], {Text: entry.Check}, {Text: entry.Message}})
		if entry.Cure != "" {
			rows = append(rows, []term.Cell{{}, {}, {}, {Text: "fix: " + entry.Cure, Style: term.Heading}})
		}
	}
	total := term.Cell{Text: fmt.Sprintf("%d passed, %d skipped, %s, %s", r.Passed, r.Skipped, count(r.Warnings, "warning"), count(r.Failures, "failure")), Style: term.Good}
	if r.Failures > 0 {
		total.Style = term.Bad
	} else if r.Warnings > 0 {
		total.Style = term.Warning
	}
	return screen.Table(append(rows, nil, []term.Cell{total})[1:])
}

func count(number int, noun string) string {
	if number == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", number, noun)
}
