// Command relay carries events from a database's outbox to message brokers.
package main

import (
	"github.com/relay/relay/cli"
	"github.com/relay/relay/sink/eventbridge"
	"github.com/relay/relay/sink/kafka"
	"github.com/relay/relay/sink/kinesis"
	"github.com/relay/relay/sink/nats"
	"github.com/relay/relay/sink/sns"
	"github.com/relay/relay/sink/sqs"
	"github.com/relay/relay/sink/stdout"
	"github.com/relay/relay/sink/webhook"
	"github.com/relay/relay/source/dynamostreams"
	"github.com/relay/relay/source/postgres"
)

// version is set by the linker in release builds.
var version string

var builtIn = []cli.Adapter{
	cli.Source("postgres-poll", postgres.NewPoll),
	cli.Source("postgres-wal", postgres.NewWAL),
	cli.Source("dynamodb-streams", dynamostreams.New),
	cli.Source("dynamodb-kinesis", dynamostreams.NewKinesis),
	cli.Sink("kafka", kafka.New),
	cli.Sink("sqs", sqs.New),
	cli.Sink("sns", sns.New),
	cli.Sink("eventbridge", eventbridge.New),
	cli.Sink("kinesis", kinesis.New),
	cli.Sink("nats", nats.New),
	cli.Sink("webhook", webhook.New),
	cli.Sink("stdout", stdout.New),
}

func main() {
	cli.Version = version
	cli.Main(builtIn...)
}
