// Package integration tests the relay binary against real services.
package integration

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/relay/relay/dedupe"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakesqs"
	"github.com/relay/relay/integration/testbed/flights"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/internal/testkit/history"
)

var binary string

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "relay-binary-")
	if err == nil {
		defer os.RemoveAll(dir)
		binary, err = testbed.BuildRelay(dir)
	}
	if err != nil {
		panic(err)
	}
	testbed.Main(m)
}

// destination is a sink's YAML, and a way to read it back once.
type destination struct {
	yaml string
	read func() ([]testbed.Message, error)
}

func kafkaTopic(t *testing.T, broker *testbed.Kafka, address string) destination {
	topic := testbed.Name(t)
	testkit.Check(t, broker.CreateTopic(topic, 6))
	return destination{
		fmt.Sprintf("type: kafka, brokers: [%q], topic: %s", address, topic),
		func() ([]testbed.Message, error) { return broker.Read(topic) },
	}
}

func sharedTopic(t *testing.T) destination {
	broker := testbed.SharedKafka(t)
	return kafkaTopic(t, broker, broker.Address)
}

func emulatedQueue(t *testing.T) destination {
	emulator := testbed.SharedSQS(t)
	url := testkit.Must(emulator.CreateQueue(testbed.Name(t) + ".fifo"))(t)
	return destination{
		fmt.Sprintf("type: sqs, queue_url: %q, endpoint: %q", url, emulator.Endpoint),
		func() ([]testbed.Message, error) { return emulator.Consume(url) },
	}
}

// fakeQueue is a standard queue unless its name says otherwise, so it shows every repeat.
func fakeQueue(t *testing.T, name string) (*fakesqs.Queue, destination) {
	queue := testbed.Own(fakesqs.Start(name, fakesqs.Behaviour{}))(t)
	return queue, destination{fmt.Sprintf("type: sqs, queue_url: %q, endpoint: %q, backoff: {base: 10ms, max: 200ms}", queue.URL, queue.Endpoint), queue.Read}
}

// deployment is a database and a relay.yaml with the pipeline "app", whose sinks are s1, s2 and so on.
type deployment struct {
	*testbed.Database
	t     *testing.T
	dir   string
	lease string
	// pipelineKeys is a further line for the pipeline.
	pipelineKeys string
	// program is run instead of the checkout's binary, unless it is empty.
	program string
}

func newDeployment(t *testing.T, server *testbed.Postgres) *deployment {
	return &deployment{Database: testbed.NewDatabase(t, server), t: t, dir: t.TempDir()}
}

func deploy(t *testing.T, sinks ...destination) *deployment {
	return deployOn(t, testbed.SharedPostgres(t), sinks...)
}

func deployOn(t *testing.T, server *testbed.Postgres, sinks ...destination) *deployment {
	d := newDeployment(t, server)
	d.configure(polling(d.URL), sinks...)
	d.expect(0, "init")
	return d
}

func polling(url string) string { return fmt.Sprintf("type: postgres-poll, url: %q", url) }

func (d *deployment) configure(source string, sinks ...destination) {
	config := fmt.Sprintf("listen: off\nlease: %s\npipelines:\n  app:\n    source: {%s}\n    sinks:\n", cmp.Or(d.lease, "1s"), source)
	for i, sink := range sinks {
		config += fmt.Sprintf("      s%d: {%s}\n", i+1, sink.yaml)
	}
	config += "    " + d.pipelineKeys + "\n"
	testkit.Check(d.t, os.WriteFile(filepath.Join(d.dir, "relay.yaml"), []byte(config), 0o600))
}

// process is one run of the binary. A daemon serves HTTP on port.
type process struct {
	*testbed.Command
	t    *testing.T
	port int
}

func (d *deployment) start(arguments ...string) *process {
	d.t.Helper()
	p := &process{Command: testkit.Must(testbed.StartCommand(d.dir, cmp.Or(d.program, binary), arguments...))(d.t), t: d.t}
	d.t.Cleanup(func() {
		if p.Stop(syscall.SIGKILL); d.t.Failed() {
			d.t.Logf("relay %s:\n%s", strings.Join(arguments, " "), p.Log())
		}
	})
	return p
}

func (d *deployment) daemon() *process {
	d.t.Helper()
	port := testbed.FreePort()
	p := d.start("run", "--listen", testbed.Loopback(port))
	p.port = port
	return p
}

