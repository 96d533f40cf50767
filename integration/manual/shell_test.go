package manual

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

// pythonPackages are the versions with which the pages run. The pages name these versions too.
var pythonPackages = []string{
	"alembic==1.20.1", "confluent-kafka==2.16.2", "dj-database-url==3.0.1", "django==5.2.20",
	"psycopg[binary]==3.3.11", "pytest==9.2.0", "sqlalchemy==2.1.10",
}

// shell is a reader's terminal: an empty folder, with relay on the PATH.
type shell struct {
	t    *testing.T
	dir  string
	path []string
	// variables are "NAME=value". Nothing else of the developer's environment reaches a page, except HOME and JAVA_HOME.
	variables []string
}

func newShell(t *testing.T, variables ...string) *shell {
	testkit.Check(t, testbed.Require("bash", "psql"))
	variables = append(variables, "HOME="+os.Getenv("HOME"), "JAVA_HOME="+os.Getenv("JAVA_HOME"), "LC_ALL=C",
		"PSQLRC="+os.DevNull, "TMPDIR="+t.TempDir())
	return &shell{t: t, dir: t.TempDir(), path: []string{testkit.Must(buildPrograms())(t), os.Getenv("PATH")}, variables: variables}
}

// withPython activates the cached virtual environment. A page's `pip install` finds only the cached wheels.
func (s *shell) withPython() *shell {
	python := testkit.Must(testbed.InstallPython(pythonPackages...))(s.t)
	s.path = slices.Insert(s.path, 0, python.Bin)
	s.variables = append(s.variables, "PIP_NO_INDEX=1", "PIP_FIND_LINKS="+python.Wheels, "PIP_DISABLE_PIP_VERSION_CHECK=1")
	return s
}

// script writes the output of each step to a file in outputs, named by the step's index.
func script(steps []step, outputs string) string {
	var text strings.Builder
	text.WriteString("set -euo pipefail\n")
	for i, each := range steps {
		if each.skipped {
			continue
		}
		commands := each.text
		if each.path != "" {
			redirect := ">"
			if each.appends {
				redirect = ">>"
			}
			commands = fmt.Sprintf("mkdir -p %s\ncat %s%s <<'END_OF_BLOCK'\n%sEND_OF_BLOCK\n", filepath.Dir(each.path), redirect, each.path, each.text)
		}
		fmt.Fprintf(&text, "{\n%s} >'%s/%d' 2>&1\n", commands, outputs, i)
	}
	return text.String()
}

// run follows a page to its end, and returns all that its commands printed.
func (s *shell) run(steps []step) string {
	outputs := s.t.TempDir()
	ctx, cancel := context.WithTimeout(s.t.Context(), 5*testkit.Patience)
	defer cancel()
	bash := exec.CommandContext(ctx, "bash", "-c", script(steps, outputs))
	bash.Dir = s.dir
	bash.Env = slices.Concat(s.variables, []string{"PATH=" + strings.Join(s.path, ":")})
	bash.Stderr = os.Stderr
	// A page that fails can leave a background job. The process group lets the test end it.
	bash.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	testkit.Check(s.t, bash.Start())
	failure := bash.Wait()
	if failure != nil {
		_ = syscall.Kill(-bash.Process.Pid, syscall.SIGKILL)
	}

	var transcript, all strings.Builder
	for i, each := range steps {
		printed, err := os.ReadFile(filepath.Join(outputs, strconv.Itoa(i)))
		if err != nil || each.path != "" && len(printed) == 0 {
			continue
		}
		all.Write(printed)
		fmt.Fprintf(&transcript, "$ %s%s", each.text, printed)
		if each.output != "" && !matches(each.output, string(printed)) {
			s.t.Errorf("%s\nprinted:\n%s\nbut the page shows:\n%s", each.text, printed, each.output)
		}
	}
	s.t.Log("\n" + transcript.String())
	if failure != nil {
		s.t.Fatalf("the last command above failed: %v", failure)
	}
	return all.String()
}
