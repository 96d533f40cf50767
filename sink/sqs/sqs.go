// Package sqs sends events to an Amazon SQS queue, FIFO or standard.
package sqs

import (
	"errors"
	"regexp"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/sink/internal/awssink"
	"github.com/relay/relay/sink/sqs/internal/queue"
)

// Config configures the sink "sqs". A zero value means the default.
// Credentials come from the AWS SDK's default chain.
type Config struct {
	// QueueURL is the queue's URL. If it ends in ".fifo", relay treats the queue as a FIFO queue. Required.
	QueueURL string `yaml:"queue_url" relay:"destination,shortlabel"`
	// Region is the queue's region. The default is the URL's, then the environment's, then "us-east-1".
	Region string `yaml:"region" relay:"destination"`
	// Endpoint is the address to call. It does not apply to STS. The default is "AWS_ENDPOINT_URL_SQS" or
	// "AWS_ENDPOINT_URL", then the host of a URL outside AWS, then the region's.
	Endpoint string `yaml:"endpoint" relay:"server"`
	// RoleARN is a role to assume. The default is none.
	RoleARN     string `yaml:"role_arn"`
	format.Keys `yaml:",inline"`
}

var (
	awsHost      = regexp.MustCompile(`\.(amazonaws\.com|amazonaws\.com\.cn|api\.aws)$`)
	regionInHost = regexp.MustCompile(`(?:^|\.)([a-z]{2,4}(?:-[a-z]+)+-\d+)\.`)
)

// New returns the sink. It does not connect.
func New(config Config) (relay.Sink, error) {
	location, queueErr := awsx.CheckURL("queue_url", config.QueueURL)
	if queueErr == nil && strings.Trim(location.Path, "/") == "" {
		const problem = "a queue's whole URL is required, like https://sqs.eu-west-1.amazonaws.com/123456789012/payments.fifo"
		queueErr = &relay.ConfigError{Key: "queue_url", Problem: problem}
	}
	sink := &queue.Sink{Queue: awssink.Destination{
		Kind: "queue", Name: config.QueueURL, Actions: "sqs:SendMessage",
		Region: config.Region, Endpoint: config.Endpoint, RoleARN: config.RoleARN,
		// Only emulators and the oldest AWS hosts, which are all in us-east-1, name no region.
		FallbackRegion: "us-east-1",
	}}
	if err := errors.Join(queueErr, sink.Queue.Configure(config.Keys, format.Attributes)); err != nil {
		return nil, err
	}
	sink.FIFO = strings.HasSuffix(strings.TrimRight(location.Path, "/"), ".fifo")
	if match := regionInHost.FindStringSubmatch(location.Hostname()); match != nil && config.Region == "" {
		sink.Queue.Region = match[1]
	}
	if !awsHost.MatchString(location.Hostname()) {
		sink.FallbackEndpoint = location.Scheme + "://" + location.Host
	}
	return sink, nil
}
