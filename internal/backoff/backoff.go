// Package backoff is relay's one way of waiting between attempts.
package backoff

import (
	"context"
	"math/rand/v2"
	"time"
)

// Jitter draws a time below a ceiling. Only the simulation replaces it, so that a seed decides the waits too.
var Jitter = rand.N[time.Duration]

// Policy is capped exponential backoff with full jitter.
type Policy struct {
	// Base is the longest wait before the first retry. Each retry waits a random time, up to a limit that doubles with each failure.
	// The default is 100ms.
	Base time.Duration `yaml:"base"`
	// Max is the longest wait before any retry. The wait before reconnecting is at most 5 s, whatever this value is. The default is
	// 30s.
	Max time.Duration `yaml:"max"`
}

// Delay draws the wait after the given number of failures in a row, evenly from
// zero up to a ceiling that starts at Base and doubles until it reaches Max.
func (p Policy) Delay(failures int) time.Duration {
	ceiling := min(p.Base, p.Max)
	for ; failures > 1 && ceiling < p.Max; failures-- {
		ceiling += min(ceiling, p.Max-ceiling)
	}
	return Jitter(ceiling)
}

// Sleep waits for the delay and reports true, or false if ctx ends first.
func Sleep(ctx context.Context, delay time.Duration) bool {
	select {
	case <-time.After(delay):
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}
