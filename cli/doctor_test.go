package cli

import (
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
