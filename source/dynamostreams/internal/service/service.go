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

// connection has the calls to the table itself. Both kinds of stream embed it, for its part of shards.Service: Scan and Now.
type connection struct {
	table *Table
	db    *dynamodb.Client

	mutex    sync.Mutex
	keyNames []string
}

// stream is a shards.Service with what `relay init` and `relay doctor` need.
type stream interface {
	shards.Service
	// checkEnable returns what would make enable fail. The table is nil if Setup is going to create it.
	checkEnable(ctx context.Context, table *types.TableDescription) error
	enable(ctx context.Context) (advice []string, err error)
	// checkFeed reports how the table's changes get into the stream, and how many routes that serves.
	checkFeed(ctx context.Context, report *relay.Report, table *types.TableDescription, routes int)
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
	c := &connection{table: t}
	c.db = dynamodb.NewFromConfig(config, func(o *dynamodb.Options) { awsx.SetEndpoint(&o.BaseEndpoint, t.Endpoint) })
	config.HTTPClient = clockSetter{config.HTTPClient, &t.clock}
	if t.ViaKinesis {
		client := kinesis.NewFromConfig(config, func(o *kinesis.Options) { awsx.SetEndpoint(&o.BaseEndpoint, t.StreamEndpoint) })
		return c, &kinesisStream{connection: c, client: client}, nil
	}
	client := dynamodbstreams.NewFromConfig(config, func(o *dynamodbstreams.Options) { awsx.SetEndpoint(&o.BaseEndpoint, t.StreamEndpoint) })
	return c, &tableStream{connection: c, client: client}, nil
}

// errorKinds are the errors that the reader acts on. Even a missing resource is retried, since a new one may not be known everywhere yet.
var errorKinds = map[string]error{
	"ExpiredIteratorException":   shards.ErrExpired,
	"TrimmedDataAccessException": shards.ErrTrimmed,
	"ResourceNotFoundException":  shards.ErrGone,
}

// operation is a method of one of the SDK's clients.
type operation[In, Out, Option any] = func(context.Context, In, ...Option) (Out, error)

// call makes one call within the timeout, and classifies its error.
func call[In, Out, Option any](ctx context.Context, t *Table, method operation[In, Out, Option], input In, options ...Option) (Out, error) {
	ctx, cancel := context.WithTimeout(ctx, t.Timeout)
	defer cancel()
	output, err := method(ctx, input, options...)
	if err == nil {
		return output, nil
	}
	outcome := awsx.Outcome(err)
	switch code := awsx.Code(err); {
	case errorKinds[code] != nil:
		outcome = relay.Retry
		err = fmt.Errorf("%w: %w", errorKinds[code], err)
	case code == "LimitExceededException":
		outcome = relay.Throttled
	case code == "ResourceInUseException", code == "ExpiredNextTokenException":
		outcome = relay.Retry
	}
	if outcome == relay.Misconfigured && awsx.BlamesKMS(err) {
		err = fmt.Errorf("%w; %s", err, awsx.KMSFix("kms:Decrypt"))
	}
	return output, outcome.Wrap(fmt.Errorf("table %s: %w", t.Name, err))
}

// missingError is shards.ErrGone or shards.ErrUnfed, with a text of its own.
type missingError struct {
	kind error
	text string
}

func (e missingError) Error() string { return e.text }
func (e missingError) Unwrap() error { return e.kind }

func missingf(kind error, format string, arguments ...any) error {
	return relay.Misconfigured.Wrap(missingError{kind, fmt.Sprintf(format, arguments...)})
}

func (c *connection) describeTable(ctx context.Context) (*types.TableDescription, error) {
	reply, err := call(ctx, c.table, c.db.DescribeTable, &dynamodb.DescribeTableInput{TableName: &c.table.Name})
	switch {
	case errors.Is(err, shards.ErrGone):
		return nil, c.noTable()
	case err != nil:
		return nil, err
	case reply.Table == nil:
		return nil, fmt.Errorf("table %s: the reply to DescribeTable is empty; check the endpoint", c.table.Name)
	}
	return reply.Table, nil
}

func (c *connection) noTable() error {
	fix := "create it, or correct the keys table and region"
	if c.table.Mode == capture.Outbox {
		fix = "run `relay init` to create it"
	}
	return missingf(shards.ErrGone, "there is no table %s in %s; %s", c.table.Name, c.db.Options().Region, fix)
}

// Now implements shards.Service.
func (c *connection) Now() time.Time { return c.table.clock.now() }

// clock follows the Date header of the stream's replies. That is rounded down
// and takes time to arrive, so the clock is never ahead of the service's.
type clock struct {
	mutex sync.Mutex
	// The service's time was date at the local time received.
	date, received time.Time
}

func (c *clock) now() time.Time {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.received.IsZero() {
		return time.Now()
	}
	return c.date.Add(time.Since(c.received))
}

// set takes the date of a reply to a request that was sent at the given local time.
func (c *clock) set(date, sent time.Time) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	behind := date.After(c.date.Add(time.Since(c.received)))
	ahead := c.date.Add(sent.Sub(c.received)).After(date.Add(time.Second))
	if c.received.IsZero() || behind || ahead {
		c.date = date
		c.received = time.Now()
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
