package testbed

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"

	"github.com/aws/aws-sdk-go-v2/service/sqs"
	"github.com/aws/aws-sdk-go-v2/service/sqs/types"

	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/internal/testkit"
)

// SQS is fauxqs, a third party's emulator. It needs IsolateAWS.
type SQS struct {
	Port     int
	Endpoint string

	dir     string
	process *Process
	client  *sqs.Client
}

// StartSQS calls fauxqs as a library, because its own command listens on every interface.
func StartSQS() (*SQS, error) {
	modules, err := installedFromNPM("fauxqs", "1.9.2")
	if err != nil {
		return nil, err
	}
	s := &SQS{Port: FreePort()}
	s.Endpoint = "http://" + Loopback(s.Port)
	config, err := awsx.Load(context.Background(), awsx.Options{Region: "us-east-1"})
	if err != nil {
		return nil, err
	}
	s.client = sqs.NewFromConfig(config, func(options *sqs.Options) { options.BaseEndpoint = &s.Endpoint })
	if s.dir, err = os.MkdirTemp("", "relay-sqs-"); err != nil {
		return nil, err
	}
	command := exec.Command("node", "--input-type=module", "-e",
		fmt.Sprintf(`import {buildApp} from "fauxqs"; await buildApp({logger: false}).listen({host: "127.0.0.1", port: %d})`, s.Port))
	command.Dir = modules
	if s.process, err = start(command, s.dir); err != nil {
		return nil, err
	}
	return s, s.process.Await(func() error { return dialable(Loopback(s.Port)) })
}

// Close ends the emulator.
func (s *SQS) Close() {
	s.process.Stop(syscall.SIGKILL)
	_ = os.RemoveAll(s.dir)
}

// CreateQueue returns the URL of a new queue, which is FIFO if its name says so.
func (s *SQS) CreateQueue(name string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), testkit.Patience)
	defer cancel()
	attributes := map[string]string{}
	if strings.HasSuffix(name, ".fifo") {
		attributes["FifoQueue"] = "true"
	}
	created, err := s.client.CreateQueue(ctx, &sqs.CreateQueueInput{QueueName: &name, Attributes: attributes})
	if err != nil {
		return "", err
	}
	return *created.QueueUrl, nil
}

// Consume receives and deletes until the queue is empty.
func (s *SQS) Consume(url string) ([]Message, error) {
	return consume(s.client, url)
}

func consume(client *sqs.Client, url string) ([]Message, error) {
	ctx, cancel := context.WithTimeout(context.Background(), testkit.Patience)
	defer cancel()
	var messages []Message
	for {
		reply, err := client.ReceiveMessage(ctx, &sqs.ReceiveMessageInput{QueueUrl: &url, MaxNumberOfMessages: 10, MessageAttributeNames: []string{"All"}})
		if err != nil || len(reply.Messages) == 0 {
			return messages, err
		}
		var receipts []types.DeleteMessageBatchRequestEntry
		for i, received := range reply.Messages {
			attributes := map[string]string{}
			for name, attribute := range received.MessageAttributes {
				attributes[name] = *attribute.StringValue
			}
			message, err := SQSMessage(*received.Body, attributes)
			if err != nil {
				return nil, err
			}
			messages = append(messages, message)
			receipts = append(receipts, types.DeleteMessageBatchRequestEntry{Id: new(strconv.Itoa(i)), ReceiptHandle: received.ReceiptHandle})
		}
		if _, err := client.DeleteMessageBatch(ctx, &sqs.DeleteMessageBatchInput{QueueUrl: &url, Entries: receipts}); err != nil {
			return nil, err
		}
	}
}
