package service

import (
	"context"
	"encoding/json"
	"fmt"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb/types"

	"github.com/relay/relay"
	"github.com/relay/relay/source/dynamostreams/internal/capture"
	"github.com/relay/relay/source/dynamostreams/internal/shards"
)

// Scan implements shards.Service. Its reads are consistent, so an item is never
// older than the start of the stream that follows.
func (c *connection) Scan(ctx context.Context, segment, segments int, after string, limit int) (page shards.Page, err error) {
	keyNames, err := c.keys(ctx)
	if err != nil {
		return page, err
	}
	input := &dynamodb.ScanInput{
		TableName: &c.table.Name, ConsistentRead: new(true), Limit: new(int32(limit)),
		Segment: new(int32(segment)), TotalSegments: new(int32(segments)),
	}
	if input.ExclusiveStartKey, err = parseKey(after); err != nil {
		return page, err
	}
	var reply rawReply
	if _, err := call(ctx, c.table, c.db.Scan, input, dynamodb.WithAPIOptions(reply.install)); err != nil {
		return page, err
	}
	items := reply.body.Get("Items")
	if items == nil {
		return page, fmt.Errorf("table %s: the reply to Scan is empty; check the endpoint", c.table.Name)
	}
	now := c.Now()
	for item := range items.Elements() {
		page.Records = append(page.Records, capture.ScannedRecord(item, keyNames, now))
	}
	last := reply.body.Get("LastEvaluatedKey")
	for range last.Members() {
		page.Next = string(last)
	}
	return page, nil
}

func (c *connection) keys(ctx context.Context) ([]string, error) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.keyNames == nil {
		table, err := c.describeTable(ctx)
		if err != nil {
			return nil, err
		}
		for _, key := range table.KeySchema {
			c.keyNames = append(c.keyNames, aws.ToString(key.AttributeName))
		}
	}
	return c.keyNames, nil
}

func parseKey(text string) (map[string]types.AttributeValue, error) {
	if text == "" {
		return nil, nil
	}
	var parts map[string]struct {
		S, N *string
		B    []byte
	}
	if json.Unmarshal([]byte(text), &parts) != nil {
		return nil, relay.Misconfigured.Wrap(relay.StickyGapf("the scan's place in the checkpoint is damaged"))
	}
	key := map[string]types.AttributeValue{}
	for name, part := range parts {
		switch {
		case part.S != nil:
			key[name] = &types.AttributeValueMemberS{Value: *part.S}
		case part.N != nil:
			key[name] = &types.AttributeValueMemberN{Value: *part.N}
		default:
			key[name] = &types.AttributeValueMemberB{Value: part.B}
		}
	}
	return key, nil
}
