package cli

import (
	"fmt"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/doctor"
	"github.com/relay/relay/internal/term"
)

func TestTextIsColouredOnlyOnAScreenAndKeepsAServersWordsText(t *testing.T) {
	var report relay.Report
	report.Pass("connection", "fine")
	report.Fail("topic", "no \x1b[2J; make it")
	result := doctor.Summarize([]*doctor.Subject{{Kind: "target", Name: "app/0", Findings: report.Findings()}})
	want := `target app/0
  ok    connection  fine
  FAIL  topic       no \x1b[2J
                    fix: make it

1 passed, 0 skipped, 0 warnings, 1 failure`
	if got := doctorText(term.Screen{}, result); got != want {
		t.Errorf("got\n%s", got)
	}
	if got := doctorText(term.Screen{Colour: true}, result); !strings.Contains(got, "\x1b[31mFAIL\x1b[0m  topic") || strings.Contains(got, "\x1b[2J") {
		t.Errorf("got %q", got)
	}
}

func TestSummaryHasEachKindOfProblemOnce(t *testing.T) {
	var subjects []*doctor.Subject
	for i := range 50 {
		name := fmt.Sprintf("p%d/s", i)
		var report relay.Report
		report.Pass("connection", "fine")
		if i%20 == 1 {
			report.Warn("paused", "it is paused; run `relay resume %s`", name)
		}
		if i == 7 {
			report.Fail("history", "p7/s2 and p7/s have a gap; reset p7/s")
		}
		subjects = append(subjects, &doctor.Subject{Kind: "route", Name: name, Findings: report.Findings()})
	}
	want := `route p7/s
  FAIL  history  p7/s2 and p7/s have a gap
                 fix: reset p7/s

3 routes: p1/s, p21/s, p41/s
  WARN  paused   it is paused
                 fix: run ` + "`relay resume ROUTE`" + `

50 passed, 0 skipped, 3 warnings, 1 failure`
	if got := doctorSummary(term.Screen{}, doctor.Summarize(subjects)); got != want {
		t.Errorf("got\n%s", got)
	}
}
