// Command saga is two services that share no database. One books a flight, the
// other takes the payment, and a failed payment cancels the booking. relay carries
// their events through SQS FIFO queues; docs/guides/saga-example.md has the steps.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"

	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/service/sqs"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/relay/relay/dedupe/pginbox"
)

// Neither service has a shutdown: each is correct wherever it is killed.
func main() {
	if err := run(context.Background(), os.Args[1:]); err != nil {
		log.Fatal("saga: ", err)
	}
}

func run(ctx context.Context, arguments []string) error {
	settings, err := config.LoadDefaultConfig(ctx)
	if err != nil {
		return err
	}
	queues := sqs.NewFromConfig(settings)
	switch {
	case len(arguments) == 2 && arguments[0] == "queue":
		return createQueue(ctx, queues, arguments[1])
	case len(arguments) == 2 && arguments[0] == "bookings":
		c, err := newConsumer(ctx, "bookings", "BOOKINGS_DB", bookingsSchema, "RESULTS_QUEUE")
		if err != nil {
			return err
		}
		go c.run(ctx, queues, settleBooking)
		return serveBookings(c.db, arguments[1])
	case len(arguments) == 1 && arguments[0] == "payments":
		c, err := newConsumer(ctx, "payments", "PAYMENTS_DB", paymentsSchema, "PAYMENTS_QUEUE")
		if err == nil {
			c.run(ctx, queues, takePayment)
		}
		return err
	}
	return errors.New("usage: saga queue NAME.fifo | bookings HOST:PORT | payments")
}

// newConsumer creates the service's tables. `relay init` creates its outbox.
func newConsumer(ctx context.Context, name, databaseVariable, schema, queueVariable string) (*consumer, error) {
	database, queue := os.Getenv(databaseVariable), os.Getenv(queueVariable)
	if database == "" || queue == "" {
		return nil, fmt.Errorf("set %s and %s to the URLs of the service's database and queue", databaseVariable, queueVariable)
	}
	db, err := pgxpool.New(ctx, database)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	// The lock waits for what a killed predecessor may still be creating.
	_, err = db.Exec(ctx, "SELECT pg_advisory_xact_lock(1);"+pginbox.Schema+schema)
	return &consumer{db: db, queue: queue, inbox: pginbox.Inbox{Consumer: name}}, err
}

// createQueue prints the queue's URL.
func createQueue(ctx context.Context, queues *sqs.Client, name string) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	// So short a visibility timeout lets you watch a killed consumer's messages come back.
	created, err := queues.CreateQueue(ctx, &sqs.CreateQueueInput{QueueName: &name, Attributes: map[string]string{"FifoQueue": "true", "VisibilityTimeout": "2"}})
	if err == nil {
		fmt.Println(*created.QueueUrl)
	}
	return err
}
