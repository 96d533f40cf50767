package route

import (
	"errors"
	"fmt"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/resilience"
)

// endReason says why a loop or a session ends.
type endReason uint8

const (
	notEnded endReason = iota
	// failed is for an error that a new session may not meet.
	failed
	// halted is for an error that needs an operator.
	halted
	// drained means that the reader has reached ReadOptions.Until.
	drained
	paused
	resumed
	// yielded means that the route goes to an instance with fewer routes.
	yielded
	// switchDue means that every event of the old source type is settled. It ends a loop, and never a session.
	switchDue
)

// ending is why a loop or a session ends.
type ending struct {
	reason endReason
	// err is set for failed and halted.
	err error
	// othersWork is set if only some events or lanes have failed, so that the next session should start at once.
	othersWork bool
}

// endedBy classifies an error that is not nil.
func endedBy(err error) ending {
	if resilience.NeedsOperator(err) {
		return ending{reason: halted, err: err}
	}
	return ending{reason: failed, err: err}
}

// deposedError is why a term could not be renewed.
type deposedError struct{ error }

func (e deposedError) Unwrap() error { return e.error }

func isDeposed(err error) bool {
	_, deposed := errors.AsType[deposedError](err)
	return deposed
}

// WithHint adds to a gap the command that accepts it. It returns any other error as it is.
func WithHint(config Config, err error) error {
	if !errors.Is(err, relay.ErrGap) {
		return err
	}
	return fmt.Errorf("%w. To accept it, run %s", err, config.Source.Features().GapResets(config.Name, err))
}
