package sinktest

import (
	"os"
	"strings"
	"testing"
)

func TestManualShowsTheTestedExampleAndEveryRule(t *testing.T) {
	read := func(path string) string {
		text, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		return string(text)
	}
	manual := read("../../docs/guides/writing-a-sink.md")
	for _, path := range []string{"internal/jsonlines/sink.go", "internal/jsonlines/sink_test.go"} {
		if !strings.Contains(manual, "```go\n"+read(path)+"```\n") {
			t.Errorf("the manual does not show %s as it is now", path)
		}
	}
	for _, rule := range rules {
		if !strings.Contains(manual, "| `"+rule.name+"` | "+rule.statement+" |") {
			t.Errorf("the manual does not list the rule %s: %s", rule.name, rule.statement)
		}
	}
}
