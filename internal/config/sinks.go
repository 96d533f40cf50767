package config

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/route"
)

// targetKeys and sinkKeys are shared by all types, which add their own.
type targetKeys struct {
	// Type is one of the types below, each of which adds keys of its own. Required.
	Type   string `yaml:"type"`
	Limits struct {
		// InFlight is the most calls open at once, at most 4,096. A Kafka call serves one partition, and an SQS call holds ten
		// events. docs/resilience.md explains the limits, and how to size them. The default is 16.
		InFlight int `yaml:"in_flight"`
		// Reserved is the calls of the top-level limit that are this sink's alone. The default is 1.
		Reserved int `yaml:"reserved"`
		// Buffer is the memory for events that are read and not yet delivered, at least "1KiB", counting 320 bytes of overhead
		// for each. When it is full, reading waits. A single larger event passes alone. The default is 32MiB.
		Buffer int `yaml:"buffer" unit:"bytes"`
		// Rate is the most events per second. The default is no limit.
		Rate int `yaml:"rate"`
		// Observe counts what the limits on calls and rate would hold back, and lets it through.
		Observe bool `yaml:"observe"`
	} `yaml:"limits"`
	// Timeout is how long connecting may take, and each call. The default is 10s, 15s for a webhook, or 30s for Azure
	// Event Hubs.
	Timeout time.Duration  `yaml:"timeout"`
	Backoff backoff.Policy `yaml:"backoff"`
	// Replay, if false, makes `relay replay` refuse to send here, as to a consumer that would pay twice. Default: true.
	Replay *bool `yaml:"replay"`
}

type sinkKeys struct {
	// Start is "earliest" or "latest": where this sink's route begins while it has no checkpoint. The default is the source's.
	Start   string                     `yaml:"start"`
	Breaker resilience.BreakerSettings `yaml:"breaker"`
	// MaxAttempts is the number of failures of its own after which an event is rejected. The default is 20.
	MaxAttempts int `yaml:"max_attempts"`
	// OnReject is what becomes of a rejected event: "park", "halt" or "dead_letter"; see docs/resilience.md#rejected-events.
	// The default is "park".
	OnReject string `yaml:"on_reject"`
	// DeadLetter names the target for expired events, and for rejected ones with `on_reject: dead_letter`. The default is
	// none.
	DeadLetter string             `yaml:"dead_letter"`
	Parked     route.ParkedLimits `yaml:"parked"`
	// Filter sends only the events that meet all of its conditions. The others still move the checkpoint. Default: send all.
	Filter filterKeys `yaml:"filter"`
	// TTL is how long after it was written an event is still worth sending. A later one goes to the
	// target named in dead_letter, which is required. Default: only an expires_at header expires an event.
	TTL time.Duration `yaml:"ttl"`
}

const (
	leastBuffer      = 1 << 10
	mostParkedEvents = 1_000_000
	mostBreakerCalls = 1000
)

func defaultTimeout(sinkType string) time.Duration {
	if sinkType == "webhook" {
		return 15 * time.Second // Standard Webhooks advises 15 to 30 seconds.
	}
	return 10 * time.Second
}

