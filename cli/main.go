// Package cli builds the relay command from a list of adapters. A custom binary is a main that lists its own:
//
//	func main() {
//		cli.Main(
//			cli.Source("postgres-poll", postgres.NewPoll),
//			cli.Sink("my-sink", mysink.New),
//		)
//	}
//
// The binary has all of relay's commands, and links only the client libraries of the adapters that it lists.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/term"
)

const (
	exitFailed = 1
	exitUsage  = 2
	exitGap    = 3
)

// Main runs the command that the process's arguments name. It returns if the command succeeds, and otherwise exits the process.
// It handles SIGTERM, SIGINT and SIGHUP, replaces slog's default logger, and manages Go's memory limit unless GOGC or GOMEMLIMIT is set.
func Main(adapters ...Adapter) {
	limitMemory()
	a := &app{adapters: register(adapters)}
	command, err := a.root().ExecuteContextC(untilSignal())
	if err == nil {
		return
	}
	if !a.started {
		// Cobra lays its suggestions out with blank lines and tabs.
		printError(strings.Join(strings.Fields(err.Error()), " "))
		fmt.Fprintf(os.Stderr, "Usage: %s\nRun `%s --help` for more.\n", usageLine(command), command.CommandPath())
		os.Exit(exitUsage)
	}
	printError(err.Error())
	os.Exit(exitStatus(err))
}

// NewCommand returns the tree of commands that Main would run, for a program that documents them.
func NewCommand(adapters ...Adapter) *cobra.Command {
	a := &app{adapters: register(adapters)}
	return a.root()
}

// printError puts the program's name before each line, except an indented one, which belongs to a list or a table.
func printError(text string) {
	for line := range strings.Lines(text) {
		prefix := "relay: "
		if strings.HasPrefix(line, "  ") {
			prefix = ""
		}
		fmt.Fprintln(os.Stderr, prefix+term.Printable(strings.TrimRight(line, "\n")))
	}
}

func exitStatus(err error) int {
	_, badUsage := errors.AsType[admin.UsageError](err)
	_, badConfig := errors.AsType[*config.Error](err)
	switch {
	case badUsage, badConfig:
		return exitUsage
	case errors.Is(err, relay.ErrGap):
		return exitGap
	}
	return exitFailed
}

// usageLine names the arguments that a command takes.
func usageLine(command *cobra.Command) string {
	if command.HasSubCommands() {
		return command.CommandPath() + " COMMAND"
	}
	return command.UseLine()
}

// untilSignal returns a context that ends at the first SIGTERM or SIGINT. A second signal ends the process.
func untilSignal() context.Context {
	ctx, cancel := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGTERM, os.Interrupt)
	go func() {
		<-signals
		cancel(errors.New("stopped by a signal"))
		// Some supervisors signal both the process and its group, so signals that come together count as one.
		first := time.Now()
		for time.Since(first) < 20*time.Millisecond {
			<-signals
		}
		fmt.Fprintln(os.Stderr, "relay: exiting at once; what was not checkpointed will be sent again")
		os.Exit(exitFailed)
	}()
	return ctx
}
