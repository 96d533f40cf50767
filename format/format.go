// Package format turns events into the keys, headers and bodies that consumers see.
//
// A sink embeds Keys in its config and passes them to New in its constructor. Each Connect calls
// Format.NewEncoder, and each Publish calls the Encoder. A Template names an event's destination.
package format

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/relay/relay"
)

// The values of a sink's "format" key.
const (
	RawName         = "raw"
	EnvelopeName    = "envelope"
	CloudEventsName = "cloudevents"
	DebeziumName    = "debezium"
)

// Keys are the keys that every sink shares. Embed them with `yaml:",inline"`. With NoHeaders, the default format is "envelope".
type Keys struct {
	// Format is "raw", "envelope", "cloudevents" or "debezium". The default is "raw".
	Format string `yaml:"format" choices:"raw,envelope,cloudevents,debezium"`
	// Converter is the Kafka Connect converter that the format "debezium" imitates for an outbox:
	// "string" (the default), "json", "json-expanded" or "json-schema".
	Converter string `yaml:"converter" relay:"content" choices:"string,json,json-expanded,json-schema"`
	// CloudEvents has the settings of the format "cloudevents".
	CloudEvents CloudEvents `yaml:"cloudevents" relay:"content"`
}

// Binding is how a sink's messages carry headers.
type Binding uint8

const (
	// NoHeaders is for a message that is only a body, as on stdout. Its default format is "envelope".
	NoHeaders Binding = iota
	// Kafka has a key as well, so no header holds the aggregate's id.
	Kafka
	// HTTP names CloudEvents' attributes "ce-…" and percent-encodes them.
	HTTP
	// NATS is like HTTP, but has "ce-datacontenttype" too.
	NATS
	// Attributes are headers of any text, as on SQS and SNS. A CloudEvent's are named "ce_…", as on Kafka.
	Attributes
)

// Format is a sink's checked Keys. Only New makes a usable one.
type Format struct {
	name        string
	binding     Binding
	cloudEvents *cloudEventsEncoder
	converter   string
}

// New checks a sink's keys. It reports each bad key as a relay.ConfigError, and does not connect to anything.
func New(keys Keys, binding Binding) (Format, error) {
	defaultName := RawName
	if binding == NoHeaders {
		defaultName = EnvelopeName
	}
	f := Format{name: cmp.Or(keys.Format, defaultName), binding: binding}
	var err error
	switch f.name {
	case RawName, EnvelopeName:
	case CloudEventsName:
		f.cloudEvents, err = newCloudEventsEncoder(keys.CloudEvents, binding)
	case DebeziumName:
		f.converter, err = parseConverter(keys.Converter)
	default:
		problem := fmt.Sprintf("unknown format %q; use raw, envelope, cloudevents or debezium", keys.Format)
		return f, &relay.ConfigError{Key: "format", Problem: problem}
	}
	if keys.Converter != "" && f.name != DebeziumName {
		err = errors.Join(err, unusedKey("converter", DebeziumName))
	}
	if keys.CloudEvents != (CloudEvents{}) && f.name != CloudEventsName {
		err = errors.Join(err, unusedKey("cloudevents", CloudEventsName))
	}
	return f, err
}

func unusedKey(key, format string) error {
	return &relay.ConfigError{Key: key, Problem: "has no use unless format is " + format + "; set that, or remove this"}
}

// NewEncoder returns the encoder for one writer. Call it in Connect, with Connect's arguments, and return its error from there.
func (f Format) NewEncoder(ctx context.Context, options relay.WriteOptions) (Encoder, error) {
	switch f.name {
	case EnvelopeName:
		return envelopeEncoder{binding: f.binding}, nil
	case CloudEventsName:
		return f.cloudEvents, nil
	case DebeziumName:
		return newDebeziumEncoder(ctx, f.converter, f.binding, options)
	}
	return rawEncoder{binding: f.binding}, nil
}

// NeedsTypedChanges is the value for the sink's feature TypedChanges.
func (f Format) NeedsTypedChanges() bool { return f.name == DebeziumName }

// SelfContained reports whether a message's body alone identifies its event. Such a body is a JSON object.
func (f Format) SelfContained() bool {
	return f.name == EnvelopeName || f.IsCloudEvents() && f.cloudEvents.structured
}

// IsCloudEvents reports whether a Message's headers that begin with "ce-" are the format's own.
func (f Format) IsCloudEvents() bool { return f.cloudEvents != nil }
