package admin

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/sourcetest"
)

// fixture is a pipeline "p" in memory, on a simulated clock.
type fixture struct {
	*testing.T
	source *fakeSource
	// sinks are by the value of their key "topic".
	sinks  map[string]*fakeSink
	client *Client
}

// simulate takes the pipeline's keys apart from its source.
func simulate(t *testing.T, keys string, test func(*fixture)) {
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{T: t, source: &fakeSource{}, sinks: map[string]*fakeSink{}}
		f.configure(keys)
		test(f)
	})
}

const oneSink = "sinks: {s: {type: fake, topic: s}}"

// configure replaces the config, and keeps the source and its stores.
func (f *fixture) configure(keys string) {
	type sinkKeys struct {
		Topic string `yaml:"topic"`
	}
	adapters := config.NewAdapters(
		config.SourceAdapter("fake", func(struct{}) (*fakeSource, error) { return f.source, nil }),
		config.SinkAdapter("fake", func(keys sinkKeys) (*fakeSink, error) {
			f.sinks[keys.Topic] = &fakeSink{}
			return f.sinks[keys.Topic], nil
		}),
	)
	text := "pipelines: {p: {source: {type: fake}, " + keys + "}}"
	parsed := testkit.Must(config.Parse("relay.yaml", []byte(text), adapters, func(string) (string, bool) { return "", false }))(f)
	f.client = NewClient(parsed.Config, slog.New(slog.DiscardHandler))
}

// commit appends events. An id's first letter is its aggregate.
func (f *fixture) commit(ids ...string) {
	for _, id := range ids {
		f.source.Append(newEvent(id))
	}
}

func newEvent(id string) relay.Event {
	return relay.Event{ID: id, AggregateType: "order", AggregateID: id[:1], Type: "Changed", Payload: []byte("{}")}
}

// checkpoint stores the position of a route that has sent all events so far.
func (f *fixture) checkpoint(key string) {
	end := testkit.Must(f.source.End(f.Context()))(f)
	testkit.Check(f, f.source.Store(key).Reset(f.Context(), relay.Checkpoint{Position: end, Generation: 1, Scope: "first"}))
}

func (f *fixture) record() relay.RouteRecord {
	return testkit.Must(f.source.Store("p/s").Load(f.Context()))(f)
}

func (f *fixture) expectError(err error, want string) {
	f.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		f.Fatalf("got %v, want an error with %q", err, want)
	}
}

func expectEqual[Value comparable](t testing.TB, got, want Value) {
	t.Helper()
	if got != want {
		t.Fatalf("got %v, want %v", got, want)
	}
}

// fakeSource adds a History and a Provisioner to the in-memory source. It keeps a "slot" for each route and savepoint.
type fakeSource struct {
	sourcetest.MemorySource
	slots                 []string
	checkErr, teardownErr error
	capacity              relay.Capacity
	// failing is a key and a method of its store, such as "p/s Renew".
	failing string
}

func (s *fakeSource) Features() relay.SourceFeatures {
	return relay.SourceFeatures{History: s, Provisioner: s, Capacity: s.capacity}
}

func (s *fakeSource) CheckSetup(context.Context, []string, *relay.Survey) error { return s.checkErr }
func (s *fakeSource) SetupSQL(routes []string) string                           { return fmt.Sprint("CREATE ", routes) }

func (s *fakeSource) Setup(ctx context.Context, routes []string) ([]string, error) {
	for _, name := range routes {
		if !slices.Contains(s.slots, name) {
			s.slots = append(s.slots, name)
			relay.RecordCreated(ctx, "slot", name)
		}
	}
	return nil, nil
}

func (s *fakeSource) PlanTeardown(_ context.Context, names []string) (plan relay.TeardownPlan, _ error) {
	for _, name := range names {
		if slices.Contains(s.slots, name) {
			plan.Objects = append(plan.Objects, relay.Object{Kind: "slot", Name: name})
		}
	}
	return plan, nil
}

func (s *fakeSource) Teardown(_ context.Context, name string) (bool, error) {
	at := slices.Index(s.slots, name)
	if at < 0 || s.teardownErr != nil {
		return false, s.teardownErr
	}
	s.slots = slices.Delete(s.slots, at, at+1)
	return true, nil
}

