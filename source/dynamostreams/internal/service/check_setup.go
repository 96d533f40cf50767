package service

import (
	"context"
	"errors"

	"github.com/relay/relay/source/dynamostreams/internal/capture"
	"github.com/relay/relay/source/dynamostreams/internal/shards"
)

// CheckSetup returns what would make Setup fail, as far as reading can tell. It changes nothing.
func (t *Table) CheckSetup(ctx context.Context) error {
	c, changes, err := t.connect(ctx)
	if err != nil {
		return err
	}
	table, err := c.describeTable(ctx)
	if willCreate := errors.Is(err, shards.ErrGone) && t.Mode == capture.Outbox; err != nil && !willCreate {
		return err
	}
	kinesis, viaKinesis := changes.(*kinesisStream)
	switch {
	case viaKinesis && t.KinesisStream != "":
		_, err = kinesis.summary(ctx, t.KinesisStream)
	case viaKinesis && table == nil:
		err = kinesis.noStream()
	case viaKinesis, table != nil && streamIsOn(table):
		_, err = changes.Describe(ctx)
	default:
		return nil // Setup turns the stream on.
	}
	return err
}
