package doctor

import (
	"fmt"
	"strings"

	"github.com/relay/relay"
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
	relay.Finding
}

// Sum lists and counts the subjects' findings.
func Sum(subjects []*Subject) Result {
	result, counts := Result{Findings: []Entry{}}, map[relay.Level]int{}
	for _, subject := range subjects {
		for _, finding := range subject.Findings {
			result.Findings = append(result.Findings, Entry{subject.Kind, subject.Name, finding})
			counts[finding.Level]++
		}
	}
	result.Passed, result.Skipped, result.Warnings, result.Failures = counts[relay.LevelOK], counts[relay.LevelSkipped], counts[relay.LevelWarning], counts[relay.LevelFailure]
	return result
}

var marks = map[relay.Level]term.Cell{
	relay.LevelOK:      {Text: "ok", Style: term.Good},
	relay.LevelSkipped: {Text: "skip", Style: term.Faint},
	relay.LevelWarning: {Text: "WARN", Style: term.Warning},
	relay.LevelFailure: {Text: "FAIL", Style: term.Bad},
}

// Text has a heading for each subject, and a line for each finding and each cure. A fault that several subjects share is spelled out once.
func (r Result) Text(screen term.Screen) string {
	var rows [][]term.Cell
	var heading string
	firstWith := map[relay.Finding]string{}
	for _, entry := range r.Findings {
		if next := strings.TrimSpace(entry.Kind + " " + entry.Name); next != heading {
			heading = next
			rows = append(rows, nil, term.Cells(term.Heading, heading))
		}
		if first, repeated := firstWith[entry.Finding]; repeated {
			entry.Message, entry.Fix = "the same as for "+first, ""
		} else if entry.Fix != "" {
			firstWith[entry.Finding] = heading
		}
		rows = append(rows, []term.Cell{{}, marks[entry.Level], {Text: entry.Check}, {Text: entry.Message}})
		if entry.Fix != "" {
			rows = append(rows, []term.Cell{{}, {}, {}, {Text: "fix: " + entry.Fix, Style: term.Heading}})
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
