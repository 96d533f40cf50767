package testbed

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// FirstRelease is the commit of the oldest release from which relay can be upgraded.
const FirstRelease = "0df1000c175085195e15d96abc84640c3145c1ee"

// BuildRelease compiles the daemon as it was at a commit, and returns its path.
// The binary is cached. The first call must be made inside a checkout that has the commit.
func BuildRelease(commit string) (string, error) {
	dir, err := installed("relay-"+commit, func(dir string) error {
		root, err := exec.Command("git", "rev-parse", "--show-toplevel").Output()
		if err != nil {
			return fmt.Errorf("this is not a git checkout: %w", err)
		}
		sources := filepath.Join(dir, "sources")
		if err := os.Mkdir(sources, 0o755); err != nil {
			return err
		}
		defer os.RemoveAll(sources)
		archive := filepath.Join(sources, "release.tar")
		if err := runToEnd(exec.Command("git", "-C", strings.TrimSpace(string(root)), "archive", "--output", archive, commit)); err != nil {
			return fmt.Errorf("a shallow clone needs `git fetch --unshallow`: %w", err)
		}
		if err := runToEnd(exec.Command("tar", "-xf", archive, "-C", sources)); err != nil {
			return err
		}
		return runToEnd(exec.Command("go", "build", "-C", sources, "-buildvcs=false", "-o", filepath.Join(dir, "relay"), "./cmd/relay"))
	})
	return filepath.Join(dir, "relay"), err
}
