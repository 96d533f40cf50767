package main

import (
	"github.com/relay/relay/internal/config"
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

var adapters = config.NewAdapters(
	config.SourceAdapter("postgres-poll", postgres.NewPoll),
	config.SourceAdapter("postgres-wal", postgres.NewWAL),
	config.SourceAdapter("dynamodb-streams", dynamostreams.New),
	config.SourceAdapter("dynamodb-kinesis", dynamostreams.NewKinesis),
	config.SinkAdapter("kafka", kafka.New),
	config.SinkAdapter("sqs", sqs.New),
	config.SinkAdapter("sns", sns.New),
	config.SinkAdapter("eventbridge", eventbridge.New),
	config.SinkAdapter("kinesis", kinesis.New),
	config.SinkAdapter("nats", nats.New),
	config.SinkAdapter("webhook", webhook.New),
	config.SinkAdapter("stdout", stdout.New),
)
