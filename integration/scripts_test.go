package integration

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

var update = flag.Bool("update", false, "rewrite the golden files, and those that a script's cmp finds different")

// TestScripts runs each file of testdata/scripts with the real binary and an
// empty database of its own, at $DATABASE_URL. docs/internals/contributing.md lists the commands.
func TestScripts(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir:                "testdata/scripts",
		UpdateScripts:      *update,
		RequireUniqueNames: true,
		Setup:              setUpScript,
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"relay":   scriptCommand(0, "relay ARGUMENT...", (*script).relay),
			"exits":   scriptCommand(2, "exits STATUS relay ARGUMENT...", (*script).exits),
			"await":   scriptCommand(2, "await PATTERN COMMAND ARGUMENT...", (*script).await),
			"sql":     scriptCommand(1, "sql STATEMENTS", (*script).sql),
			"insert":  scriptCommand(1, "insert EVENT...", (*script).insert),
			"topic":   scriptCommand(1, "topic VARIABLE [SETTING=VALUE...]", (*script).topic),
			"consume": scriptCommand(1, "consume TOPIC", (*script).consume),
			"queue":   scriptCommand(2, "queue VARIABLE fifo|standard", (*script).queue),
			"capture": scriptCommand(2, "capture VARIABLE PATTERN", (*script).capture),
			"restore": scriptCommand(1, "restore FILE", (*script).restore),
			"record":  scriptCommand(1, "record ARGUMENT...", (*script).record),
			"replace": scriptCommand(2, "replace PATTERN TEXT", (*script).replace),
		},
	})
}

// script is what the commands of one script share.
type script struct {
	*testscript.TestScript
	t        testing.TB
	database *testbed.Database
}

type scriptKey struct{}

func setUpScript(env *testscript.Env) error {
	t := env.T().(testing.TB)
	database := testbed.NewDatabase(t, testbed.SharedPostgres(t))
	env.Values[scriptKey{}] = &script{t: t, database: database}
	env.Setenv("DATABASE_URL", database.URL)
	env.Setenv("DATABASE", database.Name)
	env.Setenv("POSTGRES", testbed.Loopback(database.Server.Port))
	env.Setenv("PATH", filepath.Dir(binary)+string(os.PathListSeparator)+env.Getenv("PATH"))
	// A script starts with an empty environment, and these keep it from reaching AWS.
	for _, variable := range os.Environ() {
		if strings.HasPrefix(variable, "AWS_") {
			env.Vars = append(env.Vars, variable)
		}
	}
	return nil
}

func scriptCommand(leastArguments int, usage string, run func(*script, []string)) func(*testscript.TestScript, bool, []string) {
	return func(ts *testscript.TestScript, negated bool, arguments []string) {
		if negated || len(arguments) < leastArguments {
			ts.Fatalf("usage: %s", usage)
		}
		s := ts.Value(scriptKey{}).(*script)
		s.TestScript = ts
		run(s, arguments)
	}
}

func (s *script) relay(arguments []string) {
	s.exits(append([]string{"0", "relay"}, arguments...))
}

func (s *script) exits(arguments []string) {
	if got := strconv.Itoa(s.status(arguments[1:])); got != arguments[0] {
		s.Fatalf("exit status %s, want %s", got, arguments[0])
	}
}

func (s *script) status(command []string) int {
	err := s.Exec(command[0], command[1:]...)
	if exited, failed := errors.AsType[*exec.ExitError](err); failed {
		return exited.ExitCode()
	}
	s.Check(err)
	return 0
}

// await repeats sql, consume or a program until its output matches.
func (s *script) await(arguments []string) {
	pattern, command := s.pattern(arguments[0]), arguments[1:]
	var output string
	s.Check(testkit.Until(func() error {
		switch command[0] {
		case "sql":
			output = s.query(command[1])
		case "consume":
			output = s.records(command[1])
		default:
			s.status(command)
			output = s.ReadFile("stdout")
		}
		if !pattern.MatchString(output) {
			return fmt.Errorf("gave up waiting for %s in:\n%s", pattern, output)
		}
		return nil
	}))
	s.print(output)
}

func (s *script) pattern(text string) *regexp.Regexp {
	pattern, err := regexp.Compile("(?m)" + text)
	s.Check(err)
	return pattern
}

// print makes text the standard output that the next lines test.
func (s *script) print(text string) {
	_, err := fmt.Fprint(s.Stdout(), text)
	s.Check(err)
}

func (s *script) capture(arguments []string) {
	match := s.pattern(arguments[1]).FindStringSubmatch(s.ReadFile("stdout"))
	if match == nil {
		s.Fatalf("no match for %s in stdout", arguments[1])
	}
	s.Setenv(arguments[0], match[len(match)-1])
}

func (s *script) replace(arguments []string) {
	s.print(s.pattern(arguments[0]).ReplaceAllString(s.ReadFile("stdout"), arguments[1]))
}
