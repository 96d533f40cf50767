// Package eventbridge puts events on an Amazon EventBridge bus, which keeps no order and drops no repeats.
package eventbridge

import (
	"cmp"
	"errors"
	"regexp"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/sink/eventbridge/internal/bus"
	"github.com/relay/relay/sink/internal/awssink"
)

// Config configures the sink "eventbridge". A zero value means the default.
// Credentials come from the AWS SDK's default chain.
type Config struct {
	// Bus is required: a name, such as "default", or an ARN.
	Bus string `yaml:"bus" relay:"destination,label" account:"role_arn"`
	// Format is "envelope" (the default), "cloudevents", "raw" or "debezium". The last two
	// leave out the event's id and headers.
	format.Keys `yaml:",inline" relay:"headerless"`
	// Source is each event's "source", for rules to match. The default is "relay".
	Source string `yaml:"source" relay:"content"`
	// DetailType is each event's "detail-type". It may hold {aggregate_type},
	// {event_type} and {header.NAME}. The default is "{event_type}".
	DetailType string `yaml:"detail_type" relay:"content,template"`
	// SkipBusCheck turns off the check that the bus exists, for credentials that lack DescribeEventBus. EventBridge accepts and
	// drops events for a missing bus, and without the check relay cannot notice that.
	SkipBusCheck bool `yaml:"skip_bus_check"`
	// Region is the bus's region. The default is the one in its ARN, then the environment's.
	Region string `yaml:"region" relay:"destination"`
	// Endpoint is the address to call. The default is the environment's, then the region's.
	Endpoint string `yaml:"endpoint" relay:"server"`
	// RoleARN is a role to assume. By default none is.
	RoleARN string `yaml:"role_arn"`
}

const maxSource = 256

var busName = regexp.MustCompile(`^(arn:[a-z-]+:events:[a-z0-9-]+:\d+:event-bus/)?[\w./-]{1,256}$`)

// New returns the sink. It does not connect.
func New(config Config) (relay.Sink, error) {
	source := cmp.Or(config.Source, "relay")
	detailType, detailErr := parseDetailType(cmp.Or(config.DetailType, "{event_type}"))
	destination := awssink.Destination{
		Kind: "bus", Name: config.Bus, Actions: "events:PutEvents and events:DescribeEventBus",
		Region: config.Region, Endpoint: config.Endpoint, RoleARN: config.RoleARN,
	}
	destinationErr := destination.Configure(config.Keys, format.NoHeaders)
	if err := errors.Join(checkBus(config.Bus), checkSource(source), detailErr, destinationErr); err != nil {
		return nil, err
	}
	return &bus.Sink{Bus: destination, Source: source, DetailType: detailType, SkipBusCheck: config.SkipBusCheck}, nil
}

func checkBus(name string) error {
	if strings.Contains(name, ":event-busv2/") {
		return &relay.ConfigError{Key: "bus", Problem: "an event-busv2 bus has another API, which relay does not speak; give a classic bus"}
	}
	if !busName.MatchString(name) {
		const problem = "a bus's name or ARN is required, like default or arn:aws:events:eu-west-1:123456789012:event-bus/flights"
		return &relay.ConfigError{Key: "bus", Problem: problem}
	}
	return nil
}

func checkSource(source string) error {
	if awssink.Label(source, maxSource) != source || strings.HasPrefix(source, "aws.") {
		return &relay.ConfigError{Key: "source", Problem: `give up to 256 characters that do not begin with "aws.", like com.example.flights`}
	}
	return nil
}

func parseDetailType(text string) (format.Template, error) {
	template, err := format.ParseTemplate(text)
	if err != nil {
		return nil, &relay.ConfigError{Key: "detail_type", Problem: err.Error()}
	}
	if literal, _ := template.Literal(); len([]rune(literal)) > bus.MaxDetailType {
		return nil, &relay.ConfigError{Key: "detail_type", Problem: "too long; use at most 128 characters"}
	}
	return template, nil
}
