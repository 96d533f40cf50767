package engine_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/relay/relay"
	"github.com/relay/relay/engine"
	"github.com/relay/relay/source/sourcetest"
)

// A rejected event is parked, and holds up its own aggregate until an operator skips it.
func Example() {
	source := &sourcetest.MemorySource{}
	source.Append(relay.Event{AggregateID: "RL101", Type: "Garbled"}, relay.Event{AggregateID: "RL101", Type: "Booked"})
	handle := engine.SinkFunc(func(_ context.Context, event *relay.Event) error {
		if event.Type != "Booked" {
			return relay.Rejected.Wrap(errors.New("unknown type"))
		}
		fmt.Println("delivered", event.ID)
		return nil
	})
	relayer, err := engine.New(engine.Config{
		Log:       slog.New(slog.DiscardHandler),
		Pipelines: []engine.Pipeline{{Name: "flights", Source: source, Sinks: []engine.Sink{{Name: "seats", Sink: handle}}}},
	})
	if err != nil {
		log.Fatal(err)
	}
	ctx := context.Background()
	if err := errors.Join(relayer.Drain(ctx), skipFirstParked(ctx, relayer), relayer.Drain(ctx)); err != nil {
		log.Fatal(err)
	}
	// Output:
	// skipping event-1: unknown type
	// delivered event-2
}

func skipFirstParked(ctx context.Context, relayer *engine.Engine) error {
	parked, err := relayer.ListParked(ctx, "flights/seats")
	if err != nil || len(parked) == 0 {
		return err
	}
	fmt.Printf("skipping %s: %s\n", parked[0].ID, parked[0].Reason)
	return relayer.SkipParked(ctx, "flights/seats", parked[0].ID)
}

func ExampleEngine_Handler() {
	var relayer *engine.Engine // From engine.New.

	mux := http.NewServeMux()
	mux.Handle("/relay/", http.StripPrefix("/relay", relayer.Handler()))
	all := prometheus.Gatherers{prometheus.DefaultGatherer, relayer.Metrics()}
	mux.Handle("/metrics", promhttp.HandlerFor(all, promhttp.HandlerOpts{}))
}
