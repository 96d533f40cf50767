package relay

import (
	"errors"
	"slices"
	"testing"
)

func TestEachProblemIsPartedFromItsFix(t *testing.T) {
	var report Report
	report.Failed("a", errors.Join(
		errors.New("refused; twice; restart it (RDS: x; Azure: y)"),
		errors.New("no privilege; run `GRANT a; GRANT b` on \"t; u\""),
		errors.New("no txid; run ALTER a; CREATE b"),
		errors.New("It is odd. To fix it, wait"),
		errors.New("EOF")))
	report.Warn("b", "EOF")
	if report.Failed("c", nil) {
		t.Error("no error is a failure")
	}
	want := []Finding{
		{"a", LevelFailure, "refused; twice", "restart it (RDS: x; Azure: y)"},
		{"a", LevelFailure, "no privilege", "run `GRANT a; GRANT b` on \"t; u\""},
		{"a", LevelFailure, "no txid", "run ALTER a; CREATE b"},
		{"a", LevelFailure, "It is odd", "To fix it, wait"},
		{"a", LevelFailure, "EOF", generalFix},
	}
	if got := report.Findings(); !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}

func FuzzSplitFix(f *testing.F) {
	for _, seed := range []string{"a; b", "a (b; c). To d", "run `A; B`", "a server's words; "} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if problem, fix := splitFix(text); !slices.Contains([]string{problem + fix, problem + "; " + fix, problem + ". " + fix}, text) {
			t.Errorf("%q became %q and %q", text, problem, fix)
		}
	})
}
