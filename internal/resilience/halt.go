package resilience

import (
	"errors"

	"github.com/relay/relay"
)

// NeedsOperator reports an error that no retry will fix, and at which a route therefore halts.
func NeedsOperator(err error) bool {
	outcome := relay.ResultOf(err).Outcome
	return errors.Is(err, relay.ErrGap) || outcome == relay.Rejected || outcome == relay.Misconfigured
}
