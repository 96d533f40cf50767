package reference

import (
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/diff"
	"github.com/spf13/cobra"

	"github.com/relay/relay/cli"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/internal/testkit/released"
	"github.com/relay/relay/sink/kafka"
	"github.com/relay/relay/sink/sqs"
	"github.com/relay/relay/sink/stdout"
	"github.com/relay/relay/source/postgres"
)

var update = flag.Bool("update", false, "rewrite docs/reference, and add to the list of released names")

// commands has the adapters on which some flags and examples depend.
func commands() *cobra.Command {
	return cli.NewCommand(
		cli.Source("postgres-poll", postgres.NewPoll), cli.Sink("stdout", stdout.New), cli.Sink("kafka", kafka.New), cli.Sink("sqs", sqs.New))
}

// TestReferencesAreCurrent is also the generator.
func TestReferencesAreCurrent(t *testing.T) {
	files, err := Files(commands())
	if err != nil {
		t.Error(err)
	}
	for name, text := range files {
		path := filepath.Join("..", "..", name)
		if *update {
			if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		if stored, _ := os.ReadFile(path); string(stored) != text {
			t.Errorf("%s is stale; run `make docs`\n%s", name, diff.Diff("stored", stored, "generated", []byte(text)))
		}
	}
}

// manual returns the pages that are written for users.
func manual(t *testing.T) (pages []string) {
	for _, pattern := range []string{"README.md", "docs/*.md", "docs/concepts/*.md", "docs/guides/*.md", "docs/reference/*.md"} {
		for _, path := range testkit.Must(filepath.Glob("../../" + pattern))(t) {
			pages = append(pages, string(testkit.Must(os.ReadFile(path))(t)))
		}
	}
	return pages
}

// TestReleasedNamesStay never takes a name off the list, even with -update.
func TestReleasedNamesStay(t *testing.T) {
	path := released.Path("names.txt")
	promised := strings.Split(strings.TrimSpace(string(testkit.Must(os.ReadFile(path))(t))), "\n")
	present := testkit.Must(Names(commands(), manual(t)))(t)
	for _, name := range promised {
		if !slices.Contains(present, name) {
			t.Errorf("this was released, and has gone or changed: %s", name)
		}
	}
	for _, name := range present {
		if strings.Contains(name, "/internal/") {
			t.Errorf("this shows a type that users cannot import: %s", name)
		}
		if !slices.Contains(promised, name) && !*update {
			t.Errorf("this is new; if it is to stay for good, run `make docs`: %s", name)
		}
	}
	if *update && !t.Failed() {
		testkit.Check(t, os.WriteFile(path, []byte(strings.Join(present, "\n")+"\n"), 0o644))
	}
}

func TestDaemonLinksNoGeneratorOrTestCode(t *testing.T) {
	linked, err := exec.Command("go", "list", "-deps", daemonPath).Output()
	if err != nil {
		t.Fatal(err)
	}
	if found := regexp.MustCompile(`(?m)^(testing|go/types|golang.org/x/tools/.*|.*/relay/(integration|internal/testkit).*)$`).FindAll(linked, -1); found != nil {
		t.Errorf("it links %s", found)
	}
}
