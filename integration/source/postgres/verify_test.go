package postgres_test

import (
	"context"
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/spec"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

// deliveredSink is a sink that has the events, and can only be read back.
type deliveredSink struct{ events []*relay.Event }

func (deliveredSink) Features() relay.SinkFeatures { return relay.SinkFeatures{} }

type deliveredWriter struct {
	relay.Writer
	events []*relay.Event
}

func (s deliveredSink) Connect(context.Context, relay.WriteOptions) (relay.Writer, error) {
	return deliveredWriter{events: s.events}, nil
}

func (deliveredWriter) Lane(context.Context, *relay.Event) (relay.Lane, error) {
	return relay.Lane{Destination: "topic"}, nil
}

func (deliveredWriter) Close() {}

func (s deliveredWriter) Features() relay.WriterFeatures {
	return relay.WriterFeatures{Reread: s.Reread}
}

func (s deliveredWriter) Reread(_ context.Context, _ string, visit func(relay.Receipt) error) (relay.Coverage, error) {
	for i, event := range s.events {
		if err := visit(relay.Receipt{ID: event.ID, Written: time.Now(), Log: "topic", Offset: fmt.Sprint(i)}); err != nil {
			return relay.Coverage{}, err
		}
	}
	return relay.Coverage{}, nil
}

// hookedArchive calls a function between the planning of an excerpt and its reading.
type hookedArchive struct {
	relay.Source
	relay.History
	beforeRead func(relay.Position)
}

func (h hookedArchive) Features() relay.SourceFeatures {
	features := h.Source.Features()
	features.History = h
	return features
}

func (h hookedArchive) Read(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	h.beforeRead(options.From)
	return h.History.Read(ctx, options)
}

// client stores the checkpoint, and returns a client for the route.
func (w *wal) client(source relay.Source, sink relay.Sink, checkpoint relay.Checkpoint) *admin.Client {
	store := source.Store(w.route)
	w.t.Cleanup(store.Close)
	testkit.Check(w.t, store.Reset(w.t.Context(), checkpoint))
	settings := route.Config{Name: w.route, Key: w.route, Source: source, Sink: sink, Stores: source.Store, Tuning: route.Tuning{Timeout: testkit.Patience}}
	pipeline := spec.Pipeline{Source: source, Routes: []route.Config{settings}}
	return admin.NewClient(spec.Config{Pipelines: []spec.Pipeline{pipeline}}, slog.New(slog.DiscardHandler))
}

// An idle route moves its slot whenever anything in the cluster is written.
func TestVerifyFindsNoGapWhenTheSlotMovesMeanwhile(t *testing.T) {
	onWAL(t, "", func(w *wal) {
		w.begin(postgres.WALConfig{}, relay.Earliest)
		w.Exec(insert("a", "b"))
		sink := deliveredSink{events: w.expect("a b")}
		w.deliver("")
		var checkpoint relay.Checkpoint
		checkpoint.Position = w.at
		past := w.source.Features().History
		source := hookedArchive{w.source, past, func(excerpt relay.Position) {
			if w.Number(fmt.Sprintf("SELECT ('%s'::jsonb ? 'stretch')::int", excerpt)) == 1 {
				w.deliver("")
			}
		}}
		result := testkit.Must(w.client(source, sink, checkpoint).Verify(w.t.Context(), w.route, "", nil))(w.t)
		if result.Expected != 2 || result.Missing+result.Extra > 0 {
			w.t.Errorf("%+v", result)
		}
	})
}

func TestResetPreviewCountsTheEventsThatWereSentPastTheCheckpoint(t *testing.T) {
	onWAL(t, "", func(w *wal) {
		w.begin(postgres.WALConfig{}, relay.Earliest)
		w.Exec(insert("a"))
		w.deliver("a")
		var checkpoint relay.Checkpoint
		checkpoint.Position = w.at
		w.Exec(insert("stuck", "sent", "pending"))
		checkpoint.Settled = marksOf(w.expect("stuck sent pending")[1])
		plan := testkit.Must(w.client(w.source, nil, checkpoint).PlanReset(w.t.Context(), w.route, "earliest"))(w.t)
		if plan.Repeats.Events != 2 || !plan.Repeats.Complete {
			w.t.Errorf("%+v", plan.Repeats)
		}
	})
}
