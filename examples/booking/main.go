// Command booking is an application that writes a booking and its event to
// DynamoDB in one call, and a consumer that gets the event from an SQS FIFO
// queue. relay carries it from one to the other; docs/reference/dynamodb.md has the steps.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb/types"
	"github.com/aws/aws-sdk-go-v2/service/sqs"
)

const table, queue = "bookings", "bookings.fifo"

func main() {
	log.SetFlags(0)
	if err := run(os.Args[1:]); err != nil {
		log.Fatal("booking: ", err)
	}
}

func run(arguments []string) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	settings, err := config.LoadDefaultConfig(ctx)
	if err != nil {
		return err
	}
	db, queues := dynamodb.NewFromConfig(settings), sqs.NewFromConfig(settings)
	switch {
	case len(arguments) == 1 && arguments[0] == "create":
		return create(ctx, db, queues)
	case len(arguments) == 3 && arguments[0] == "book":
		return book(ctx, db, arguments[1], arguments[2])
	case len(arguments) == 1 && arguments[0] == "receive":
		return receive(ctx, queues)
	}
	return errors.New("usage: booking create | book SEAT PASSENGER | receive")
}

type attributes = map[string]types.AttributeValue

func text(value string) types.AttributeValue { return &types.AttributeValueMemberS{Value: value} }

// book stores the booking and its event together, so there is never one without the other.
func book(ctx context.Context, db *dynamodb.Client, seat, passenger string) error {
	_, err := db.PutItem(ctx, &dynamodb.PutItemInput{
		TableName:           aws.String(table),
		ConditionExpression: aws.String("attribute_not_exists(seat)"),
		Item: attributes{
			"seat":      text(seat),
			"passenger": text(passenger),
			"outbox": &types.AttributeValueMemberM{Value: attributes{
				"id":         text(rand.Text()),
				"event_type": text("SeatBooked"),
				"payload":    &types.AttributeValueMemberM{Value: attributes{"seat": text(seat), "passenger": text(passenger)}},
			}},
		},
	})
	if _, taken := errors.AsType[*types.ConditionalCheckFailedException](err); taken {
		return fmt.Errorf("seat %s is taken", seat)
	}
	return err
}

// receive waits for an event, prints it and deletes it.
func receive(ctx context.Context, queues *sqs.Client) error {
	found, err := queues.GetQueueUrl(ctx, &sqs.GetQueueUrlInput{QueueName: aws.String(queue)})
	if err != nil {
		return err
	}
	for {
		reply, err := queues.ReceiveMessage(ctx, &sqs.ReceiveMessageInput{QueueUrl: found.QueueUrl, WaitTimeSeconds: 5, MessageAttributeNames: []string{"All"}})
		if err != nil {
			return err
		}
		if len(reply.Messages) > 0 {
			message := reply.Messages[0]
			fmt.Println(aws.ToString(message.MessageAttributes["event_type"].StringValue), aws.ToString(message.Body))
			_, err := queues.DeleteMessage(ctx, &sqs.DeleteMessageInput{QueueUrl: found.QueueUrl, ReceiptHandle: message.ReceiptHandle})
			return err
		}
	}
}

// create makes the application's table and queue, and prints the queue's URL.
func create(ctx context.Context, db *dynamodb.Client, queues *sqs.Client) error {
	_, err := db.CreateTable(ctx, &dynamodb.CreateTableInput{
		TableName:            aws.String(table),
		BillingMode:          types.BillingModePayPerRequest,
		AttributeDefinitions: []types.AttributeDefinition{{AttributeName: aws.String("seat"), AttributeType: types.ScalarAttributeTypeS}},
		KeySchema:            []types.KeySchemaElement{{AttributeName: aws.String("seat"), KeyType: types.KeyTypeHash}},
	})
	if _, exists := errors.AsType[*types.ResourceInUseException](err); err != nil && !exists {
		return err
	}
	if err := dynamodb.NewTableExistsWaiter(db).Wait(ctx, &dynamodb.DescribeTableInput{TableName: aws.String(table)}, time.Minute); err != nil {
		return err
	}
	created, err := queues.CreateQueue(ctx, &sqs.CreateQueueInput{QueueName: aws.String(queue), Attributes: map[string]string{"FifoQueue": "true"}})
	if err == nil {
		fmt.Println(aws.ToString(created.QueueUrl))
	}
	return err
}
