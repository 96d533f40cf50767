package main

import (
	"github.com/relay/relay"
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

var adapters = config.Adapters{
	Sources: map[string]config.Adapter[config.Source]{
		"postgres-poll":    adaptSource(postgres.NewPoll),
		"postgres-wal":     adaptSource(postgres.NewWAL),
		"dynamodb-streams": adaptSource(dynamostreams.New),
		"dynamodb-kinesis": adaptSource(dynamostreams.NewKinesis),
	},
	Sinks: map[string]config.Adapter[relay.Sink]{
		"kafka":       config.Adapt(kafka.New),
		"sqs":         config.Adapt(sqs.New),
		"sns":         config.Adapt(sns.New),
		"eventbridge": config.Adapt(eventbridge.New),
		"kinesis":     config.Adapt(kinesis.New),
		"nats":        config.Adapt(nats.New),
		"webhook":     config.Adapt(webhook.New),
		"stdout":      config.Adapt(stdout.New),
	},
}

func adaptSource[Keys any](build func(Keys) (relay.Source, error)) config.Adapter[config.Source] {
	return config.Adapt(func(keys Keys) (config.Source, error) {
		source, err := build(keys)
		if err != nil {
			return config.Source{}, err
		}
		return config.Source{Source: source, Store: source.Store}, nil
	})
}