// expect runs a command to its end.
func (d *deployment) expect(status int, arguments ...string) *process {
	d.t.Helper()
	p := d.start(arguments...)
	if got := p.Wait(); got != status {
		d.t.Fatalf("relay %s exited %d, want %d", strings.Join(arguments, " "), got, status)
	}
	return p
}

func (d *deployment) drain() *process {
	d.t.Helper()
	return d.expect(0, "run", "--drain")
}

func (p *process) await(check func() error) {
	p.t.Helper()
	testkit.Check(p.t, p.Await(check))
}

func (p *process) awaitLog(text string) {
	p.t.Helper()
	p.await(func() error { return contains(p.Log(), text) })
}

func contains(text, part string) error {
	if !strings.Contains(text, part) {
		return fmt.Errorf("no %q in %q", part, text)
	}
	return nil
}

func (p *process) awaitMetric(name string, holds func(float64) bool, labels ...string) {
	p.t.Helper()
	p.await(func() error {
		value, err := testbed.Metric(p.port, name, labels...)
		if err == nil && !holds(value) {
			err = fmt.Errorf("%s %v is still %v", name, labels, value)
		}
		return err
	})
}

func atLeast(least float64) func(float64) bool {
	return func(value float64) bool { return value >= least }
}

// awaitMore waits until the daemon has delivered so many more events.
func (p *process) awaitMore(events float64, labels ...string) {
	p.t.Helper()
	const delivered = "relay_events_delivered_total"
	p.awaitMetric(delivered, atLeast(0), labels...)
	p.awaitMetric(delivered, atLeast(testkit.Must(testbed.Metric(p.port, delivered, labels...))(p.t)+events), labels...)
}

func (p *process) awaitReadiness(status int, text string) {
	p.t.Helper()
	p.await(func() error {
		got, body, err := testbed.Get(p.port, "/readyz")
		if err != nil || got != status {
			return fmt.Errorf("/readyz: %d %s %w", got, body, err)
		}
		return contains(body, text)
	})
}

func (p *process) stopCleanly() {
	p.t.Helper()
	if status := p.Stop(syscall.SIGTERM); status != 0 {
		p.t.Fatalf("exit status %d after SIGTERM", status)
	}
}

func (d *deployment) awaitCheckpoint() {
	d.t.Helper()
	stored := func() string {
		return testbed.Column[string](d.Database, "SELECT concat(position, settled) FROM relay.routes")[0]
	}
	before := stored()
	testkit.Eventually(d.t, "the checkpoint moves", func() bool { return stored() != before })
}

func (d *deployment) book() *flights.App {
	return testbed.Own(flights.Start(d.URL, 10*time.Millisecond))(d.t)
}

// audit stops the writers, drains, and judges each destination.
func (d *deployment) audit(app *flights.App, destinations ...destination) (repeated int) {
	d.t.Helper()
	app.Close()
	d.drain()
	bookings := testkit.Must(app.Bookings())(d.t)
	for _, sink := range destinations {
		repeated += d.judge(bookings, testkit.Must(sink.read())(d.t))
	}
	return repeated
}

func (d *deployment) judge(committed []history.Event, messages []testbed.Message) (repeated int) {
	d.t.Helper()
	report := history.Check(committed, testbed.Deliveries(messages))
	d.t.Log(report)
	testkit.Check(d.t, report.Err())
	return report.Repeated
}

// insert commits events, each named like "a1" for its aggregate and version, and returns them.
func (d *deployment) insert(names ...string) []history.Event {
	d.t.Helper()
	var events []history.Event
	for _, name := range names {
		// RETURNING would give nothing where a trigger takes the row.
		id := dedupe.EventID(rand.Text())
		d.Exec(fmt.Sprintf("INSERT INTO outbox (id, aggregate_type, aggregate_id, event_type, payload) VALUES ('%s', 'flight', '%s', '%s', '{}')", id, name[:1], name))
		events = append(events, history.Event{ID: id, Aggregate: name[:1], Version: int64(name[1])})
	}
	return events
}

// expectOnce judges what a command printed.
func (d *deployment) expectOnce(committed []history.Event, printer *process) []testbed.Message {
	d.t.Helper()
	messages := testkit.Must(testbed.EnvelopeMessages(printer.Output()))(d.t)
	if repeated := d.judge(committed, messages); repeated > 0 {
		d.t.Fatalf("%d repeats", repeated)
	}
	return messages
}

var printed = destination{yaml: "type: stdout"}
