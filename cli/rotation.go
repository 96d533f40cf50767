package cli

import (
	"context"
	"errors"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/config"
)

// againAfterRotation runs work again if it fails and a file of ${file:PATH} has changed since it began.
// work must carry on from where it stopped.
func (a *app) againAfterRotation(ctx context.Context, configuration config.File, work func(config.File) error) error {
	for {
		err := work(configuration)
		if err == nil || ctx.Err() != nil || errors.Is(err, relay.ErrGap) {
			return err
		}
		changed := configuration.Origin.Secrets.Changed()
		if len(changed) == 0 {
			return err
		}
		next, parseErr := configuration.Origin.WithSecrets(changed)
		if parseErr != nil {
			a.log.Error("the config cannot use a file's new value", "reason", parseErr)
			return err
		}
		a.log.Info("files that the config names have changed, so the command carries on with their new values", "after", err)
		configuration = next
	}
}