func (d *decoder) tuning(at place, shared targetKeys, own sinkKeys) route.Tuning {
	limits := shared.Limits
	t := route.Tuning{
		InFlight: cmp.Or(limits.InFlight, 16), Reserved: cmp.Or(limits.Reserved, 1), Buffer: cmp.Or(limits.Buffer, 32<<20), Rate: limits.Rate, Observe: limits.Observe,
		Timeout: cmp.Or(shared.Timeout, defaultTimeout(d.word(at, "type"))),
		Backoff: backoff.Policy{Base: cmp.Or(shared.Backoff.Base, 100*time.Millisecond), Max: cmp.Or(shared.Backoff.Max, 30*time.Second)},
		Breaker: resilience.BreakerSettings{
			MinCalls: cmp.Or(own.Breaker.MinCalls, 10), FailurePercent: cmp.Or(own.Breaker.FailurePercent, 90), OpenFor: cmp.Or(own.Breaker.OpenFor, 2*time.Second),
		},
		TTL:         own.TTL,
		MaxAttempts: cmp.Or(own.MaxAttempts, 20),
		Parked: route.ParkedLimits{
			Events: cmp.Or(own.Parked.Events, 100_000), Bytes: cmp.Or(own.Parked.Bytes, 256<<20), RetryEvery: cmp.Or(own.Parked.RetryEvery, time.Minute),
		},
	}
	for _, check := range []struct {
		wrong        bool
		key, problem string
	}{
		{t.InFlight > route.MostInFlight, "limits.in_flight", fmt.Sprintf("too large; use at most %d", route.MostInFlight)},
		{t.Reserved > t.InFlight, "limits.reserved", fmt.Sprintf("more than limits.in_flight (%d); lower it or raise that", t.InFlight)},
		{t.Buffer < leastBuffer, "limits.buffer", "too small; use at least 1KiB, with a unit, like 32MiB"},
		{shared.Backoff.Base > t.Backoff.Max, "backoff.base", fmt.Sprintf("longer than backoff.max (%s); lower it or raise max", t.Backoff.Max)},
		{t.Breaker.FailurePercent > 100, "breaker.failure_percent", "too large; use at most 100"},
		{t.Breaker.MinCalls > mostBreakerCalls, "breaker.min_calls", fmt.Sprintf("too large; use at most %d", mostBreakerCalls)},
		{t.Parked.Events > mostParkedEvents, "parked.max_events", fmt.Sprintf("too large; use at most %d", mostParkedEvents)},
	} {
		if check.wrong {
			d.refuse(at, check.key, check.problem)
		}
	}
	return t
}

// ownTimeout is 0 unless the sink's service needs another timeout than the usual one.
func ownTimeout(sink relay.Sink) time.Duration {
	if sink != nil {
		return sink.Features().DefaultTimeout
	}
	return 0
}

type target struct {
	*route.Target
	fingerprint string
	at          place
}

func (d *decoder) targets(pipeline place) []target {
	if _, found := d.child(pipeline, "targets"); !found {
		return nil
	}
	var targets []target
	for _, at := range d.named(pipeline, "targets", "add one like a sink, or remove the key") {
		var keys targetKeys
		made, fingerprint := build(d, at, d.adapters.Sinks, &keys)
		sink := made.sink
		if _, found := d.child(at, "exactly_once"); found && d.sections[at.path].has("exactly_once") {
			d.refuse(at, "exactly_once", "a target gets each event at least once; remove the key")
		}
		keys.Timeout = cmp.Or(keys.Timeout, ownTimeout(sink))
		tuning := d.tuning(at, keys, sinkKeys{})
		targets = append(targets, target{&route.Target{Name: at.key, Sink: sink, NoReplay: keys.Replay != nil && !*keys.Replay, Tuning: tuning}, fmt.Sprint(fingerprint, tuning), at})
	}
	return targets
}

// route takes the targets of the pipeline at a place.
func (d *decoder) route(pipeline, at place, targets []target, start relay.Point) (config route.Config) {
	var shared targetKeys
	var own sinkKeys
	made, fingerprint := build(d, at, d.adapters.Sinks, &shared, &own)
	config.Sink, config.Fingerprint = made.sink, fingerprint
	shared.Timeout = cmp.Or(shared.Timeout, ownTimeout(config.Sink))
	config.Tuning, config.Filter, config.Start = d.tuning(at, shared, own), d.filter(at, own.Filter), d.start(at, own.Start, start)
	config.NoReplay = shared.Replay != nil && !*shared.Replay
	config.OnReject = cmp.Or(route.Policy(own.OnReject), route.Park)
	config.Fingerprint += fmt.Sprintf(" %s %q", config.OnReject, config.Filter)
	if config.OnReject != route.Park && config.OnReject != route.Halt && config.OnReject != route.DeadLetter {
		d.refuse(at, "on_reject", fmt.Sprintf("unknown action %q; use park, halt or dead_letter", own.OnReject))
	}
	switch named := slices.IndexFunc(targets, func(each target) bool { return each.Name == own.DeadLetter }); {
	case own.TTL > 0 && own.DeadLetter == "":
		d.refuse(at, "ttl", "needs a place for expired events; add one under the pipeline's `targets`, and name it in dead_letter")
	case config.OnReject != route.DeadLetter && own.DeadLetter == "":
	case named >= 0:
		config.DeadLetter, config.Fingerprint = targets[named].Target, config.Fingerprint+" "+targets[named].fingerprint
	case len(targets) > 0 || !d.faults.hasUnread(joinPath(pipeline.path, "targets")):
		d.refuse(at, "dead_letter", "must name one of the pipeline's targets; add one under `targets`, written like a sink")
	}
	return config
}
