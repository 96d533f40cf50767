package dynamostreams_test

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb/types"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakestreams"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/dynamostreams"
)

type item = map[string]types.AttributeValue

func text(value string) types.AttributeValue { return &types.AttributeValueMemberS{Value: value} }

func setUp(ctx context.Context, source relay.Source) ([]string, error) {
	return source.Features().Provisioner.Setup(ctx, nil)
}

func TestScanResumesAndEndsInTheCurrentState(t *testing.T) {
	t.Parallel()
	moto := testbed.SharedMoto(t)
	table, want := moto.NewTable(t, "flight", "seat"), map[string]string{}
	key := func(seat int) item {
		return item{"flight": text("RL" + strconv.Itoa(seat%40)), "seat": text(strconv.Itoa(seat))}
	}
	write := func(seat int, status string) {
		written := key(seat)
		written["status"], want[strconv.Itoa(seat)] = text(status), status
		testkit.Must(moto.Client.PutItem(t.Context(), &dynamodb.PutItemInput{TableName: &table, Item: written}))(t)
	}
	const seats = 250
	for seat := range seats {
		write(seat, "free")
	}
	config := dynamostreams.Config{TableConfig: quick(table, moto.Endpoint), EmptyPages: 3}
	config.Capture, config.ScanSegments = "changes", 2
	c := consume(t, testkit.Must(dynamostreams.New(config))(t))
	testkit.Must(setUp(t.Context(), c.source))(t)
	c.batchBytes = 16 << 10
	c.locate(relay.Earliest)
	for round := range 4 {
		c.await(len(c.events) + 1)
		c.close()
		write(round, "booked")
		write(seats-1-round, "booked")
	}
	if !strings.Contains(string(c.at), "segment-1") {
		t.Fatalf("the scan was not interrupted: %s", c.at)
	}
	c.await(seats)
	testkit.Must(moto.Client.DeleteItem(t.Context(), &dynamodb.DeleteItemInput{TableName: &table, Key: key(7)}))(t)
	delete(want, "7")
	c.drain()

	got, sequences, counts := map[string]string{}, map[string]string{}, map[string]int{}
	for _, event := range c.events {
		var change struct{ Before, After map[string]string }
		testkit.Check(t, json.Unmarshal(event.Payload, &change))
		if delete(got, change.Before["seat"]); change.After != nil {
			got[change.After["seat"]] = change.After["status"]
		}
		if event.Sequence <= sequences[event.AggregateID] || len(event.Sequence) != len(c.events[0].Sequence) {
			t.Errorf("%s: sequence %s after %s", event.AggregateID, event.Sequence, sequences[event.AggregateID])
		}
		sequences[event.AggregateID] = event.Sequence
		counts[event.Type]++
	}
	if !maps.Equal(got, want) || !maps.Equal(counts, map[string]int{"snapshot": seats, "update": 8, "delete": 1}) {
		t.Errorf("%v\ngot  %v\nwant %v", counts, got, want)
	}

	// After the first hundred items, of over 60 bytes each, the scan must wait. A slow machine only waits longer.
	config.ScanSegments, config.ScanRate = 1, 6000
	slow := consume(t, testkit.Must(dynamostreams.New(config))(t))
	slow.locate(relay.Earliest)
	began := time.Now()
	if slow.await(101); time.Since(began) < time.Second {
		t.Error("the scan ignored its rate")
	}
	for _, event := range c.events {
		if event.ID == slow.events[50].ID {
			t.Errorf("two scans gave the id %s", event.ID)
		}
	}
}

