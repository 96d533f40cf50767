package awssink

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/arn"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/awsx"
)

// Destination is a queue, a topic, a stream or a bus, with the settings that every AWS sink has.
type Destination struct {
	// Kind and Name are for messages, as in "topic" and its ARN.
	Kind, Name string
	// Actions are the IAM actions that the sink needs.
	Actions string
	// Region defaults to the one in Name if that is an ARN, then to the environment's, then to FallbackRegion.
	Region, FallbackRegion string
	// Endpoint defaults to the environment's.
	Endpoint string
	RoleARN  string

	// Format is set by Configure.
	Format format.Format
}

// Configure sets Format, and validates the keys that every AWS sink has.
func (d *Destination) Configure(keys format.Keys, binding format.Binding) error {
	var formatErr, regionErr error
	d.Format, formatErr = format.New(keys, binding)
	_, endpointErr := awsx.CheckURL("endpoint", d.Endpoint)
	if named := d.regionInName(); named != "" && d.Region != "" && named != d.Region {
		regionErr = &relay.ConfigError{Key: "region", Problem: fmt.Sprintf("the %s's ARN is in %s; remove this key", d.Kind, named)}
	}
	return errors.Join(formatErr, endpointErr, regionErr, awsx.CheckRole("role_arn", d.RoleARN))
}

func (d *Destination) regionInName() string {
	parsed, _ := arn.Parse(d.Name) // A plain name has no region.
	return parsed.Region
}

// Load returns what a new writer needs: the config for its client, and its encoder.
func (d *Destination) Load(ctx context.Context, options relay.WriteOptions) (aws.Config, format.Encoder, error) {
	settings := awsx.Options{
		Region: cmp.Or(d.Region, d.regionInName()), FallbackRegion: d.FallbackRegion, RoleARN: d.RoleARN, Connections: options.Calls,
	}
	if d.Endpoint != "" {
		settings.FallbackRegion = "us-east-1" // Any region will do for an emulator.
	}
	config, err := awsx.Load(ctx, settings)
	if err != nil {
		return config, nil, err
	}
	if config.Region == "" {
		return config, nil, relay.Misconfigured.Wrap(errors.New("no AWS region; add the key region, or set AWS_REGION"))
	}
	encoder, err := d.Format.NewEncoder(ctx, options)
	return config, encoder, err
}

// WarnIfNoEventID is for a service whose messages have no headers.
func (d *Destination) WarnIfNoEventID(options relay.WriteOptions, service string) {
	if !d.Format.SelfContained() {
		options.Warn("no_event_id", service+" has no headers, so in this format consumers get no id by which to drop a repeat; "+
			"use envelope or cloudevents")
	}
}

// Explain names the destination in an error, and gives the fix for a misconfiguration.
func (d *Destination) Explain(outcome relay.Outcome, err error) error {
	err = fmt.Errorf("%s %s: %w", d.Kind, d.Name, err)
	if outcome == relay.Misconfigured && awsx.BlamesKMS(err) {
		err = fmt.Errorf("%w; %s", err, awsx.KMSFix("kms:GenerateDataKey and kms:Decrypt"))
	} else if outcome == relay.Misconfigured {
		err = fmt.Errorf("%w; check that the %s exists in this region, and that the credentials allow %s", err, d.Kind, d.Actions)
	}
	return outcome.Wrap(err)
}
