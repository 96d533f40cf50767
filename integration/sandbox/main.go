// Command sandbox runs a throwaway Postgres and an in-process Kafka broker on loopback, for docs/tutorial.md.
// It prints their addresses as shell commands, and removes both on Ctrl-C.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/relay/relay/integration/testbed"
)

func main() {
	if len(os.Args) > 1 {
		fmt.Fprintln(os.Stderr, "usage: go run ./integration/sandbox")
		os.Exit(2)
	}
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "The sandbox failed:", err)
		os.Exit(1)
	}
}

func run() error {
	running, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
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

	fmt.Printf("export DATABASE_URL='%s'\n", database.URL("postgres"))
	fmt.Printf("export KAFKA_BROKERS='%s'\n", broker.Address)
	fmt.Println("# Postgres and Kafka are ready. Ctrl-C stops them and deletes their data.")
	<-running.Done()
	return nil
}
