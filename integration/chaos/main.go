// Command chaos puts two instances of relay through faults, on real Postgres and
// Kafka, and judges what arrived. See docs/internals/chaos.md.
//
// A run is a series of storms, with a rest before and after each. One instance,
// the survivor, suffers every fault but death, so whatever it leaks adds up.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/relay/relay/internal/testkit"
)

// faultsPerStorm is how many faults lie between two rests of a long run.
const faultsPerStorm = 100

// goal is the least that a run does.
type goal struct {
	faults int
	events int64
}

func main() {
	var least goal
	flags := flag.NewFlagSet("chaos", flag.ExitOnError)
	seed := flags.Uint64("seed", rand.Uint64N(1e9), "draws the faults")
	flags.IntVar(&least.faults, "faults", 25, "go on until there have been so many faults")
	flags.Int64Var(&least.events, "events", 0, "go on until each source has had so many events")
	if _ = flags.Parse(os.Args[1:]); flags.NArg() != 1 { // It exits on an error.
		fmt.Fprintln(os.Stderr, "usage: chaos [-seed N] [-faults N] [-events N] PATH-OF-RELAY (or run `make chaos`)")
		os.Exit(2)
	}
	if err := run(flags.Arg(0), *seed, least); err != nil {
		fmt.Fprintf(os.Stderr, "\nThe chaos run failed: %v\nFor the same faults again: make chaos CHAOSFLAGS='-seed %d -faults %d -events %d'\n",
			err, *seed, least.faults, least.events)
		os.Exit(1)
	}
}

func run(binary string, seed uint64, least goal) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	testkit.IsolateAWS()
	binary, err := filepath.Abs(binary)
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", fmt.Sprintf("relay-chaos-%d-", seed))
	if err != nil {
		return err
	}
	notes, err := openJournal(dir)
	if err != nil {
		return err
	}
	defer notes.close()
	notes.say("Seed %d. Starting three Kafka brokers, two Postgres servers and DynamoDB's stand-ins", seed)
	w := &world{binary: binary, dir: dir, journal: notes}
	defer w.close()
	if err := w.start(); err != nil {
		return fmt.Errorf("%w\nThe logs are in %s", err, dir)
	}
	if err = w.endure(ctx, seed, least); err == nil {
		err = w.judge()
	}
	if ctx.Err() != nil {
		return fmt.Errorf("%w\nThe instances' logs are in %s", context.Cause(ctx), dir)
	}
	if err != nil {
		notes.note("failed: %v", err)
		return errors.Join(fmt.Errorf("%w\nThe evidence is in %s", err, dir), w.keepEvidence())
	}
	notes.say("Passed")
	return os.RemoveAll(dir)
}

// endure ends early if an instance does what no fault excuses.
func (w *world) endure(ctx context.Context, seed uint64, least goal) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	go func() {
		for sleep(ctx, 500*time.Millisecond) == nil {
			if err := w.misconduct(); err != nil {
				fail(err)
			}
		}
	}()
	baseline, err := w.rest(ctx, nil)
	if err != nil {
		return err
	}
	w.journal.say("Before any fault: %s", baseline)
	weather := newWeather(w.lanes(), seed, w.journal)
	for events := int64(0); weather.total() < max(least.faults, 1) || events < least.events; {
		if err := w.endRest(); err != nil {
			return err
		}
		if err := weather.storm(ctx, min(least.faults, faultsPerStorm)); err != nil {
			return err
		}
		after, err := w.rest(ctx, &baseline)
		if err == nil {
			events, err = w.fewestEvents(ctx)
		}
		if err != nil {
			return err
		}
		w.journal.say("After %d faults and %d events: %s", weather.total(), events, after)
	}
	w.journal.say("Faults: %s", weather)
	return nil
}
