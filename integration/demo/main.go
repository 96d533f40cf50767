// Command demo shows relay keeping its guarantees through a kill, and audits the result.
// With -keep it then stays up, with faults to watch on the status page.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/flights"
	"github.com/relay/relay/internal/testkit/history"
)

const (
	topic = "flight.events"
	// Each act shows this many events, and one line in every shownEvery.
	eventsPerAct, shownEvery = 1500, 300
)

func main() {
	flags := flag.NewFlagSet("demo", flag.ExitOnError)
	keep := flags.Bool("keep", false, "stay up with the status page, until Ctrl-C")
	beat := flags.Duration("beat", 5*time.Second, "with -keep, the unit of time between faults")
	port := flags.Int("port", 9642, "with -keep, the page's port, if it is free")
	if _ = flags.Parse(os.Args[1:]); flags.NArg() != 1 { // It exits on an error.
		fmt.Fprintln(os.Stderr, "usage: demo [-keep] PATH-OF-RELAY (or run `make demo`)")
		os.Exit(2)
	}
	var after *show
	if *keep {
		after = &show{beat: *beat, port: *port}
	}
	if err := run(flags.Arg(0), after); err != nil {
		fmt.Fprintln(os.Stderr, "\nThe demo failed:", err)
		os.Exit(1)
	}
}

type demo struct {
	binary, dir string
	flags       []string
	consumer    *kgo.Client
	seen        int
}

func run(binary string, after *show) (err error) {
	running, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	defer func() {
		// Ctrl-C is the way to end -keep. It reaches Postgres and relay too, so whatever was under way has failed.
		if after != nil && running.Err() != nil {
			step("Stopped")
			err = nil
		}
	}()
	step("Starting a throwaway Postgres and an in-process Kafka")
	database, err := testbed.StartPostgres()
	if err != nil {
		return err
	}
	defer database.Close()
	broker, err := testbed.StartFakeKafka()
	if err != nil {
		return err
	}
	defer broker.Close()
	if err := broker.CreateTopic(topic, 6); err != nil {
		return err
	}
	d := &demo{binary: binary, flags: []string{"--source", database.URL("postgres"), "--sink", "kafka://" + broker.Address + "/" + topic}}
	if d.dir, err = os.MkdirTemp("", "relay-demo-"); err != nil {
		return err
	}
	defer os.RemoveAll(d.dir)
	if d.consumer, err = kgo.NewClient(kgo.SeedBrokers(broker.Address), kgo.ConsumeTopics(topic)); err != nil {
		return err
	}
	defer d.consumer.Close()

	ctx, cancel := context.WithTimeout(running, 40*time.Second)
	defer cancel()
	step("relay init %s %s %s %s", d.flags[0], d.flags[1], d.flags[2], d.flags[3])
	if err := d.relayToEnd("init"); err != nil {
		return err
	}
	step("12 writers book flights; some commit late and some roll back")
	app, err := flights.Start(database.URL("postgres"), 15*time.Millisecond)
	if err != nil {
		return err
	}
	defer app.Close()
	if err := d.relayThroughKill(ctx, app); err != nil {
		return err
	}
	if err := audit(app, broker); err != nil || after == nil {
		return err
	}
	d.consumer.Close()
	return after.run(running, d, database, broker)
}

func (d *demo) relayThroughKill(ctx context.Context, app *flights.App) error {
	step("relay run")
	if err := d.act(ctx, syscall.SIGKILL); err != nil {
		return err
	}
	step("kill -9 in mid-stream; the writers carry on")
	step("relay run, again: it waits about 3 s for the dead process's lease")
	if err := d.act(ctx, syscall.SIGTERM); err != nil {
		return err
	}
	step("The writers stop; relay run --drain delivers the rest")
	app.Close()
	return d.relayToEnd("run", "--drain", "--timeout=15s", "--listen=off")
}

// act runs relay and shows events arriving, then ends it with the signal.
func (d *demo) act(ctx context.Context, ending syscall.Signal) error {
	relay, err := testbed.StartCommand(d.dir, d.binary, append([]string{"run", "--listen=off"}, d.flags...)...)
	if err != nil {
		return err
	}
	defer relay.Stop(ending)
	for goal := d.seen + eventsPerAct; d.seen < goal; {
		fetches := d.consumer.PollFetches(ctx)
		if err := fetches.Err(); err != nil {
			return fmt.Errorf("waiting for events: %w\n%s", err, relay.Log())
		}
		for record := range fetches.RecordsAll() {
			if d.seen++; d.seen%shownEvery == 1 {
				fmt.Printf("    event %4d  partition %d  %s  %s\n", d.seen, record.Partition, testbed.KafkaMessage(record).Headers["event_type"], record.Value)
			}
		}
	}
	return nil
}

func (d *demo) relayToEnd(arguments ...string) error {
	relay, err := testbed.StartCommand(d.dir, d.binary, append(arguments, d.flags...)...)
	if err == nil && relay.Wait() != 0 {
		return errors.New(relay.Log())
	}
	return err
}

func audit(app *flights.App, broker *testbed.Kafka) error {
	step("Auditing the topic against the bookings table")
	bookings, err := app.Bookings()
	if err != nil {
		return err
	}
	messages, err := broker.Read(topic)
	if err != nil {
		return err
	}
	report := history.Check(bookings, testbed.Deliveries(messages))
	fmt.Printf(`    bookings committed   %5d
    rolled back          %5d  transactions, and %d savepoints
    records in Kafka     %5d
    lost                 %5d
    phantom              %5d
    out of order         %5d
    repeated             %5d  after the kill, each with its original id
`, report.Committed, app.Rollbacks.Load(), app.Undone.Load(), report.Delivered, report.Lost, report.Phantom, report.OutOfOrder, report.Repeated)
	if err := report.Err(); err != nil {
		return err
	}
	fmt.Println("\nThe audit holds.")
	return nil
}

func step(format string, arguments ...any) { fmt.Printf("\n==> "+format+"\n", arguments...) }
