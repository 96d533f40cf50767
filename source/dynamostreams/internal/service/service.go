// Package service makes the calls to DynamoDB, DynamoDB Streams and Kinesis.
package service

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb/types"
	"github.com/aws/aws-sdk-go-v2/service/dynamodbstreams"
	"github.com/aws/aws-sdk-go-v2/service/kinesis"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/source/dynamostreams/internal/capture"
	"github.com/relay/relay/source/dynamostreams/internal/shards"
)

// connections is about how many reads fit in a reader's budget.
const connections = 128

// Table is a table and the way to its changes.
type Table struct {
	Name string
	Mode capture.Mode
	AWS  awsx.Options
	// Endpoint is DynamoDB's, and StreamEndpoint that of Streams or Kinesis. Either may be empty.
	Endpoint, StreamEndpoint string
	Timeout                  time.Duration
	// ViaKinesis reads KinesisStream, or if that is empty the stream that the table feeds.
	ViaKinesis    bool
	KinesisStream string

	clock clock
}

// connection is what both kinds of stream share.
type connection struct {
	*Table
	db *dynamodb.Client

	mutex    sync.Mutex
	keyNames []string
}

// stream is a shards.Service that `relay init` can turn on.
type stream interface {
	shards.Service
	enable(ctx context.Context) (advice []string, err error)
}

// Connect loads credentials. It calls no service.
func (t *Table) Connect(ctx context.Context) (shards.Service, error) {
	_, connected, err := t.connect(ctx)
	return connected, err
}

func (t *Table) connect(ctx context.Context) (*connection, stream, error) {
	ctx, cancel := context.WithTimeout(ctx, t.Timeout)
	defer cancel()
	options := t.AWS
	options.Connections = connections
	config, err := awsx.LoadRegional(ctx, options)
	if err != nil {
		return nil, nil, err
	}
	c := &connection{Table: t, db: dynamodb.NewFromConfig(config, func(o *dynamodb.Options) { awsx.SetEndpoint(&o.BaseEndpoint, t.Endpoint) })}
	config.HTTPClient = clockSetter{config.HTTPClient, &t.clock}
	if t.ViaKinesis {
		client := kinesis.NewFromConfig(config, func(o *kinesis.Options) { awsx.SetEndpoint(&o.BaseEndpoint, t.StreamEndpoint) })
		return c, &kinesisStream{connection: c, client: client}, nil
	}
	client := dynamodbstreams.NewFromConfig(config, func(o *dynamodbstreams.Options) { awsx.SetEndpoint(&o.BaseEndpoint, t.StreamEndpoint) })
	return c, &tableStream{connection: c, client: client}, nil
}

// call makes one call within the timeout, and sorts its error.
func call[Input, Output, Option any](ctx context.Context, c *connection, method func(context.Context, Input, ...Option) (Output, error), input Input, options ...Option) (Output, error) {
	ctx, cancel := context.WithTimeout(ctx, c.Timeout)
	defer cancel()
	output, err := method(ctx, input, options...)
	if err == nil {
		return output, nil
	}
	outcome := awsx.Outcome(err)
	switch awsx.Code(err) {
	case "ExpiredIteratorException":
		outcome, err = relay.Retry, fmt.Errorf("%w: %w", shards.ErrExpired, err)
	case "TrimmedDataAccessException":
		outcome, err = relay.Retry, fmt.Errorf("%w: %w", shards.ErrTrimmed, err)
	case "ResourceNotFoundException": // What is new may not be known everywhere yet.
		outcome, err = relay.Retry, fmt.Errorf("%w: %w", shards.ErrGone, err)
	case "LimitExceededException":
		outcome = relay.Throttled
	case "ResourceInUseException", "ExpiredNextTokenException":
		outcome = relay.Retry
	}
	if outcome == relay.Misconfigured && awsx.BlamesKMS(err) {
		err = fmt.Errorf("%w; %s", err, awsx.KMSFix("kms:Decrypt"))
	}
	return output, outcome.Wrap(fmt.Errorf("table %s: %w", c.Name, err))
}

// lack is shards.ErrGone or shards.ErrUnfed, with a text of its own.
type lack struct {
	kind error
	text string
}

func (l lack) Error() string { return l.text }
func (l lack) Unwrap() error { return l.kind }

func lacking(kind error, format string, arguments ...any) error {
	return relay.Misconfigured.Wrap(lack{kind, fmt.Sprintf(format, arguments...)})
}

func (c *connection) describeTable(ctx context.Context) (*types.TableDescription, error) {
	reply, err := call(ctx, c, c.db.DescribeTable, &dynamodb.DescribeTableInput{TableName: &c.Name})
	switch {
	case errors.Is(err, shards.ErrGone):
		return nil, c.noTable()
	case err != nil:
		return nil, err
	case reply.Table == nil:
		return nil, fmt.Errorf("table %s: the reply to DescribeTable is empty; check the endpoint", c.Name)
	}
	return reply.Table, nil
}

func (c *connection) noTable() error {
	if c.Mode == capture.Outbox {
		return lacking(shards.ErrGone, "there is no table %s in %s; run `relay init` to create it", c.Name, c.db.Options().Region)
	}
	return lacking(shards.ErrGone, "there is no table %s in %s; create it, or correct the keys table and region", c.Name, c.db.Options().Region)
}

// Now implements shards.Service.
func (c *connection) Now() time.Time { return c.clock.now() }

// clock follows the Date header of the stream's replies. That is rounded down
// and takes time to arrive, so the clock is never ahead of the service's.
type clock struct {
	mutex sync.Mutex
	// told was the service's time at the local time heard.
	told, heard time.Time
}

func (c *clock) now() time.Time {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.heard.IsZero() {
		return time.Now()
	}
	return c.told.Add(time.Since(c.heard))
}

// set takes the date of a reply to a request that was sent at the given local time.
func (c *clock) set(date, sent time.Time) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	behind := date.After(c.told.Add(time.Since(c.heard)))
	ahead := c.told.Add(sent.Sub(c.heard)).After(date.Add(time.Second))
	if c.heard.IsZero() || behind || ahead {
		c.told, c.heard = date, time.Now()
	}
}

type clockSetter struct {
	next  aws.HTTPClient
	clock *clock
}

func (s clockSetter) Do(request *http.Request) (*http.Response, error) {
	sent := time.Now()
	response, err := s.next.Do(request)
	if err == nil && response.StatusCode == http.StatusOK {
		if date, err := http.ParseTime(response.Header.Get("Date")); err == nil {
			s.clock.set(date, sent)
		}
	}
	return response, err
}
