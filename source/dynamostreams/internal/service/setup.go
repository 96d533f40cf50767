package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb/types"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/source/dynamostreams/internal/capture"
	"github.com/relay/relay/source/dynamostreams/internal/shards"
)

// setupTimeout bounds the wait for a table or a stream to become active.
const setupTimeout = 5 * time.Minute

// Setup makes sure that the table's changes reach a stream. It is safe to repeat.
func (t *Table) Setup(ctx context.Context) (advice []string, err error) {
	ctx, cancel := context.WithTimeout(ctx, setupTimeout)
	defer cancel()
	c, changes, err := t.connect(ctx)
	if err != nil {
		return nil, err
	}
	if _, err = c.describeTable(ctx); t.willCreate(err) {
		_, err = awsx.EnsureTable(ctx, c.db, t.Name, "id")
	}
	if err != nil {
		return nil, err
	}
	if advice, err = changes.enable(ctx); err != nil {
		return nil, err
	}
	_, err = changes.Describe(ctx)
	return advice, err
}

// CheckSetup returns what would make Setup fail, as far as reading can tell. It changes nothing.
func (t *Table) CheckSetup(ctx context.Context) error {
	c, changes, err := t.connect(ctx)
	if err != nil {
		return err
	}
	table, err := c.describeTable(ctx)
	if err != nil && !t.willCreate(err) {
		return err
	}
	return changes.checkEnable(ctx, table)
}

// willCreate takes the error of describeTable. Setup creates only an outbox.
func (t *Table) willCreate(err error) bool {
	return errors.Is(err, shards.ErrGone) && t.Mode == capture.Outbox
}

// Commands are what Setup does, for the AWS CLI.
func (t *Table) Commands() []string {
	var commands []string
	if t.Mode == capture.Outbox {
		commands = append(commands, awsx.CreateTableCommand(t.Name, "id"))
	}
	if !t.ViaKinesis {
		return append(commands, t.enableCommand())
	}
	name := *nameOf(cmp.Or(t.KinesisStream, t.Name))
	arn := `"$(aws kinesis describe-stream-summary --stream-name ` + name + ` --query StreamDescriptionSummary.StreamARN --output text)"`
	return append(commands, createStreamCommand(name), t.feedCommand(arn))
}

func (t *Table) enableCommand() string {
	return "aws dynamodb update-table --table-name " + t.Name + " --stream-specification StreamEnabled=true,StreamViewType=NEW_AND_OLD_IMAGES"
}

func (t *Table) feedCommand(arn string) string {
	return "aws dynamodb enable-kinesis-streaming-destination --table-name " + t.Name + " --stream-arn " + arn +
		" --enable-kinesis-streaming-configuration ApproximateCreationDateTimePrecision=MICROSECOND"
}

func createStreamCommand(name string) string {
	return "aws kinesis create-stream --stream-name " + name + " --stream-mode-details StreamMode=ON_DEMAND"
}

const globalTableAdvice = "table %s is a global table, whose shards take only one reader each; use dynamodb-kinesis for more than one sink"

func (s *tableStream) checkEnable(ctx context.Context, table *types.TableDescription) (err error) {
	if table != nil && streamIsOn(table) {
		_, err = s.Describe(ctx)
	}
	return err
}

func (s *tableStream) enable(ctx context.Context) (advice []string, err error) {
	table, err := s.describeTable(ctx)
	if err != nil {
		return nil, err
	}
	if len(table.Replicas) > 0 {
		advice = append(advice, fmt.Sprintf(globalTableAdvice, s.table.Name))
	}
	if streamIsOn(table) {
		return advice, nil
	}
	_, err = call(ctx, s.table, s.db.UpdateTable, &dynamodb.UpdateTableInput{
		TableName:           &s.table.Name,
		StreamSpecification: &types.StreamSpecification{StreamEnabled: new(true), StreamViewType: types.StreamViewTypeNewAndOldImages},
	})
	if err == nil {
		relay.RecordCreated(ctx, "DynamoDB stream", "on "+s.table.Name)
	} else if table, _ = s.describeTable(ctx); table == nil || !streamIsOn(table) { // Another `relay init` may have got there first.
		return nil, fmt.Errorf("cannot turn the stream on: %w; have someone with that permission run `%s`", err, s.table.enableCommand())
	}
	return advice, awsx.Await(ctx, "the stream of table "+s.table.Name, func() (bool, error) {
		table, err := s.describeTable(ctx)
		return err == nil && streamIsOn(table) && table.TableStatus == types.TableStatusActive, err
	})
}

func (k *kinesisStream) checkEnable(ctx context.Context, table *types.TableDescription) (err error) {
	switch {
	case k.table.KinesisStream != "":
		_, err = k.summary(ctx, k.table.KinesisStream)
	case table == nil:
		err = k.noStream()
	default:
		_, err = k.Describe(ctx)
	}
	return err
}

func (k *kinesisStream) enable(ctx context.Context) (advice []string, err error) {
	entry, describeErr := k.destination(ctx) // Describe reports what matters of a failure.
	if entry != nil && feeds(entry) {
		return k.precisionAdvice(entry), k.awaitFeeding(ctx)
	}
	if k.table.KinesisStream == "" {
		return nil, nil
	}
	summary, err := k.summary(ctx, k.table.KinesisStream)
	if err != nil {
		return nil, err
	}
	_, err = call(ctx, k.table, k.db.EnableKinesisStreamingDestination, &dynamodb.EnableKinesisStreamingDestinationInput{
		TableName: &k.table.Name, StreamArn: summary.StreamARN,
		EnableKinesisStreamingConfiguration: &types.EnableKinesisStreamingConfiguration{
			ApproximateCreationDateTimePrecision: types.ApproximateCreationDateTimePrecisionMicrosecond,
		},
	})
	if err == nil {
		relay.RecordCreated(ctx, "Kinesis streaming destination", *nameOf(k.table.KinesisStream)+" on "+k.table.Name)
		return nil, k.awaitFeeding(ctx)
	}
	problem := fmt.Errorf("cannot make the table feed the Kinesis stream, so no change will arrive until someone runs `%s`: %w",
		k.table.feedCommand(aws.ToString(summary.StreamARN)), err)
	// With an emulator that has no streaming to Kinesis, something else puts the records.
	if isUnsupported(describeErr) && isUnsupported(err) {
		return []string{problem.Error()}, nil
	}
	return nil, problem
}

func (k *kinesisStream) precisionAdvice(entry *types.KinesisDataStreamDestination) []string {
	if entry.ApproximateCreationDateTimePrecision == types.ApproximateCreationDateTimePrecisionMicrosecond {
		return nil
	}
	return []string{fmt.Sprintf("changes of table %[1]s are timed in milliseconds, too coarse to order quick writes of one item; run "+
		"`aws dynamodb update-kinesis-streaming-destination --table-name %[1]s --stream-arn %[2]s "+
		"--update-kinesis-streaming-configuration ApproximateCreationDateTimePrecision=MICROSECOND`", k.table.Name, aws.ToString(entry.StreamArn))}
}

func (k *kinesisStream) awaitFeeding(ctx context.Context) error {
	return awsx.Await(ctx, "streaming from table "+k.table.Name+" to Kinesis", func() (bool, error) {
		entry, err := k.destination(ctx)
		return entry != nil && entry.DestinationStatus != types.DestinationStatusEnabling, err
	})
}
