package helm

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/relay/relay/internal/testkit"
)

// printed returns the first code block of the guide that contains the text.
func printed(t *testing.T, text string) string {
	t.Helper()
	guide := testkit.Must(os.ReadFile("../../docs/guides/kubernetes.md"))(t)
	for _, match := range regexp.MustCompile("(?ms)^```\\w+\n(.*?)^```$").FindAllStringSubmatch(string(guide), -1) {
		if strings.Contains(match[1], text) {
			return match[1]
		}
	}
	t.Fatalf("no code block of the guide contains %q", text)
	return ""
}
