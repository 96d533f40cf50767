package main

import (
	"context"
	"fmt"
	"time"

	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/testkit"
)

// lookEvery is slow, since each look takes time from the two cores that everything shares.
const lookEvery = 200 * time.Millisecond

func sleep(ctx context.Context, pause time.Duration) error {
	backoff.Sleep(ctx, pause)
	return context.Cause(ctx)
}

// await is testkit.Until for a run that may have failed meanwhile.
func await(ctx context.Context, what string, check func() error) error {
	for deadline := time.Now().Add(testkit.Patience); ; {
		err := check()
		if err == nil {
			return nil
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("gave up waiting until %s: %w", what, err)
		}
		if ended := sleep(ctx, lookEvery); ended != nil {
			return fmt.Errorf("%w\n(while waiting until %s: %w)", ended, what, err)
		}
	}
}
