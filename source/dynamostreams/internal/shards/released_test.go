package shards

import (
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit/released"
	"github.com/relay/relay/source/dynamostreams/internal/capture"
)

func TestReleasedPositionsOpenWhole(t *testing.T) {
	for _, kind := range []string{"dynamodb-streams", "dynamodb-kinesis"} {
		released.ExpectWholePositions(t, kind, func(stored relay.Position) (relay.Position, error) {
			at, err := parsePosition(stored, kind)
			return relay.Position(mustMarshal(at)), err
		})
	}
}

func TestReleasedMarkOfARecord(t *testing.T) {
	record, err := capture.StreamsRecord(capture.JSON(
		`{"eventName":"INSERT","dynamodb":{"ApproximateCreationDateTime":1772361296,"SequenceNumber":"123","Keys":{"id":{"S":"b1"}},"NewImage":{}}}`))
	if err != nil {
		t.Fatal(err)
	}
	source := New(Config{Capture: capture.Capture{Mode: capture.Changes, Attribute: "outbox"}})
	r := source.newReader(&client{}, position{header: header{Stream: "arn"}}, relay.ReadOptions{})
	f := r.newFetcher(&shard{progress: progress{ID: "shard-1"}})
	if got := f.convert(&record).events[0].Mark; f.at.Base != 0x64d9012c33906874 || got != (relay.Mark{Major: 0xe1254831b5c3cfb6, Minor: 1}) {
		t.Errorf("the base is %#x, and the mark %#x", f.at.Base, got)
	}
}
