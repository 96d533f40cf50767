// Package kinesis puts events into an Amazon Kinesis data stream, in order within each aggregate.
package kinesis

import (
	"errors"
	"regexp"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/sink/internal/awssink"
	"github.com/relay/relay/sink/kinesis/internal/stream"
)

// Config configures the sink "kinesis". A zero value means the default.
// Credentials come from the AWS SDK's default chain.
type Config struct {
	// Stream is required: a name, or an ARN, which a stream in another account needs.
	Stream string `yaml:"stream" relay:"destination,label" account:"role_arn"`
	// Region is the stream's region. The default is the one in its ARN, then the environment's.
	Region string `yaml:"region" relay:"destination"`
	// Endpoint is the address to call. The default is the environment's, then the region's.
	Endpoint string `yaml:"endpoint" relay:"server"`
	// RoleARN is a role to assume. By default none is.
	RoleARN string `yaml:"role_arn"`
	// Format is "envelope" (the default), "cloudevents", "raw" or "debezium". The last two
	// leave out the event's id and headers.
	format.Keys `yaml:",inline" relay:"headerless"`
}

var streamName = regexp.MustCompile(`^(arn:[a-z-]+:kinesis:[a-z0-9-]+:\d+:stream/)?([\w.-]{1,128})$`)

// New returns the sink. It does not connect.
func New(config Config) (relay.Sink, error) {
	match := streamName.FindStringSubmatch(config.Stream)
	var streamErr error
	if match == nil {
		const problem = "a stream's name or ARN is required, like flights or arn:aws:kinesis:eu-west-1:123456789012:stream/flights"
		streamErr = &relay.ConfigError{Key: "stream", Problem: problem}
	}
	destination := awssink.Destination{
		Kind: "stream", Name: config.Stream, Actions: "kinesis:PutRecords",
		Region: config.Region, Endpoint: config.Endpoint, RoleARN: config.RoleARN,
	}
	if err := errors.Join(streamErr, destination.Configure(config.Keys, format.NoHeaders)); err != nil {
		return nil, err
	}
	sink := &stream.Sink{Stream: destination, ShortName: match[2]}
	if match[1] != "" {
		sink.ARN = &config.Stream
	}
	return sink, nil
}
