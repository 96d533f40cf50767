package dynamostreams_test

import (
	"context"
	"errors"
	"flag"
	"io"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakestreams"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/internal/testkit/history"
	"github.com/relay/relay/source/dynamostreams"
)

func TestMain(m *testing.M) {
	// These tests mostly wait for polls, so more may run at once than there are cores.
	_ = flag.Set("test.parallel", "8") // The command line still overrides it.
	testbed.Main(m)
}

const window = 300 * time.Millisecond

func quick(table, endpoint string) dynamostreams.TableConfig {
	return dynamostreams.TableConfig{Table: table, Region: "us-east-1", Endpoint: endpoint, PollInterval: 100 * time.Millisecond}
}

// consumer plays a route: it reads from a position, and keeps what it has read.
type consumer struct {
	*fakestreams.Stream
	t          *testing.T
	source     relay.Source
	batchBytes int
	at         relay.Position
	reader     relay.Reader
	events     []*relay.Event
	// stuck keeps positions from being confirmed.
	stuck bool

	mutex   sync.Mutex
	metrics map[string]float64
}

func consume(t *testing.T, source relay.Source) *consumer {
	c := &consumer{t: t, source: source, batchBytes: 1 << 20, metrics: map[string]float64{}}
	t.Cleanup(c.close)
	return c
}

// onFake begins at the earliest record of a new stream.
func onFake(t *testing.T, options fakestreams.Options, change ...func(*dynamostreams.Config)) *consumer {
	t.Parallel()
	stream := testbed.Own(fakestreams.Start(options))(t)
	config := dynamostreams.Config{TableConfig: quick(fakestreams.Table, stream.Endpoint), EmptyPages: 5}
	for _, apply := range change {
		apply(&config)
	}
	source, err := dynamostreams.New(config)
	if options.Kinesis {
		source, err = dynamostreams.NewKinesis(dynamostreams.KinesisConfig{TableConfig: config.TableConfig, ReorderWindow: window})
	}
	c := consume(t, testkit.Must(source, err)(t))
	c.Stream = stream
	c.locate(relay.Earliest)
	return c
}

// onBoth runs a test on DynamoDB Streams and on Kinesis.
func onBoth(t *testing.T, shards int, test func(*testing.T, *consumer)) {
	t.Parallel()
	for name, kinesis := range map[string]bool{"streams": false, "kinesis": true} {
		t.Run(name, func(t *testing.T) { test(t, onFake(t, fakestreams.Options{Shards: shards, Kinesis: kinesis})) })
	}
}

func (c *consumer) locate(point relay.Point) {
	c.close()
	c.at = testkit.Must(c.source.Start(c.t.Context(), "", point))(c.t)
}

func (c *consumer) report(metric relay.Metric, value float64) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if strings.HasSuffix(metric.Name, "_total") {
		value += c.metrics[metric.Name]
	}
	c.metrics[metric.Name] = value
}

func (c *consumer) metric(name string) float64 {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.metrics[name]
}

func (c *consumer) open(route string, until relay.Position) (err error) {
	c.close()
	c.reader, err = c.source.Open(c.t.Context(), relay.ReadOptions{
		Route: route, From: c.at, Until: until, Generation: 1, BatchBytes: c.batchBytes,
		Log: slog.New(slog.DiscardHandler), Report: c.report, Fail: func(err error) { c.t.Error(err) },
	})
	return err
}

func (c *consumer) close() {
	if c.reader != nil {
		c.reader.Close()
		c.reader = nil
	}
}

// read takes batches, from a new reader if there is none, until done or an error.
func (c *consumer) read(done func(relay.Batch) bool) error {
	if c.reader == nil {
		if err := c.open("route", ""); err != nil {
			return err
		}
	}
	// The patience counts from the last event, so that a slow machine has time for a large backlog.
	ctx, cancel := context.WithCancel(c.t.Context())
	defer cancel()
	patience := time.AfterFunc(testkit.Patience, cancel)
	defer patience.Stop()
	for {
		batch, err := c.reader.Next(ctx)
		if err != nil {
			c.close()
			return err
		}
		if len(batch.Events) > 0 {
			patience.Reset(testkit.Patience)
		}
		if c.events, c.at = append(c.events, batch.Events...), batch.Position; !c.stuck {
			c.reader.Commit(relay.Committed{Position: c.at})
		}
		if done(batch) {
			return nil
		}
	}
}

func (c *consumer) until(done func() bool) {
	c.t.Helper()
	if !done() {
		testkit.Check(c.t, c.read(func(relay.Batch) bool { return done() }))
	}
}

func (c *consumer) await(events int) {
	c.t.Helper()
	c.until(func() bool { return len(c.events) >= events })
}

// passTime reads until the position has all that was written so far before it.
func (c *consumer) passTime() {
	c.t.Helper()
	end := testkit.Must(c.source.End(c.t.Context()))(c.t)
	c.until(func() bool { return c.source.Reached(c.at, end) })
}

// drain is `relay run --drain`.
func (c *consumer) drain() {
	c.t.Helper()
	testkit.Check(c.t, c.open("route", testkit.Must(c.source.End(c.t.Context()))(c.t)))
	if err := c.read(func(relay.Batch) bool { return false }); !errors.Is(err, io.EOF) {
		c.t.Fatal(err)
	}
}

func (c *consumer) expectIDs(want ...string) {
	c.t.Helper()
	var got []string
	for _, event := range c.events {
		got = append(got, event.ID)
	}
	if !slices.Equal(got, want) {
		c.t.Fatalf("got %v, want %v", got, want)
	}
}

// audit drains, and expects each booking once, in order, and with a mark of its own.
func (c *consumer) audit() {
	c.t.Helper()
	c.drain()
	marks := map[relay.Mark]bool{}
	var deliveries []history.Delivery
	for _, event := range c.events {
		marks[event.Mark] = true
		deliveries = append(deliveries, history.Delivery{ID: event.ID, Aggregate: event.AggregateID, Sequence: event.Sequence})
	}
	report := history.Check(c.Committed(), deliveries)
	if testkit.Check(c.t, report.Err()); report.Repeated > 0 || len(marks) != len(c.events) {
		c.t.Fatalf("%v; %d marks", report, len(marks))
	}
}

// expectGap reads up to a gap, which a reset must then see too.
func (c *consumer) expectGap(text string) {
	c.t.Helper()
	for _, err := range []error{c.read(func(relay.Batch) bool { return false }), c.open("", "")} {
		if !errors.Is(err, relay.ErrGap) || !strings.Contains(err.Error(), text) {
			c.t.Fatalf("got %v, want a gap with %q", err, text)
		}
	}
}

func keys(count int) (names []string) {
	for i := range count {
		names = append(names, "k"+strconv.Itoa(i))
	}
	return names
}
