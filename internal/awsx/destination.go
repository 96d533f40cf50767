package awsx

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/arn"

	"github.com/relay/relay"
)

// Destination is a topic, a bus or a stream, and the way to it.
type Destination struct {
	// Kind and Name are for messages, as in "topic" and its ARN.
	Kind, Name string
	// Rights are the IAM actions that the sink needs.
	Rights string
	// Region defaults to the one in Name if that is an ARN, and Endpoint to the environment's.
	Region, Endpoint, RoleARN string
}

// Check validates the keys that every destination has.
func (d Destination) Check() error {
	_, err := CheckURL("endpoint", d.Endpoint)
	if named := d.namedRegion(); named != "" && d.Region != "" && named != d.Region {
		err = errors.Join(err, &relay.ConfigError{Key: "region", Problem: fmt.Sprintf("the %s's ARN is in %s; remove this key", d.Kind, named)})
	}
	return errors.Join(err, CheckRole("role_arn", d.RoleARN))
}

func (d Destination) namedRegion() string {
	parsed, _ := arn.Parse(d.Name) // A plain name has no region.
	return parsed.Region
}

// Load is the package's Load for a client that makes so many calls at once.
func (d Destination) Load(ctx context.Context, calls int) (aws.Config, error) {
	options := Options{Region: cmp.Or(d.Region, d.namedRegion()), RoleARN: d.RoleARN, Connections: calls}
	if d.Endpoint != "" {
		options.FallbackRegion = "us-east-1" // Any will do for an emulator.
	}
	config, err := Load(ctx, options)
	if err == nil && config.Region == "" {
		err = relay.Misconfigured.Wrap(errors.New("no AWS region; add the key region, or set AWS_REGION"))
	}
	return config, err
}

// Override points a client's BaseEndpoint at Endpoint, if that is set.
func (d Destination) Override(baseEndpoint **string) {
	if d.Endpoint != "" {
		*baseEndpoint = &d.Endpoint
	}
}

// Explain names the destination in an error, and gives the cure for a misconfiguration.
func (d Destination) Explain(outcome relay.Outcome, err error) error {
	err = fmt.Errorf("%s %s: %w", d.Kind, d.Name, err)
	if outcome == relay.Misconfigured && BlamesKMS(err) {
		err = fmt.Errorf("%w; %s", err, KMSFix("kms:GenerateDataKey and kms:Decrypt"))
	} else if outcome == relay.Misconfigured {
		err = fmt.Errorf("%w; check that the %s exists in this region, and that the credentials allow %s", err, d.Kind, d.Rights)
	}
	return outcome.Wrap(err)
}

// Denied reports whether a call failed for want of a right.
func Denied(err error) bool {
	return strings.Contains(Code(err), "AccessDenied") || strings.Contains(Code(err), "AuthorizationError")
}

// The pauses between a sink's Describe calls, whose quotas are low. Only tests change them.
var (
	// RecheckEvery separates two reads of a destination's settings.
	RecheckEvery = 10 * time.Second
	// ConfirmEvery keeps many routes within EventBridge's quota of 50 calls a second, which all operations but PutEvents share.
	ConfirmEvery = time.Second
)

// Recheck looks again, now and then, at settings of a destination that a reply to a write would not show.
type Recheck struct {
	every time.Duration
	look  func(context.Context) error

	mutex sync.Mutex
	due   time.Time
	fault error
}

// NewRecheck is for a look that has just passed.
func NewRecheck(every time.Duration, look func(context.Context) error) *Recheck {
	return &Recheck{every: every, look: look, due: time.Now().Add(every)}
}

// Fault looks if that is due, and returns the misconfiguration that the last answer showed.
// A look that merely fails changes nothing, and leaves the write most of its time.
func (r *Recheck) Fault(ctx context.Context) error {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if time.Now().Before(r.due) {
		return r.fault
	}
	patience := r.every
	if deadline, bounded := ctx.Deadline(); bounded {
		patience = time.Until(deadline) / 4
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err := r.look(ctx); err == nil || relay.ResultOf(err).Outcome == relay.Misconfigured {
		r.fault = err
	}
	r.due = time.Now().Add(r.every)
	return r.fault
}
