package dynamostore

import (
	"context"
	"errors"
	"strings"

	"github.com/aws/aws-sdk-go-v2/service/dynamodb"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/awsx"
)

// Examine tries each call that a store makes. The writes have a condition that nothing can meet.
func (t Table) Examine(ctx context.Context, report *relay.Report) {
	s := t.newStore("")
	defer s.Close()
	// The daemon has no need of this right.
	if reply, err := call(ctx, s, (*dynamodb.Client).DescribeTable, &dynamodb.DescribeTableInput{TableName: &t.Name}); awsx.Denied(err) {
		report.Skip("state_table", "its keys and replicas cannot be seen without dynamodb:DescribeTable")
	} else if report.Failed(relay.CheckState, err) || reply.Table != nil && report.Failed(relay.CheckState, t.refusal(reply.Table)) {
		return
	}
	key, never := s.key(headKey), new("attribute_exists(epoch) AND attribute_not_exists(epoch)")
	_, getErr := s.get(ctx, headKey)
	_, queryErr := s.between(ctx, parkedKey(1), parkedKey(1))
	_, putErr := call(ctx, s, (*dynamodb.Client).PutItem, &dynamodb.PutItemInput{TableName: &t.Name, Item: key, ConditionExpression: never})
	_, updateErr := call(ctx, s, (*dynamodb.Client).UpdateItem, &dynamodb.UpdateItemInput{TableName: &t.Name, Key: key, UpdateExpression: new("REMOVE epoch"), ConditionExpression: never})
	_, deleteErr := call(ctx, s, (*dynamodb.Client).DeleteItem, &dynamodb.DeleteItemInput{TableName: &t.Name, Key: key, ConditionExpression: never})
	var denied []string
	for _, tried := range []struct {
		action string
		err    error
	}{{"GetItem", getErr}, {"Query", queryErr}, {"PutItem", putErr}, {"UpdateItem", updateErr}, {"DeleteItem", deleteErr}} {
		if awsx.Denied(tried.err) {
			denied = append(denied, "dynamodb:"+tried.action)
		} else if !errors.Is(tried.err, errConflict) && report.Failed(relay.CheckState, tried.err) {
			return
		}
	}
	if len(denied) > 0 {
		report.Fail(relay.CheckState, "the credentials lack rights on state table %s; allow %s", t.Name, strings.Join(denied, ", "))
		return
	}
	report.Pass(relay.CheckState, "the credentials may read and write state table %s", t.Name)
}
