package dynamostore

import (
	"context"
	"errors"
	"fmt"

	"github.com/aws/aws-sdk-go-v2/service/dynamodb"

	"github.com/relay/relay/internal/awsx"
)

// CheckCreate returns what would make Create fail, as far as reading can tell. It changes nothing.
func (t Table) CheckCreate(ctx context.Context) error {
	client, err := t.connect(ctx)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	reply, err := client.DescribeTable(ctx, &dynamodb.DescribeTableInput{TableName: &t.Name})
	switch {
	case awsx.Code(err) == "ResourceNotFoundException":
		return nil
	case err != nil:
		return fmt.Errorf("state table %s: %w", t.Name, err)
	case reply.Table == nil:
		return nil
	}
	return t.refusal(reply.Table)
}

// CheckDrop returns an error unless the credentials may remove a route's state. Its writes have a condition that nothing can meet.
func (t Table) CheckDrop(ctx context.Context, route string) error {
	s := t.newStore(route)
	defer s.Close()
	key, never := s.key(headKey), new("attribute_exists(epoch) AND attribute_not_exists(epoch)")
	_, err := call(ctx, s, (*dynamodb.Client).DeleteItem, &dynamodb.DeleteItemInput{TableName: &t.Name, Key: key, ConditionExpression: never})
	if errors.Is(err, errConflict) {
		_, err = call(ctx, s, (*dynamodb.Client).UpdateItem, &dynamodb.UpdateItemInput{TableName: &t.Name, Key: key, UpdateExpression: new("REMOVE epoch"), ConditionExpression: never})
	}
	if errors.Is(err, errConflict) {
		return nil
	}
	return err
}
