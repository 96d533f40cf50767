package engine_test

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"sync"

	"github.com/relay/relay"
	"github.com/relay/relay/engine"
	"github.com/relay/relay/source/sourcetest"
)

// historySource adds a History and a Provisioner to a MemorySource, which keeps every event anyway.
type historySource struct {
	sourcetest.MemorySource
	consumedBy string
}

func (s *historySource) Features() relay.SourceFeatures {
	return relay.SourceFeatures{History: s, Provisioner: s, ConsumedBy: s.consumedBy}
}

// span is a MemorySource's position, with the end of its range.
type span struct {
	Kind  string         `json:"kind"`
	Count int            `json:"count"`
	End   relay.Position `json:"end"`
}

func parseSpan(position relay.Position) (s span) {
	_ = json.Unmarshal([]byte(position), &s)
	return s
}

func withEnd(position, end relay.Position) relay.Position {
	s := parseSpan(position)
	s.End = end
	text, _ := json.Marshal(s)
	return relay.Position(text)
}

func (s *historySource) locate(ctx context.Context, request relay.RangeRequest, bound relay.Bound) relay.Position {
	position := request.Position(bound)
	if position == "" && bound.Named != "" {
		position, _ = s.Start(ctx, "", bound.Named)
	}
	return position
}

func (s *historySource) Plan(ctx context.Context, request relay.RangeRequest) (relay.Range, error) {
	return relay.Range{Position: withEnd(s.locate(ctx, request, request.From), s.locate(ctx, request, request.To))}, nil
}

func (s *historySource) Read(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	options.Until = parseSpan(options.From).End
	options.BatchBytes = 1 // No batch then goes past the end.
	reader, err := s.Open(ctx, options)
	return spanReader{Reader: reader, end: options.Until}, err
}

type spanReader struct {
	relay.Reader
	end relay.Position
}

func (r spanReader) Next(ctx context.Context) (relay.Batch, error) {
	batch, err := r.Reader.Next(ctx)
	batch.Position = withEnd(batch.Position, r.end)
	return batch, err
}

func (s *historySource) Move(ctx context.Context, request relay.RangeRequest, _ func() error) (relay.Position, error) {
	return s.locate(ctx, request, request.From), nil
}

func (*historySource) Progress(relay.Position) float64           { return 0 }
func (*historySource) Pin(context.Context, string, string) error { return nil }
func (*historySource) Cost(context.Context, relay.Savepoint) (relay.SavepointCost, error) {
	return relay.SavepointCost{WALBytes: new(int64(7))}, nil
}

func (*historySource) Setup(ctx context.Context, _ []string) ([]string, error) {
	relay.RecordCreated(ctx, "table", "outbox")
	return nil, nil
}

func (*historySource) CheckSetup(context.Context, []string, *relay.Survey) error { return nil }
func (*historySource) SetupSQL([]string) string                                  { return "CREATE TABLE outbox ();" }
func (*historySource) Teardown(context.Context, string) (bool, error)            { return false, nil }
func (*historySource) PlanTeardown(context.Context, []string) (relay.TeardownPlan, error) {
	return relay.TeardownPlan{}, nil
}

// recorder is a sink that keeps what it accepts, and can be read back.
type recorder struct {
	// fail, if it is set, runs before an event is accepted.
	fail func(*relay.Event) error

	mutex  sync.Mutex
	events []*relay.Event
}

func (r *recorder) handle(_ context.Context, event *relay.Event) error {
	if r.fail != nil {
		if err := r.fail(event); err != nil {
			return err
		}
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.events = append(r.events, event)
	return nil
}

func (r *recorder) accepted() []*relay.Event {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return slices.Clone(r.events)
}

// types lists the accepted events' types, with a star after those of a replay.
func (r *recorder) types() string {
	var types []string
	for _, event := range r.accepted() {
		types = append(types, event.Type+map[bool]string{true: "*"}[event.Replay != ""])
	}
	return fmt.Sprint(types)
}

func (*recorder) Features() relay.SinkFeatures { return relay.SinkFeatures{} }

func (r *recorder) Connect(ctx context.Context, options relay.WriteOptions) (relay.Writer, error) {
	writer, err := engine.SinkFunc(r.handle).Connect(ctx, options)
	return recorderWriter{Writer: writer, recorder: r}, err
}

type recorderWriter struct {
	relay.Writer
	recorder *recorder
}

func (w recorderWriter) Features() relay.WriterFeatures {
	return relay.WriterFeatures{Reread: func(_ context.Context, _ string, visit func(relay.Receipt) error) (relay.Coverage, error) {
		for i, event := range w.recorder.accepted() {
			if err := visit(relay.Receipt{ID: event.ID, Replayed: event.Replay != "", Written: event.Time, Offset: strconv.Itoa(i)}); err != nil {
				return relay.Coverage{}, err
			}
		}
		return relay.Coverage{}, nil
	}}
}
