// Command embedded runs relay inside a program, and hands each event of the outbox to a Go function.
//
//	DATABASE_URL=postgres://localhost/app go run ./examples/embedded
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/relay/relay"
	"github.com/relay/relay/engine"
	"github.com/relay/relay/source/postgres"
)

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	source, err := postgres.NewPoll(postgres.PollConfig{URL: os.Getenv("DATABASE_URL")})
	if err != nil {
		return err
	}
	relayer, err := engine.New(engine.Config{Pipelines: []engine.Pipeline{{
		Name:   "flights",
		Source: source,
		Sinks:  []engine.Sink{{Name: "seats", Sink: engine.SinkFunc(printSeat)}},
	}}})
	if err != nil {
		return err
	}
	if _, err := relayer.Init(ctx); err != nil {
		return err
	}
	return relayer.Run(ctx)
}

// printSeat gets each flight's events in order. Calls for different flights run concurrently.
func printSeat(_ context.Context, event *relay.Event) error {
	var booking struct{ Seat string }
	if err := json.Unmarshal(event.Payload, &booking); err != nil || booking.Seat == "" {
		return relay.Rejected.Wrap(errors.New("the payload has no seat")) // A retry cannot help, so relay parks the event.
	}
	_, err := fmt.Println(event.AggregateID, booking.Seat)
	return err // relay retries after any other error.
}
