package spec

import (
	"cmp"
	"time"

	"github.com/relay/relay/internal/route"
)

const (
	minBuffer       = 1 << 10
	maxBreakerCalls = 1000
)

// buildTuning fills in the defaults of a sink's or a target's tuning, and checks the result.
func buildTuning(at section, sink SinkDraft) route.Tuning {
	t := sink.Tuning
	refuseNegatives(at, t)
	if sink.Sink != nil {
		t.Timeout = cmp.Or(t.Timeout, sink.Sink.Features().DefaultTimeout)
	}
	t.Timeout = cmp.Or(t.Timeout, 10*time.Second)
	t.InFlight = cmp.Or(t.InFlight, 16)
	t.Reserved = cmp.Or(t.Reserved, 1)
	t.Buffer = cmp.Or(t.Buffer, 32<<20)
	t.Backoff.Base = cmp.Or(t.Backoff.Base, 100*time.Millisecond)
	t.Backoff.Max = cmp.Or(t.Backoff.Max, 30*time.Second)
	t.Breaker.MinCalls = cmp.Or(t.Breaker.MinCalls, 10)
	t.Breaker.FailurePercent = cmp.Or(t.Breaker.FailurePercent, 90)
	t.Breaker.OpenFor = cmp.Or(t.Breaker.OpenFor, 2*time.Second)
	t.MaxAttempts = cmp.Or(t.MaxAttempts, 20)
	t.Parked.Events = cmp.Or(t.Parked.Events, 10_000_000)
	t.Parked.Bytes = cmp.Or(t.Parked.Bytes, 10<<30)
	t.Parked.Aggregates = cmp.Or(t.Parked.Aggregates, 250_000)
	t.Parked.DeferredBytes = cmp.Or(t.Parked.DeferredBytes, 10<<30)
	t.Parked.RetryEvery = cmp.Or(t.Parked.RetryEvery, time.Minute)

	if t.InFlight > route.MostInFlight {
		at.refuse("limits.in_flight", "too large; use at most %d", route.MostInFlight)
	}
	if t.Reserved > t.InFlight {
		at.refuse("limits.reserved", "more than limits.in_flight (%d); lower it or raise that", t.InFlight)
	}
	if t.Buffer < minBuffer {
		at.refuse("limits.buffer", "too small; use at least 1KiB, with a unit, like 32MiB")
	}
	if sink.Tuning.Backoff.Base > t.Backoff.Max {
		at.refuse("backoff.base", "longer than backoff.max (%s); lower it or raise max", t.Backoff.Max)
	}
	if t.Breaker.FailurePercent > 100 {
		at.refuse("breaker.failure_percent", "too large; use at most 100")
	}
	if t.Breaker.MinCalls > maxBreakerCalls {
		at.refuse("breaker.min_calls", "too large; use at most %d", maxBreakerCalls)
	}
	return t
}

// refuseNegatives is for values from Go code. The YAML decoder reads no negative number.
func refuseNegatives(at section, t route.Tuning) {
	check := func(key string, negative bool) {
		if negative {
			at.refuse(key, "negative; use a value above zero, or zero for the default")
		}
	}
	check("limits.in_flight", t.InFlight < 0)
	check("limits.reserved", t.Reserved < 0)
	check("limits.rate", t.Rate < 0)
	check("timeout", t.Timeout < 0)
	check("backoff.base", t.Backoff.Base < 0)
	check("backoff.max", t.Backoff.Max < 0)
	check("breaker.min_calls", t.Breaker.MinCalls < 0)
	check("breaker.failure_percent", t.Breaker.FailurePercent < 0)
	check("breaker.open_for", t.Breaker.OpenFor < 0)
	check("max_attempts", t.MaxAttempts < 0)
	check("parked.max_events", t.Parked.Events < 0)
	check("parked.max_bytes", t.Parked.Bytes < 0)
	check("parked.max_aggregates", t.Parked.Aggregates < 0)
	check("parked.max_deferred_bytes", t.Parked.DeferredBytes < 0)
	check("parked.retry_every", t.Parked.RetryEvery < 0)
	check("ttl", t.TTL < 0)
}
