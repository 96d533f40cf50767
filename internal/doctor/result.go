package doctor

import "github.com/relay/relay"

// Subject is one thing that was checked.
type Subject struct {
	// Kind is config, source, route, sink or target.
	Kind string
	// Name is a pipeline's, or "pipeline/name".
	Name     string
	Findings []relay.Finding
}

// Result lists and counts the findings. Scripts rely on its JSON.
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

// Summarize keeps the subjects' order.
func Summarize(subjects []*Subject) Result {
	entries := []Entry{}
	counts := map[relay.Level]int{}
	for _, subject := range subjects {
		for _, finding := range subject.Findings {
			entries = append(entries, Entry{Kind: subject.Kind, Name: subject.Name, Finding: finding})
			counts[finding.Level]++
		}
	}
	return Result{
		Findings: entries,
		Passed:   counts[relay.LevelOK],
		Skipped:  counts[relay.LevelSkipped],
		Warnings: counts[relay.LevelWarning],
		Failures: counts[relay.LevelFailure],
	}
}
