package cli

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/standalone"
)

func (a *app) runCommand() *cobra.Command {
	var drain bool
	var timeout time.Duration
	var listen string
	command := &cobra.Command{
		Use:   "run",
		Short: "Relay events until stopped",
		Long: `Relay events until stopped. A second instance with the same config stands by.
A database or sink that cannot be reached is retried.

The first SIGTERM or SIGINT finishes the calls in flight, checkpoints, hands the leases
back and exits 0 within 30 s. A second one exits 1 at once, which loses nothing.
SIGHUP, or a change to the file, reloads the config; see docs/reference/config-file.md#reloading.
A change to a file that the config names in ${file:PATH} restarts the routes that use it.

With --drain, exit 0 once all that was committed before the start is delivered or
parked, and checkpointed, by this instance or by a running leader. It finishes the routes
that it can, then exits 3 if one has a gap, and 1 if one is paused or could not finish,
or if it is interrupted.`,
		Args: cobra.NoArgs,
	}
	command.Flags().BoolVar(&drain, "drain", false, "exit once all that is committed now has been delivered")
	command.Flags().DurationVar(&timeout, "timeout", 0, "with --drain, give up after this long (default: never)")
	command.Flags().StringVar(&listen, "listen", "", "serve the status page, metrics and health at `ADDRESS`, or off, whatever the config says")
	command.RunE = func(command *cobra.Command, _ []string) error {
		if timeout < 0 || timeout > 0 && !drain {
			return admin.Usagef("--timeout needs --drain and a duration above zero")
		}
		if err := config.CheckListen(listen); err != nil {
			return admin.Usagef("--listen: %w", err)
		}
		// Caught from the start, since its default is to end the process.
		hangups := make(chan os.Signal, 1)
		signal.Notify(hangups, syscall.SIGHUP)
		configuration, err := a.parse(command)
		if err != nil {
			return err
		}
		options := standalone.Options{
			Log: a.log, Version: buildVersion().Version, Listen: listen, Shorthand: a.usesShorthand(command), Hangups: hangups,
		}
		// A pipe, such as /dev/stdin, cannot be read a second time.
		if info, err := os.Stat(a.configFile); err == nil && info.Mode().IsRegular() && !options.Shorthand {
			options.Path = a.configFile
		}

		ctx := command.Context()
		if timeout > 0 {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeoutCause(ctx, timeout, fmt.Errorf("not drained within %s", timeout))
			defer cancel()
		}
		a.log.Info("starting", "version", buildVersion().Version, "routes", len(configuration.Routes()))
		defer context.AfterFunc(ctx, func() { a.log.Info("finishing the calls in flight", "reason", context.Cause(ctx)) })()
		if drain {
			err = a.againAfterRotation(ctx, configuration, func(file config.File) error { return standalone.Drain(ctx, file, options) })
		} else {
			err = standalone.Run(ctx, configuration, options)
		}
		if err != nil {
			return err
		}
		a.log.Info("stopped")
		return nil
	}
	return command
}
