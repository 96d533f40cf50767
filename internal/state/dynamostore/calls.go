package dynamostore

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/dynamodb"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/state"
)

// All of a route's items share a partition, which takes about 1 MB of writes a second. Once the table has
// throttled a call, writes of data keep to pacedRate for pacedFor. That leaves room for the lease's renewals.
const (
	pacedRate = 800 << 10
	pacedFor  = 30 * time.Second
	// writeUnit is the least that DynamoDB counts for a write.
	writeUnit = 1 << 10
	// dataPatience is how long one write of data is repeated while it is throttled.
	dataPatience = 30 * time.Second
)

// A throttled call on the head is repeated sooner than a write of data, so that it gets the capacity first.
var (
	headBackoff = backoff.Policy{Base: 20 * time.Millisecond, Max: 100 * time.Millisecond}
	dataBackoff = backoff.Policy{Base: 200 * time.Millisecond, Max: 3 * time.Second}
)

// connection is a store's client and its pace. Several goroutines may use it.
type connection struct {
	mutex  sync.Mutex
	client *dynamodb.Client
	// throttled is when the table last throttled a call, and free is when the next paced write may begin.
	throttled, free time.Time
}

func (c *connection) connect(ctx context.Context, table Table) (client *dynamodb.Client, err error) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.client == nil {
		c.client, err = table.connect(ctx)
	}
	return c.client, err
}

func (c *connection) disconnect() {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.client = nil
}

func (c *connection) noteThrottling() {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.throttled = time.Now()
}

// reserve counts a write of so many bytes against the pace, and returns how long that write must wait.
func (c *connection) reserve(bytes int) time.Duration {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if time.Since(c.throttled) > pacedFor {
		return 0
	}
	wait := max(0, time.Until(c.free))
	c.free = time.Now().Add(wait + time.Duration(bytes+writeUnit)*time.Second/pacedRate)
	return wait
}

// method is one of a client's.
type method[Input, Output any] = func(*dynamodb.Client, context.Context, Input, ...func(*dynamodb.Options)) (Output, error)

func isThrottled(err error) bool { return relay.ResultOf(err).Outcome == relay.Throttled }

// call is for a read, or a write to the head. It repeats a throttled call, which has changed nothing, within the timeout.
func call[Input, Output any](ctx context.Context, s *store, method method[Input, Output], input Input) (Output, error) {
	for began, failures := time.Now(), 1; ; failures++ {
		output, err := callOnce(ctx, s, timeout, method, input)
		if !isThrottled(err) || time.Since(began) > timeout/2 || !backoff.Sleep(ctx, headBackoff.Delay(failures)) {
			return output, err
		}
	}
}

// callPaced is for a put or a delete of an item with so many bytes of data. It repeats a throttled
// call by itself, so that the event or checkpoint of which it is a part need not start again.
func callPaced[Input, Output any](ctx context.Context, s *store, bytes int, method method[Input, Output], input Input) (output Output, err error) {
	for began, failures := time.Now(), 1; backoff.Sleep(ctx, s.connection.reserve(bytes)); failures++ {
		output, err = callOnce(ctx, s, state.TransferTime(timeout, bytes), method, input)
		if !isThrottled(err) || time.Since(began) > dataPatience || !backoff.Sleep(ctx, dataBackoff.Delay(failures)) {
			return output, err
		}
	}
	return output, ctx.Err()
}

// callOnce makes one call within the timeout, and sorts its error.
func callOnce[Input, Output any](ctx context.Context, s *store, timeout time.Duration, method method[Input, Output], input Input) (output Output, err error) {
	client, err := s.connection.connect(ctx, s.table)
	if err != nil {
		return output, err
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	output, err = method(client, ctx, input)
	switch code := awsx.Code(err); {
	case err == nil:
		return output, nil
	case code == "ConditionalCheckFailedException":
		return output, errConflict
	case code == "ResourceNotFoundException":
		return output, relay.Misconfigured.Wrap(fmt.Errorf("%w %s in %s; run `relay init`", errNoTable, s.table.Name, client.Options().Region))
	}
	outcome := awsx.Outcome(err)
	if outcome == relay.Throttled {
		s.connection.noteThrottling()
	}
	if outcome == relay.Broken || outcome == relay.Misconfigured {
		s.connection.disconnect() // New credentials may fix it.
	}
	return output, outcome.Wrap(fmt.Errorf("state table %s: %w", s.table.Name, err))
}
