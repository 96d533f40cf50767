// Package manual runs the tutorial and the framework guides as they are printed.
//
// A page is a list of fenced blocks:
//   - A block whose first line is a comment with a path, like "# relay.yaml", is written to that file.
//     "# Append to PATH" adds to a file.
//   - An sh block is run. All of a page's blocks run in one bash, which stops at the first failure.
//   - A text block is the whole output of the block before it. "…" stands for any text within a line,
//     and a line of only "…" for any number of lines.
//   - A block that follows "<!-- not run: REASON -->" is left out.
//
// Any other block is an error, so that no code on these pages goes untested by accident.
package manual

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/relay/relay/internal/testkit"
)

// step is a block to write or to run.
type step struct {
	text string
	// path is empty for shell commands.
	path    string
	appends bool
	skipped bool
	// output is empty if the page shows none.
	output string
}

var (
	fencedBlock = regexp.MustCompile("(?ms)^(<!-- not run: [^\n]+ -->\n)?```(\\w*)\n(.*?)^```$")
	pathComment = regexp.MustCompile(`^(?:#|//|--|<!--) (Append to )?([\w/.-]+\.\w+)(?: -->)?\n`)
)

func parsePage(page string) (steps []step, _ error) {
	blocks := fencedBlock.FindAllStringSubmatch(page, -1)
	if strings.Count(page, "```") != 2*len(blocks) {
		return nil, errors.New("a fence is indented or not closed")
	}
	for _, block := range blocks {
		skipped, language, text := block[1] != "", block[2], block[3]
		file := pathComment.FindStringSubmatch(text)
		switch {
		case language == "text" && len(steps) > 0 && steps[len(steps)-1].output == "":
			steps[len(steps)-1].output = text
		case skipped || language == "sh":
			steps = append(steps, step{text: text, skipped: skipped})
		case file != nil:
			steps = append(steps, step{text: text, path: file[2], appends: file[1] != ""})
		default:
			return nil, fmt.Errorf("this block is not a file, a command or a command's output:\n%s", text)
		}
	}
	return steps, nil
}

// readPage takes a path under docs/, and pairs of texts to replace.
func readPage(t *testing.T, name string, replacements ...string) []step {
	page := string(testkit.Must(os.ReadFile(filepath.Join("../../docs", name)))(t))
	return testkit.Must(parsePage(strings.NewReplacer(replacements...).Replace(page)))(t)
}

// matches reports whether a command printed what the page shows. It allows further warnings, which relay logs on a slow machine.
func matches(shown, printed string) bool {
	const warnings = `(?:time=\S+ level=WARN .*\n)*`
	var pattern strings.Builder
	for line := range strings.Lines(shown) {
		if line == "…\n" {
			pattern.WriteString(`(?:.*\n)*`)
		} else {
			pattern.WriteString(warnings + strings.ReplaceAll(regexp.QuoteMeta(line), "…", ".*"))
		}
	}
	return regexp.MustCompile(`\A` + pattern.String() + warnings + `\z`).MatchString(printed)
}

func TestOutputMustMatchInFull(t *testing.T) {
	for _, c := range []struct {
		shown, printed string
		want           bool
	}{
		{"a … c\n", "a b c\n", true},
		{"…\nb\n", "b\n", true},
		{"…\nc\n", "a\nb\nc\n", true},
		{"a\n", "time=1 level=WARN slow\na\n", true},
		{"a\n", "time=1 level=ERROR broken\na\n", false},
		{"a … c\n", "a b\nb c\n", false},
		{"a\nc\n", "a\nb\nc\n", false},
		{"a\n", "a\nb\n", false},
		{"a.\n", "ab\n", false},
	} {
		if got := matches(c.shown, c.printed); got != c.want {
			t.Errorf("matches(%q, %q) = %v", c.shown, c.printed, got)
		}
	}
}

func TestBlocksThatWouldNotRunAreRefused(t *testing.T) {
	for _, page := range []string{"```python\nprint()\n```\n", "```text\noutput\n```\n", "1. Run\n   ```sh\n   true\n   ```\n"} {
		if _, err := parsePage(page); err == nil {
			t.Errorf("accepted %q", page)
		}
	}
}
