package dynamostore

import (
	"context"
	"fmt"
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

const setupPatience = 5 * time.Minute

// Table is a state table as one source uses it.
type Table struct {
	Name string
	// Owner is the source's table. It leads the key, since two tables' routes may share a name.
	Owner    string
	Endpoint string
	AWS      awsx.Options
}

// Store returns a route's store. It does not connect.
func (t Table) Store(route string) relay.Store { return t.newStore(route) }

func (t Table) newStore(route string) *store {
	return &store{table: t, route: t.Owner + "/" + route, connection: &connection{}}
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
	ctx, cancel := context.WithTimeout(ctx, setupPatience)
	defer cancel()
	client, err := t.connect(ctx)
	if err != nil {
		return err
	}
	table, err := awsx.EnsureTable(ctx, client, t.Name, partitionKey, sortKey)
	if err != nil {
		return err
	}
	return t.refusal(table)
}

func (t Table) refusal(table *types.TableDescription) error {
	keys := map[types.KeyType]string{}
	for _, key := range table.KeySchema {
		keys[key.KeyType] = aws.ToString(key.AttributeName)
	}
	switch {
	case keys[types.KeyTypeHash] != partitionKey || keys[types.KeyTypeRange] != sortKey:
		return relay.Misconfigured.Wrap(fmt.Errorf("table %s is not a state table, whose keys are %q and %q; name another in state_table", t.Name, partitionKey, sortKey))
	case len(table.Replicas) > 0:
		return relay.Misconfigured.Wrap(fmt.Errorf("table %s is a global table, where each region could grant the same lease; name another in state_table", t.Name))
	}
	return nil
}

// CreateCommand is Create for the AWS CLI.
func (t Table) CreateCommand() string { return awsx.CreateTableCommand(t.Name, partitionKey, sortKey) }