func (s *fakeSource) Pin(_ context.Context, _, holder string) error {
	s.slots = append(s.slots, holder)
	return nil
}

func (*fakeSource) Progress(relay.Position) float64 { return 0 }

func (*fakeSource) Cost(context.Context, relay.Savepoint) (relay.SavepointCost, error) {
	return relay.SavepointCost{Rows: new(int64(7))}, nil
}

func (*fakeSource) Move(_ context.Context, request relay.RangeRequest, _ func() error) (relay.Position, error) {
	return request.From.Position, nil
}

// rangePosition has two positions of the in-memory source.
type rangePosition struct{ At, End relay.Position }

func (p rangePosition) encode() relay.Position {
	text, _ := json.Marshal(p)
	return relay.Position(text)
}

// Plan does not take times.
func (s *fakeSource) Plan(ctx context.Context, request relay.RangeRequest) (relay.Range, error) {
	find := func(bound relay.Bound) relay.Position {
		position := request.Position(bound)
		if bound == earliest || bound == latest {
			position, _ = s.Start(ctx, "", bound.Named)
		}
		return position
	}
	return relay.Range{Position: rangePosition{At: find(request.From), End: find(request.To)}.encode()}, nil
}

func (s *fakeSource) Read(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	var position rangePosition
	if err := json.Unmarshal([]byte(options.From), &position); err != nil {
		return nil, err
	}
	options.From = position.At
	options.BatchBytes = 1 // With one event in a batch, the reader cannot pass the range's end.
	reader, err := s.Open(ctx, options)
	return &rangeReader{Reader: reader, source: s, position: position}, err
}

type rangeReader struct {
	relay.Reader
	source   *fakeSource
	position rangePosition
}

func (r *rangeReader) Next(ctx context.Context) (relay.Batch, error) {
	if r.source.Reached(r.position.At, r.position.End) {
		return relay.Batch{}, io.EOF
	}
	batch, err := r.Reader.Next(ctx)
	r.position.At = batch.Position
	batch.Position = r.position.encode()
	return batch, err
}

// fakeSink is its own writer, and can be read back.
type fakeSink struct {
	connectErr error
	// rejects is the id of an event that the sink refuses.
	rejects string

	mutex  sync.Mutex
	events []*relay.Event
}

func (s *fakeSink) Features() relay.SinkFeatures { return relay.SinkFeatures{} }

func (s *fakeSink) Connect(context.Context, relay.WriteOptions) (relay.Writer, error) {
	return fakeWriter{s}, s.connectErr
}

func (s *fakeSink) ids() string {
	var ids []string
	for _, event := range s.events {
		ids = append(ids, event.ID)
	}
	slices.Sort(ids)
	return strings.Join(ids, " ")
}

type fakeWriter struct{ sink *fakeSink }

func (fakeWriter) Limits() relay.CallLimits { return relay.CallLimits{Events: 1, Bytes: 1 << 20} }
func (fakeWriter) Close()                   {}

func (fakeWriter) Lane(context.Context, *relay.Event) (relay.Lane, error) {
	return relay.Lane{Destination: "topic"}, nil
}

func (w fakeWriter) Publish(_ context.Context, _ relay.Lane, events []*relay.Event) []relay.Result {
	w.sink.mutex.Lock()
	defer w.sink.mutex.Unlock()
	if events[0].ID == w.sink.rejects {
		return []relay.Result{{Outcome: relay.Rejected, Err: io.ErrShortWrite}}
	}
	w.sink.events = append(w.sink.events, events[0])
	return []relay.Result{{Outcome: relay.Accepted}}
}

func (w fakeWriter) Features() relay.WriterFeatures {
	return relay.WriterFeatures{Reread: func(_ context.Context, _ string, visit func(relay.Receipt) error) (relay.Coverage, error) {
		for _, event := range w.sink.events {
			if err := visit(relay.Receipt{ID: event.ID}); err != nil {
				return relay.Coverage{}, err
			}
		}
		return relay.Coverage{}, nil
	}}
}
