package dynamostore

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb/types"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/awsx"
)

// The table's keys. A route's items share a partition, and the sort key says what each is.
const (
	partitionKey = "route"
	sortKey      = "item"
)

const setupTimeout = 5 * time.Minute

// Table is a state table as one source uses it.
type Table struct {
	Name string
	// Owner is the source's table. It begins each partition key, since two tables' routes may share a name.
	Owner    string
	Endpoint string
	AWS      awsx.Options
}

// Store returns a route's store. It does not connect.
func (t Table) Store(route string) relay.Store {
	c := &client{table: t}
	return &store{client: c, route: route, items: c.partition(route)}
}

func (t Table) connect(ctx context.Context) (*dynamodb.Client, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	config, err := awsx.LoadRegional(ctx, t.AWS)
	if err != nil {
		return nil, err
	}
	return dynamodb.NewFromConfig(config, func(o *dynamodb.Options) { awsx.SetEndpoint(&o.BaseEndpoint, t.Endpoint) }), nil
}

// Create makes the table unless it exists, and refuses one that cannot serve.
func (t Table) Create(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, setupTimeout)
	defer cancel()
	sdk, err := t.connect(ctx)
	if err != nil {
		return err
	}
	table, err := awsx.EnsureTable(ctx, sdk, t.Name, partitionKey, sortKey)
	if err != nil {
		return err
	}
	return t.checkSchema(table)
}

// checkSchema refuses a table that cannot be a state table.
func (t Table) checkSchema(table *types.TableDescription) error {
	if table == nil {
		return nil
	}
	keys := map[types.KeyType]string{}
	for _, key := range table.KeySchema {
		keys[key.KeyType] = aws.ToString(key.AttributeName)
	}
	switch {
	case keys[types.KeyTypeHash] != partitionKey || keys[types.KeyTypeRange] != sortKey:
		return relay.Misconfigured.Wrap(fmt.Errorf("table %s is not a state table, whose keys are %q and %q; name another in state_table",
			t.Name, partitionKey, sortKey))
	case len(table.Replicas) > 0:
		return relay.Misconfigured.Wrap(fmt.Errorf("table %s is a global table, where each region could grant the same lease; "+
			"name another in state_table", t.Name))
	}
	return nil
}

// CreateCommand is Create for the AWS CLI.
func (t Table) CreateCommand() string { return awsx.CreateTableCommand(t.Name, partitionKey, sortKey) }

// CheckCreate returns what would make Create fail, as far as reading can tell. It changes nothing.
func (t Table) CheckCreate(ctx context.Context) error {
	reply, err := call(ctx, &client{table: t}, (*dynamodb.Client).DescribeTable, &dynamodb.DescribeTableInput{TableName: &t.Name})
	if errors.Is(err, errNoTable) {
		return nil
	}
	if err != nil {
		return err
	}
	return t.checkSchema(reply.Table)
}

// never is a condition that no item meets. A write with it changes nothing, and shows whether the credentials may write.
var never = condition{expression: new("attribute_exists(epoch) AND attribute_not_exists(epoch)")}

func (p partition) tryUpdate(ctx context.Context) error {
	_, err := call(ctx, p.client, (*dynamodb.Client).UpdateItem, &dynamodb.UpdateItemInput{
		TableName: p.table, Key: p.key(headKey), UpdateExpression: new("REMOVE epoch"), ConditionExpression: never.expression,
	})
	return err
}

// CheckDrop returns an error unless the credentials may remove a route's state. It changes nothing.
func (t Table) CheckDrop(ctx context.Context, route string) error {
	items := (&client{table: t}).partition(route)
	if err := items.removeHead(ctx, never); !errors.Is(err, errConflict) {
		return err
	}
	if err := items.tryUpdate(ctx); !errors.Is(err, errConflict) {
		return err
	}
	return nil
}

// Check tries each call that a store makes, for `relay doctor`. It changes nothing.
func (t Table) Check(ctx context.Context, report *relay.Report) {
	items := (&client{table: t}).partition("")
	reply, err := call(ctx, items.client, (*dynamodb.Client).DescribeTable, &dynamodb.DescribeTableInput{TableName: &t.Name})
	if awsx.Denied(err) { // The daemon does not need this privilege.
		report.Skip("state_table", "its keys and replicas cannot be seen without dynamodb:DescribeTable")
	} else if report.Failed(relay.CheckState, err) || report.Failed(relay.CheckState, t.checkSchema(reply.Table)) {
		return
	}
	_, getErr := items.get(ctx, headKey)
	_, _, queryErr := items.between(ctx, parkedKey(1), parkedKey(1))
	_, putErr := call(ctx, items.client, (*dynamodb.Client).PutItem,
		&dynamodb.PutItemInput{TableName: &t.Name, Item: items.key(headKey), ConditionExpression: never.expression})
	updateErr := items.tryUpdate(ctx)
	deleteErr := items.removeHead(ctx, never)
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
		report.Fail(relay.CheckState, "the credentials lack permissions on state table %s; allow %s", t.Name, strings.Join(denied, ", "))
		return
	}
	report.Pass(relay.CheckState, "the credentials may read and write state table %s", t.Name)
}
