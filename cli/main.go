// Package cli builds the relay command from a list of adapters.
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

// usageError is a mistake on the command line.
type usageError struct{ error }

func usagef(format string, arguments ...any) error {
	return usageError{fmt.Errorf(format, arguments...)}
}

// NewCommand returns the tree of commands, for a program that documents them.
func NewCommand(adapters ...Adapter) *cobra.Command {
	return (&app{adapters: register(adapters)}).root()
}

// Main runs the command that the process's arguments name. If that fails, Main exits the process.
func Main(adapters ...Adapter) {
	limitMemory()
	a := &app{adapters: register(adapters)}
	command, err := a.root().ExecuteContextC(untilSignal())
	if err == nil {
		return
	}
	text := err.Error()
	if !a.started {
		text = strings.Join(strings.Fields(text), " ") // Cobra lays its suggestions out with blank lines and tabs.
	}
	for line := range strings.Lines(text) {
		fmt.Fprintln(os.Stderr, "relay:", term.Printable(strings.TrimRight(line, "\n")))
	}
	_, badUsage := errors.AsType[usageError](err)
	_, mistaken := errors.AsType[admin.Mistake](err)
	_, badConfig := errors.AsType[*config.Error](err)
	switch {
	case !a.started:
		fmt.Fprintf(os.Stderr, "Usage: %s\nRun `%s --help` for more.\n", usageLine(command), command.CommandPath())
		os.Exit(exitUsage)
	case badUsage, mistaken, badConfig:
		os.Exit(exitUsage)
	case errors.Is(err, relay.ErrGap):
		os.Exit(exitGap)
	}
	os.Exit(exitFailed)
}

// usageLine names the arguments that a command takes.
func usageLine(command *cobra.Command) string {
	if command.HasSubCommands() {
		return command.CommandPath() + " COMMAND"
	}
	return command.UseLine()
}

// untilSignal ends at the first SIGTERM or SIGINT. A second one ends the process.
func untilSignal() context.Context {
	ctx, cancel := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGTERM, os.Interrupt)
	go func() {
		<-signals
		cancel(errors.New("stopped by a signal"))
		// Some supervisors signal both the process and its group.
		for first := time.Now(); time.Since(first) < 20*time.Millisecond; {
			<-signals
		}
		fmt.Fprintln(os.Stderr, "relay: exiting at once; what was not checkpointed will be sent again")
		os.Exit(exitFailed)
	}()
	return ctx
}
