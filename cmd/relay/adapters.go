package main

import (
	"github.com/relay/relay"
	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/state/pgstore"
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
		"postgres-poll": config.Adapt(func(keys postgres.PollConfig) (config.Source, error) {
			source, err := postgres.NewPoll(keys)
			return withPostgresState(source, keys.URL, keys.Login, err)
		}),
		"postgres-wal": config.Adapt(func(keys postgres.WALConfig) (config.Source, error) {
			source, err := postgres.NewWAL(keys)
			return withPostgresState(source, keys.URL, keys.Login, err)
		}),
		"dynamodb-streams": withOwnState(dynamostreams.New),
		"dynamodb-kinesis": withOwnState(dynamostreams.NewKinesis),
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

func withPostgresState(source relay.Source, url string, login postgres.Login, err error) (config.Source, error) {
	if err != nil {
		return config.Source{}, err
	}
	stores, err := pgstore.FactoryWithLogin(url, pgdb.Login(login))
	return config.Source{Source: source, Store: stores}, err
}
