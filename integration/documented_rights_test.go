package integration

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/relay/relay/internal/testkit"
)

var (
	grantLine = regexp.MustCompile(`(?m)^((?:GRANT|ALTER ROLE) .*;) *(?:-- (.*))?$`)
	aclTable  = regexp.MustCompile(`(?m)^\| To \| Resource \| Operations \|\n.*\n((?:\|.*\n)+)`)
	codeSpan  = regexp.MustCompile("`([^`]+)`")
)

func manual(t *testing.T, page string) string {
	return string(testkit.Must(os.ReadFile("../docs/" + page))(t))
}

// documentedGrants returns the page's statements about the role that have no comment, or one that begins with a purpose.
func documentedGrants(t *testing.T, page, role string, purposes ...string) (statements string) {
	t.Helper()
	for _, purpose := range append([]string{""}, purposes...) {
		before := statements
		for _, line := range grantLine.FindAllStringSubmatch(manual(t, page), -1) {
			if comment := line[2]; strings.Contains(line[1], role) && strings.HasPrefix(comment, purpose) && (comment == "") == (purpose == "") {
				statements += line[1]
			}
		}
		if statements == before && purpose != "" {
			t.Fatalf("%s has no grant with the comment %q", page, purpose)
		}
	}
	return statements
}

// documentedACLs returns the ACLs that docs/reference/sinks.md lists for exactly this purpose, on the topic and on its name with "-tokens".
func documentedACLs(t *testing.T, purpose, topic string) (all []*kadm.ACLBuilder) {
	t.Helper()
	table := aclTable.FindStringSubmatch(manual(t, "reference/sinks.md"))
	if table == nil {
		t.Fatal("sinks.md has no table of ACLs")
	}
	rows := slices.DeleteFunc(slices.Collect(strings.Lines(table[1])), func(row string) bool { return !strings.HasPrefix(row, "| "+purpose+" |") })
	if len(rows) == 0 {
		t.Fatalf("sinks.md has no ACL to %q", purpose)
	}
	for _, row := range rows {
		cells, acls := strings.Split(row, "|"), kadm.NewACLs().ResourcePatternType(kadm.ACLPatternLiteral)
		switch resource := codeSpan.FindStringSubmatch(cells[2])[1]; resource {
		case "topic":
			acls.Topics(topic)
		case "transactions_topic":
			acls.Topics(topic + "-tokens")
		default:
			acls.TransactionalIDs(resource).ResourcePatternType(kadm.ACLPatternPrefixed)
		}
		var operations []kadm.ACLOperation
		for _, name := range codeSpan.FindAllStringSubmatch(cells[3], -1) {
			operations = append(operations, testkit.Must(kmsg.ParseACLOperation(name[1]))(t))
		}
		all = append(all, acls.Operations(operations...))
	}
	return all
}
