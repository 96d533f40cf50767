package config

import (
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/spec"
)

// targetKeys and sinkKeys are shared by all types, which add their own.
type targetKeys struct {
	// Type is one of the types below, each of which adds keys of its own. Required.
	Type   string `yaml:"type"`
	Limits struct {
		// InFlight limits how many calls to this sink are open at once, up to 4,096. A Kafka call serves one partition, and an SQS call
		// holds ten events. docs/reference/limits.md explains how to size the limits. The default is 16.
		InFlight int `yaml:"in_flight"`
		// Reserved is how many calls of the top-level limit are reserved for this sink. The default is 1.
		Reserved int `yaml:"reserved"`
		// Buffer is the memory for events that relay has read and not yet delivered, at least "1KiB". Each event counts 320 bytes more
		// than its size. When the buffer is full, relay stops reading. An event that is larger than the buffer is sent alone. The
		// default is 32MiB.
		Buffer int `yaml:"buffer" unit:"bytes"`
		// Rate is the most events per second. The default is no limit.
		Rate int `yaml:"rate"`
		// Observe turns off the limits on calls and rate, and only counts the calls that they would have delayed.
		Observe bool `yaml:"observe"`
	} `yaml:"limits"`
	// Timeout is how long connecting may take, and each call. The default is 10s, 15s for a webhook, or 30s for Azure
	// Event Hubs.
	Timeout time.Duration  `yaml:"timeout"`
	Backoff backoff.Policy `yaml:"backoff"`
	// Replay can be set to false, so that `relay replay` refuses to send here. Do that if a replayed event would cause harm, such as
	// a second payment. Default: true.
	Replay *bool `yaml:"replay"`
}

type sinkKeys struct {
	// Start is "earliest" or "latest": where this sink's route begins while it has no checkpoint. The default is the source's.
	Start   string                     `yaml:"start" choices:"earliest,latest"`
	Breaker resilience.BreakerSettings `yaml:"breaker"`
	// MaxAttempts is how often an event may fail, while other events succeed, before relay rejects it. The default is 20.
	MaxAttempts int `yaml:"max_attempts"`
	// OnReject is what becomes of a rejected event: "park", "halt" or "dead_letter"; see docs/concepts/failures.md#rejected-events.
	// The default is "park".
	OnReject string `yaml:"on_reject" choices:"park,halt,dead_letter"`
	// DeadLetter names the target that is this sink's dead-letter queue (DLQ). It gets expired events, and rejected ones with
	// `on_reject: dead_letter`. The default is none.
	DeadLetter string             `yaml:"dead_letter"`
	Parked     route.ParkedLimits `yaml:"parked"`
	// Filter sends only the events that meet all of its conditions. The checkpoint still moves past the other events. Default: send
	// all.
	Filter filterKeys `yaml:"filter"`
	// TTL is the age at which an undelivered event expires. relay sends an expired event to the target named in dead_letter, which
	// you must set. Default: only an expires_at header expires an event.
	TTL time.Duration `yaml:"ttl"`
}

type filterKeys struct {
	// AggregateType lists the aggregate types to send, in exact spelling. Default: all.
	AggregateType []string `yaml:"aggregate_type"`
	// EventType lists the event types to send, in exact spelling. Default: all.
	EventType []string `yaml:"event_type"`
	// Header maps names of the writer's headers to lists of values. An event is sent
	// only if it has each of these headers, with one of its values. Default: none.
	Header map[string][]string `yaml:"header"`
}

// sinkDraft has the parts that a sink and a target share.
func (d *decoder) sinkDraft(built instance, keys targetKeys) spec.SinkDraft {
	draft := spec.SinkDraft{
		Name:     built.at.key,
		Sink:     built.sink,
		NoReplay: keys.Replay != nil && !*keys.Replay,
		Label:    d.label(built),
		Digest:   built.digest,
		Tuning: route.Tuning{
			InFlight: keys.Limits.InFlight,
			Reserved: keys.Limits.Reserved,
			Buffer:   keys.Limits.Buffer,
			Rate:     keys.Limits.Rate,
			Observe:  keys.Limits.Observe,
			Timeout:  keys.Timeout,
			Backoff:  keys.Backoff,
		},
	}
	for _, each := range built.keysWith(roleTemplate) {
		draft.Templates = append(draft.Templates, spec.Template{Key: each.name, Text: d.word(built.at, each.name)})
	}
	return draft
}

func (d *decoder) target(at place) spec.SinkDraft {
	var keys targetKeys
	built := d.build(at, d.adapters.Sinks, &keys)
	if _, found := d.child(at, "exactly_once"); found && d.sections[at.path].has("exactly_once") {
		d.refuse(at, "exactly_once", "a target gets each event at least once; remove the key")
	}
	return d.sinkDraft(built, keys)
}

func (d *decoder) sink(at place, source instance) spec.SinkDraft {
	var shared targetKeys
	var own sinkKeys
	built := d.build(at, d.adapters.Sinks, &shared, &own)
	draft := d.sinkDraft(built, shared)
	draft.Start = relay.Point(own.Start)
	draft.Filter = d.filter(at, own.Filter)
	draft.OnReject = route.Policy(own.OnReject)
	draft.DeadLetter = own.DeadLetter
	draft.Tuning.Breaker = own.Breaker
	draft.Tuning.MaxAttempts = own.MaxAttempts
	draft.Tuning.Parked = own.Parked
	draft.Tuning.TTL = own.TTL
	if d.faults.isEmpty() {
		draft.Identity = d.fingerprint(source, built, draft.Filter)
	}
	return draft
}

func (d *decoder) filter(sink place, keys filterKeys) route.Filter {
	if at := d.descend(sink, "filter.aggregate_type"); !isNull(at.node) && len(keys.AggregateType) == 0 {
		d.refuse(at, "", spec.NoValues)
	}
	if at := d.descend(sink, "filter.event_type"); !isNull(at.node) && len(keys.EventType) == 0 {
		d.refuse(at, "", spec.NoValues)
	}
	return spec.NewFilter(keys.AggregateType, keys.EventType, keys.Header)
}
