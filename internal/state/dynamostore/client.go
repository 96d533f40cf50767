package dynamostore

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/dynamodb"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/state"
)

const timeout = 5 * time.Second

// All of a route's items share a partition, which takes about 1 MB of writes a second. Once the table has
// throttled a call, writes of data keep to pacedRate for pacedFor. That leaves room for the lease's renewals.
const (
	pacedRate = 800 << 10
	pacedFor  = 30 * time.Second
	// writeUnit is the least that DynamoDB counts for a write.
	writeUnit = 1 << 10
	// dataRetryTime is how long one write of data is retried while it is throttled.
	dataRetryTime = 30 * time.Second
)

// A throttled call on the head is retried sooner than a write of data, so that it gets the capacity first.
var (
	headBackoff = backoff.Policy{Base: 20 * time.Millisecond, Max: 100 * time.Millisecond}
	dataBackoff = backoff.Policy{Base: 200 * time.Millisecond, Max: 3 * time.Second}
)

var (
	// errConflict means that a write's condition did not hold.
	errConflict = errors.New("the route's state keeps changing")
	errNoTable  = errors.New("there is no state table")
)

// client connects on demand, and paces writes. Any goroutine may use it.
type client struct {
	table Table

	mutex sync.Mutex
	sdk   *dynamodb.Client
	// throttledAt is when the table last throttled a call, and nextWrite is when the next paced write may begin.
	throttledAt, nextWrite time.Time
}

// partition returns the items of a route.
func (c *client) partition(route string) partition {
	return partition{client: c, table: &c.table.Name, id: c.table.Owner + "/" + route}
}

func (c *client) connect(ctx context.Context) (sdk *dynamodb.Client, err error) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.sdk == nil {
		c.sdk, err = c.table.connect(ctx)
	}
	return c.sdk, err
}

func (c *client) disconnect() {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.sdk = nil
}

// reserve counts a write of so many bytes against the pace, and returns how long that write must wait.
func (c *client) reserve(bytes int) time.Duration {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if time.Since(c.throttledAt) > pacedFor {
		return 0
	}
	wait := max(0, time.Until(c.nextWrite))
	c.nextWrite = time.Now().Add(wait + time.Duration(bytes+writeUnit)*time.Second/pacedRate)
	return wait
}

// operation is a method of the SDK's client.
type operation[In, Out any] = func(*dynamodb.Client, context.Context, In, ...func(*dynamodb.Options)) (Out, error)

func isThrottled(err error) bool { return relay.ResultOf(err).Outcome == relay.Throttled }

// call is for a read, or a write to the head. It retries a throttled call, which has changed nothing, within the timeout.
func call[In, Out any](ctx context.Context, c *client, method operation[In, Out], input In) (Out, error) {
	began := time.Now()
	for failures := 1; ; failures++ {
		output, err := callOnce(ctx, c, timeout, method, input)
		if !isThrottled(err) || time.Since(began) > timeout/2 || !backoff.Sleep(ctx, headBackoff.Delay(failures)) {
			return output, err
		}
	}
}

// callPaced is for a put or a delete of an item with so many bytes of data. It retries a throttled
// call by itself, so that the event or checkpoint of which the item is a part need not start again.
func callPaced[In, Out any](ctx context.Context, c *client, bytes int, method operation[In, Out], input In) (output Out, err error) {
	began := time.Now()
	for failures := 1; backoff.Sleep(ctx, c.reserve(bytes)); failures++ {
		output, err = callOnce(ctx, c, state.TransferTime(timeout, bytes), method, input)
		if !isThrottled(err) || time.Since(began) > dataRetryTime || !backoff.Sleep(ctx, dataBackoff.Delay(failures)) {
			return output, err
		}
	}
	return output, ctx.Err()
}

// callOnce makes one call within the timeout, and classifies its error.
func callOnce[In, Out any](ctx context.Context, c *client, timeout time.Duration, method operation[In, Out], input In) (output Out, err error) {
	sdk, err := c.connect(ctx)
	if err != nil {
		return output, err
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	output, err = method(sdk, ctx, input)
	switch code := awsx.Code(err); {
	case err == nil:
		return output, nil
	case code == "ConditionalCheckFailedException":
		return output, errConflict
	case code == "ResourceNotFoundException":
		return output, relay.Misconfigured.Wrap(fmt.Errorf("%w %s in %s; run `relay init`", errNoTable, c.table.Name, sdk.Options().Region))
	}
	outcome := awsx.Outcome(err)
	if outcome == relay.Throttled {
		c.mutex.Lock()
		c.throttledAt = time.Now()
		c.mutex.Unlock()
	}
	if outcome == relay.Broken || outcome == relay.Misconfigured {
		c.disconnect() // New credentials may fix it.
	}
	return output, outcome.Wrap(fmt.Errorf("state table %s: %w", c.table.Name, err))
}
