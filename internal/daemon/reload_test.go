package daemon

import (
	"context"
	"log/slog"
	"sync"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/spec"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/sourcetest"
)

// downSink never connects, which leaves its route running and retrying.
type downSink struct{}

func (downSink) Features() relay.SinkFeatures { return relay.SinkFeatures{} }

func (downSink) Connect(context.Context, relay.WriteOptions) (relay.Writer, error) {
	return nil, relay.Retry.Wrap(nil)
}

func TestReloadRestartsOnlyTheRoutesThatChanged(t *testing.T) {
	source := &sourcetest.MemorySource{}
	configOf := func(sinks ...spec.SinkDraft) spec.Config {
		for i := range sinks {
			sinks[i].Sink = downSink{}
		}
		config, faults := spec.Build(spec.Draft{Pipelines: []spec.PipelineDraft{{Name: "p", Source: source, Sinks: sinks}}})
		if faults != nil {
			t.Fatal(faults)
		}
		return config
	}
	d := New(configOf(spec.SinkDraft{Name: "tuned"}, spec.SinkDraft{Name: "changed"}, spec.SinkDraft{Name: "removed"}),
		Options{Log: slog.New(slog.DiscardHandler)})
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { d.Run(ctx) })
	defer running.Wait()
	defer cancel()
	before := d.current.Load().runners
	testkit.Eventually(t, "the route to find its state", func() bool { return before[0].key.Load() != nil })

	d.Reload(ctx, configOf(spec.SinkDraft{Name: "tuned", Tuning: route.Tuning{Rate: 5}}, spec.SinkDraft{Name: "changed", Digest: "new"}))
	after := d.current.Load().runners
	if len(after) != 2 || after[0] != before[0] || after[1] == before[1] {
		t.Fatalf("the runners %v became %v", before, after)
	}
	testkit.Eventually(t, "the old routes to stop", func() bool { return before[1].hasStopped() && before[2].hasStopped() })
	if after[0].hasStopped() || after[1].hasStopped() {
		t.Error("a route of the new config has stopped")
	}
}
