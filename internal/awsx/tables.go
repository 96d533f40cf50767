package awsx

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb/types"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
)

const tableCallTimeout = 15 * time.Second

// Await polls until something is active, check fails, or ctx ends.
func Await(ctx context.Context, what string, check func() (bool, error)) error {
	for tries := 1; ; tries++ {
		if active, err := check(); active || err != nil {
			return err
		}
		if !backoff.Sleep(ctx, backoff.Policy{Base: 200 * time.Millisecond, Max: 3 * time.Second}.Delay(tries)) {
			return fmt.Errorf("%s is not active yet; run `relay init` again: %w", what, context.Cause(ctx))
		}
	}
}

var keyTypes = []types.KeyType{types.KeyTypeHash, types.KeyTypeRange}

// EnsureTable creates an on-demand table with one or two string keys unless it
// exists, and returns its description once it can be used.
func EnsureTable(ctx context.Context, client *dynamodb.Client, name string, keys ...string) (table *types.TableDescription, err error) {
	input := &dynamodb.CreateTableInput{TableName: &name, BillingMode: types.BillingModePayPerRequest}
	for i, key := range keys {
		input.AttributeDefinitions = append(input.AttributeDefinitions,
			types.AttributeDefinition{AttributeName: &key, AttributeType: types.ScalarAttributeTypeS})
		input.KeySchema = append(input.KeySchema, types.KeySchemaElement{AttributeName: &key, KeyType: keyTypes[i]})
	}
	err = Await(ctx, "table "+name, func() (bool, error) {
		ctx, cancel := context.WithTimeout(ctx, tableCallTimeout)
		defer cancel()
		reply, err := client.DescribeTable(ctx, &dynamodb.DescribeTableInput{TableName: &name})
		if Code(err) == "ResourceNotFoundException" {
			_, err = client.CreateTable(ctx, input)
			if err == nil {
				relay.RecordCreated(ctx, "DynamoDB table", name)
			}
			if err == nil || Code(err) == "ResourceInUseException" {
				return false, nil
			}
			return false, fmt.Errorf("cannot create table %s: %w; have someone with that permission run `%s`",
				name, err, CreateTableCommand(name, keys...))
		}
		if err != nil {
			return false, fmt.Errorf("table %s: %w", name, err)
		}
		table = reply.Table
		return table != nil && table.TableStatus != types.TableStatusCreating, nil
	})
	return table, err
}

// CreateTableCommand returns the AWS CLI command that creates the same table as EnsureTable.
func CreateTableCommand(name string, keys ...string) string {
	var definitions, schema []string
	for i, key := range keys {
		definitions = append(definitions, "AttributeName="+key+",AttributeType=S")
		schema = append(schema, fmt.Sprintf("AttributeName=%s,KeyType=%s", key, keyTypes[i]))
	}
	return fmt.Sprintf("aws dynamodb create-table --table-name %s --billing-mode PAY_PER_REQUEST --attribute-definitions %s --key-schema %s",
		name, strings.Join(definitions, " "), strings.Join(schema, " "))
}
