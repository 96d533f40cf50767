package conformance_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakestreams"
	"github.com/relay/relay/source/dynamostreams"
	"github.com/relay/relay/source/sourcetest"
)

func TestDynamoDBStreams(t *testing.T) {
	sourcetest.Run(t, func(t *testing.T) sourcetest.Fixture { return dynamoFixture(t, false) })
}

func TestDynamoDBKinesis(t *testing.T) {
	sourcetest.Run(t, func(t *testing.T) sourcetest.Fixture { return dynamoFixture(t, true) })
}

// dynamoFixture has a fake stream of two shards, and a state table in the emulator.
func dynamoFixture(t *testing.T, viaKinesis bool) sourcetest.Fixture {
	t.Parallel()
	stream := testbed.Own(fakestreams.Start(fakestreams.Options{Shards: 2, Kinesis: viaKinesis, Others: testbed.SharedMoto(t).Endpoint}))(t)
	table := dynamostreams.TableConfig{
		Table: fakestreams.Table, StateTable: testbed.Name(t), Region: "us-east-1", Endpoint: stream.Endpoint, PollInterval: 100 * time.Millisecond,
	}
	return sourcetest.Fixture{
		NewSource: func() (relay.Source, error) {
			if viaKinesis {
				return dynamostreams.NewKinesis(dynamostreams.KinesisConfig{TableConfig: table, ReorderWindow: 300 * time.Millisecond})
			}
			return dynamostreams.New(dynamostreams.Config{TableConfig: table, EmptyPages: 10})
		},
		Commit: func(_ context.Context, events []relay.Event) error {
			for _, event := range events {
				change := fmt.Sprintf(`"Keys":{"id":{"S":%[1]q}},"OldImage":{"id":{"S":%[1]q}},"NewImage":{"id":{"S":%[1]q},"outbox":{"M":{`+
					`"id":{"S":%[2]q},"aggregate_type":{"S":%[3]q},"event_type":{"S":%[4]q},"payload":{"S":%[5]q}}}}`,
					event.AggregateID, event.ID, event.AggregateType, event.Type, event.Payload)
				if viaKinesis {
					change = fakestreams.KinesisData(fakestreams.Table, change, stream.Now())
				}
				stream.Put(stream.ShardOf(event.AggregateID), change)
			}
			return nil
		},
		Discard: func(context.Context) error {
			stream.Advance(25 * time.Hour)
			return nil
		},
	}
}