func TestSetupSaysWhatIsWrong(t *testing.T) {
	t.Parallel()
	moto := testbed.SharedMoto(t)
	expect := func(table, capture, fix string) {
		t.Helper()
		config := dynamostreams.Config{TableConfig: quick(table, moto.Endpoint)}
		config.Capture = capture
		source := testkit.Must(dynamostreams.New(config))(t)
		_, err := setUp(t.Context(), source)
		_, runErr := source.Start(t.Context(), "", relay.Earliest)
		for _, err := range []error{err, runErr} {
			if (err == nil) != (fix == "") || err != nil && (relay.ResultOf(err).Outcome != relay.Misconfigured || !strings.Contains(err.Error(), fix)) {
				t.Errorf("capture %s: got %v, want %q", capture, err, fix)
			}
		}
	}
	expect("missing", "attribute", "there is no table missing in us-east-1")
	expect(testbed.Name(t), "outbox", "")

	table := moto.NewTable(t, "id")
	testkit.Must(moto.Client.UpdateTable(t.Context(), &dynamodb.UpdateTableInput{
		TableName: &table, StreamSpecification: &types.StreamSpecification{StreamEnabled: new(true), StreamViewType: types.StreamViewTypeNewImage},
	}))(t)
	expect(table, "attribute", "has the view type NEW_IMAGE, and capture: attribute needs NEW_AND_OLD_IMAGES")
	expect(table, "changes", "StreamEnabled=false")
	expect(table, "outbox", "")
}

func TestSetupMakesTheTableFeedKinesis(t *testing.T) {
	t.Parallel()
	stream := testbed.Own(fakestreams.Start(fakestreams.Options{Shards: 1, Kinesis: true, Others: testbed.SharedMoto(t).Endpoint}))(t)
	stream.TurnOff()
	source := testkit.Must(dynamostreams.NewKinesis(dynamostreams.KinesisConfig{TableConfig: quick(fakestreams.Table, stream.Endpoint), Stream: fakestreams.Table}))(t)
	const enable = "EnableKinesisStreamingDestination"
	stream.Intercept(func(operation, _ string) string { return map[string]string{enable: "AccessDeniedException"}[operation] })
	if _, err := setUp(t.Context(), source); err == nil || !strings.Contains(err.Error(), "aws dynamodb enable-kinesis-streaming-destination") {
		t.Errorf("without the permission: %v", err)
	}
	stream.Intercept(nil)
	for range 2 {
		if advice, err := setUp(t.Context(), source); err != nil || advice != nil || stream.Calls(enable) != 2 {
			t.Errorf("%v, %v, %d calls", advice, err, stream.Calls(enable))
		}
	}
}

func TestBadConfigNamesItsKey(t *testing.T) {
	type config = dynamostreams.KinesisConfig
	for key, spoil := range map[string]func(*config){
		"table":              func(c *config) { c.Table = "arn:aws:dynamodb:us-east-1:123456789012:table/bookings" },
		"state_table":        func(c *config) { c.StateTable = c.Table },
		"capture":            func(c *config) { c.Capture = "messages" },
		"attribute":          func(c *config) { c.Capture, c.Attribute = "changes", "events" },
		"without_event_type": func(c *config) { c.WithoutEventType = "ignore" },
		"scan":               func(c *config) { c.Scan = "maybe" },
		"scan_segments":      func(c *config) { c.Capture, c.ScanSegments = "changes", 1000 },
		"poll_interval":      func(c *config) { c.PollInterval = time.Hour },
		"endpoint":           func(c *config) { c.Endpoint = "http://me:hunter2@localhost" },
		"stream_endpoint":    func(c *config) { c.StreamEndpoint = "localhost:1" },
		"role_arn":           func(c *config) { c.RoleARN = "relay" },
		"stream":             func(c *config) { c.Stream = "a b" },
		"reorder_window":     func(c *config) { c.ReorderWindow = 2 * time.Hour },
	} {
		spoiled := config{TableConfig: dynamostreams.TableConfig{Table: "bookings"}}
		spoil(&spoiled)
		_, err := dynamostreams.NewKinesis(spoiled)
		if complaint, ok := errors.AsType[*relay.ConfigError](err); !ok || complaint.Key != key || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: %v", key, err)
		}
	}
}
