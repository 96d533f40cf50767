// Package sns publishes events to an Amazon SNS topic, FIFO or standard.
package sns

import (
	"errors"
	"regexp"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/sink/internal/awssink"
	"github.com/relay/relay/sink/sns/internal/topic"
)

// Config configures the sink "sns". A zero value means the default.
// Credentials come from the AWS SDK's default chain.
type Config struct {
	// TopicARN is the topic's ARN. If it ends in ".fifo", relay treats the topic as a FIFO topic. Required.
	TopicARN string `yaml:"topic_arn" relay:"destination,shortlabel"`
	// Region is the topic's region. The default is the one in its ARN.
	Region string `yaml:"region" relay:"destination"`
	// Endpoint is the address to call. The default is the environment's, then the region's.
	Endpoint string `yaml:"endpoint" relay:"server"`
	// RoleARN is a role to assume. By default none is.
	RoleARN     string `yaml:"role_arn"`
	format.Keys `yaml:",inline"`
}

var topicARN = regexp.MustCompile(`^arn:[a-z-]+:sns:[a-z0-9-]+:\d+:[\w-]{1,256}(\.fifo)?$`)

// New returns the sink. It does not connect.
func New(config Config) (relay.Sink, error) {
	var topicErr error
	if !topicARN.MatchString(config.TopicARN) {
		const problem = "a topic's whole ARN is required, like arn:aws:sns:eu-west-1:123456789012:payments.fifo"
		topicErr = &relay.ConfigError{Key: "topic_arn", Problem: problem}
	}
	destination := awssink.Destination{
		Kind: "topic", Name: config.TopicARN, Actions: "sns:Publish",
		Region: config.Region, Endpoint: config.Endpoint, RoleARN: config.RoleARN,
	}
	if err := errors.Join(topicErr, destination.Configure(config.Keys, format.Attributes)); err != nil {
		return nil, err
	}
	return &topic.Sink{Topic: destination, FIFO: strings.HasSuffix(config.TopicARN, ".fifo")}, nil
}
