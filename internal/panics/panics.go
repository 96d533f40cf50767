// Package panics keeps a bug on one goroutine from ending the process.
package panics

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
)

// ErrPanic is in the error that Catch makes of a panic.
var ErrPanic = errors.New("panic")

// Catch runs work, and turns a panic into an error whose outcome is relay.Broken.
func Catch(work func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = relay.Broken.Wrap(fmt.Errorf("%w: %v\n%s", ErrPanic, cause, debug.Stack()))
		}
	}()
	return work()
}

// Log runs a task that has no caller to return an error to. It logs a panic, and reports whether there was one.
func Log(log *slog.Logger, task string, work func()) (panicked bool) {
	err := Catch(func() error {
		work()
		return nil
	})
	if err != nil {
		log.Error("a task failed because of a bug in relay; please report it", "task", task, "reason", err)
	}
	return err != nil
}

// Restart runs a task again after each panic, with a growing pause, until it returns or ctx ends.
func Restart(ctx context.Context, log *slog.Logger, task string, work func()) {
	pauses := backoff.Policy{Base: time.Second, Max: time.Minute}
	for failures := 1; ; failures++ {
		panicked := Log(log, task, work)
		if !panicked || !backoff.Sleep(ctx, pauses.Delay(failures)) {
			return
		}
	}
}
