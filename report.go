package relay

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"sync"
	"unicode"
)

// Level says how a check went.
type Level string

// A LevelFailure keeps events from being delivered, and a LevelWarning may one day do so, or weakens a guarantee.
const (
	LevelOK      Level = "ok"
	LevelSkipped Level = "skipped"
	LevelWarning Level = "warning"
	LevelFailure Level = "failure"
)

// Checks that the engine knows.
const (
	// A source that fails CheckConnection, CheckState or CheckTableLock has its routes skipped, since they would fail in the same way.
	CheckConnection = "connection"
	CheckState      = "state"
	CheckTableLock  = "table_lock"
	// CheckHistory is the check that finds a gap.
	CheckHistory = "history"
)

// Finding is the result of a check. A check may have several.
type Finding struct {
	// Check is a word in snake_case on which scripts may rely.
	Check   string `json:"check"`
	Level   Level  `json:"level"`
	Message string `json:"message"`
	// Fix is set for every warning and failure.
	Fix string `json:"cure"`
}

// Report collects the findings of `relay doctor` on one source, route or sink. Any goroutine may add to it.
type Report struct {
	mutex    sync.Mutex
	findings []Finding
	// causes has the error behind each finding that Failed has added.
	causes map[Finding]error
}

// Cause returns the error that Failed made a finding from, or nil for any other finding.
func (r *Report) Cause(finding Finding) error {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return r.causes[finding]
}

// Findings are in the order in which they were added.
func (r *Report) Findings() []Finding {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return slices.Clone(r.findings)
}

// add takes the finding's cause, which may be nil. It drops a finding whose message the report already has.
func (r *Report) add(finding Finding, cause error) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.causes == nil {
		r.causes = map[Finding]error{}
	}
	if !slices.ContainsFunc(r.findings, func(known Finding) bool { return known.Message == finding.Message }) {
		r.findings = append(r.findings, finding)
		r.causes[finding] = cause
	}
}

// Pass says what was found to be in order.
func (r *Report) Pass(check, format string, arguments ...any) {
	r.add(Finding{Check: check, Level: LevelOK, Message: fmt.Sprintf(format, arguments...)}, nil)
}

// Skip says what could not be checked, and why.
func (r *Report) Skip(check, format string, arguments ...any) {
	r.add(Finding{Check: check, Level: LevelSkipped, Message: fmt.Sprintf(format, arguments...)}, nil)
}

// Warn takes a text in the form of all relay's advice: "problem; fix".
func (r *Report) Warn(check, format string, arguments ...any) {
	r.addLines(check, LevelWarning, fmt.Sprintf(format, arguments...), nil)
}

// Fail takes a text in the form "problem; fix".
func (r *Report) Fail(check, format string, arguments ...any) {
	r.addLines(check, LevelFailure, fmt.Sprintf(format, arguments...), nil)
}

// Failed reports whether there is an error, and if so adds it as a failure.
func (r *Report) Failed(check string, err error) bool {
	if err != nil {
		r.addLines(check, LevelFailure, err.Error(), err)
	}
	return err != nil
}

// Advise adds a warning for each piece of advice, or a pass if there is none.
func (r *Report) Advise(check string, advice []string, otherwise string) {
	for _, text := range advice {
		r.addLines(check, LevelWarning, text, nil)
	}
	if len(advice) == 0 {
		r.Pass(check, "%s", otherwise)
	}
}

// generalFix is for an error that relay only passes on.
const generalFix = "check that the service is up and within reach, and its address, credentials and permissions in the config"

// addLines makes a finding of each line, as errors.Join gives them.
func (r *Report) addLines(check string, level Level, text string, cause error) {
	for line := range strings.Lines(text) {
		if problem, fix := splitFix(strings.TrimSpace(line)); problem != "" {
			r.add(Finding{check, level, problem, cmp.Or(fix, generalFix)}, cause)
		}
	}
}

// splitFix cuts at the last semicolon that is in no bracket, quotation or list of
// SQL statements, or failing that before a sentence like "To fix it, ...".
func splitFix(text string) (problem, fix string) {
	depth, quote := 0, byte(0)
	for i := len(text) - 1; i >= 0; i-- {
		switch char := text[i]; {
		case quote != 0:
			if char == quote {
				quote = 0
			}
		case char == '`' || char == '"':
			quote = char
		case char == ')':
			depth++
		case char == '(':
			depth--
		case depth == 0 && strings.HasPrefix(text[i:], "; ") && i+2 < len(text) && !unicode.IsUpper(rune(text[i+2])):
			return text[:i], text[i+2:]
		}
	}
	if at := strings.LastIndex(text, ". To "); at >= 0 {
		return text[:at], text[at+2:]
	}
	return text, ""
}

// Gap adds a failure for an error that wraps a *GapError.
func (r *Report) Gap(route string, source SourceFeatures, gap error) {
	r.add(Finding{CheckHistory, LevelFailure, gap.Error(), "find the cause, then accept the gap with " + source.GapResets(route, gap)}, nil)
}
