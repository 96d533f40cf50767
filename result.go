package relay

import (
	"errors"
	"fmt"
	"time"
)

// Outcome is what became of one attempt.
type Outcome uint8

// The zero Outcome is Retry, so an event that a sink forgot is sent again.
const (
	// Retry means that the event may or may not have arrived.
	Retry Outcome = iota
	// Accepted means that the destination has stored the event.
	Accepted
	// Throttled means that the destination asked for less traffic.
	Throttled
	// Rejected means that this event is at fault and would fail again.
	Rejected
	// Misconfigured means that a setting, a privilege or a credential is at fault. If Publish gives this result,
	// the route tries other events, and halts unless they show that only the event or its lane is at fault.
	Misconfigured
	// Broken means that the writer is unusable and a new one must be connected.
	Broken
)

func (o Outcome) String() string {
	names := [...]string{"retry", "accepted", "throttled", "rejected", "misconfigured", "broken"}
	if int(o) >= len(names) {
		return fmt.Sprintf("outcome(%d)", uint8(o))
	}
	return names[o]
}

// Wrap returns an error with err's text for which ResultOf gives this outcome.
// It never returns nil, which would mean Accepted: a nil err becomes "no reason given".
func (o Outcome) Wrap(err error) error {
	if err == nil {
		err = errors.New("no reason given")
	}
	return &classifiedError{outcome: o, cause: err}
}

// Result is an outcome and, unless that is Accepted, its reason.
type Result struct {
	Outcome Outcome
	Err     error
	// RetryAfter is how long the destination asked to be left alone, if it did. The route starts
	// no call to the lane's Destination for that long, or for an hour if that is shorter.
	RetryAfter time.Duration
	// TimedOut is for a Retry that a gateway reported, because the server behind it did not answer.
	// The route lowers its limit on calls, as it does when its own timeout passes.
	TimedOut bool
}

// ResultOf classifies an adapter's error: Accepted for nil, the outcome that
// wrapped it if one did, and otherwise Retry.
func ResultOf(err error) Result {
	if err == nil {
		return Result{Outcome: Accepted}
	}
	if classified, ok := errors.AsType[*classifiedError](err); ok {
		return Result{Outcome: classified.outcome, Err: err}
	}
	return Result{Outcome: Retry, Err: err}
}

type classifiedError struct {
	outcome Outcome
	cause   error
}

func (e *classifiedError) Error() string { return e.cause.Error() }
func (e *classifiedError) Unwrap() error { return e.cause }

// ConfigError is a constructor's error for one key of its Config. A constructor
// that finds several faults returns them all, joined with errors.Join.
type ConfigError struct {
	// Key is the key as spelled in YAML, with dots between nested keys.
	Key string
	// Problem says what is wrong and how to fix it. It holds no secret.
	Problem string
	// MissingFile is set if the only problem is that a file which the key names does not exist.
	// `relay check --without-secrets` then lists the key as not checked, and does not fail.
	MissingFile bool
}

func (e *ConfigError) Error() string { return e.Key + ": " + e.Problem }
