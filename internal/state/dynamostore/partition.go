package dynamostore

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb/types"
)

// partition reads and writes the items of one route, which share a partition key. Any goroutine may use it.
type partition struct {
	client *client
	table  *string
	id     string
}

// condition is a condition expression with its values. The zero condition always holds.
type condition struct {
	expression *string
	values     item
}

func (p partition) key(name string) item { return item{partitionKey: text(p.id), sortKey: text(name)} }

// get returns an empty item if there is none.
func (p partition) get(ctx context.Context, name string) (item, error) {
	input := &dynamodb.GetItemInput{TableName: p.table, Key: p.key(name), ConsistentRead: new(true)}
	reply, err := call(ctx, p.client, (*dynamodb.Client).GetItem, input)
	if err != nil {
		return nil, err
	}
	return reply.Item, nil
}

func (p partition) put(ctx context.Context, name string, attributes item, when condition) error {
	maps.Copy(attributes, p.key(name))
	size := len(blobOf(attributes["data"])) + len(blobOf(attributes["summary"]))
	_, err := callPaced(ctx, p.client, size, (*dynamodb.Client).PutItem, &dynamodb.PutItemInput{
		TableName: p.table, Item: attributes, ConditionExpression: when.expression, ExpressionAttributeValues: when.values,
	})
	return err
}

func (p partition) deleteInput(name string, when condition) *dynamodb.DeleteItemInput {
	return &dynamodb.DeleteItemInput{
		TableName: p.table, Key: p.key(name), ConditionExpression: when.expression, ExpressionAttributeValues: when.values,
	}
}

// remove deletes an item, and returns what it had.
func (p partition) remove(ctx context.Context, name string, when condition) (item, error) {
	input := p.deleteInput(name, when)
	input.ReturnValues = types.ReturnValueAllOld
	reply, err := callPaced(ctx, p.client, 0, (*dynamodb.Client).DeleteItem, input)
	if err != nil {
		return nil, err
	}
	// A delete costs as much as the item's size, which only its reply tells.
	p.client.reserve(len(blobOf(reply.Attributes["data"])))
	return reply.Attributes, nil
}

// removePart deletes an item of about so many bytes, without reading it back.
func (p partition) removePart(ctx context.Context, name string, size int) error {
	_, err := callPaced(ctx, p.client, size, (*dynamodb.Client).DeleteItem, p.deleteInput(name, condition{}))
	return err
}

// between returns the first page of the items whose sort keys lie in a range, with only their sort keys, summaries and refs.
func (p partition) between(ctx context.Context, first, last string) (page []item, more bool, err error) {
	reply, err := call(ctx, p.client, (*dynamodb.Client).Query, &dynamodb.QueryInput{
		TableName: p.table, ConsistentRead: new(true),
		ProjectionExpression:      new("#i, #s, #f"),
		KeyConditionExpression:    new("#r = :r AND #i BETWEEN :first AND :last"),
		ExpressionAttributeNames:  map[string]string{"#r": partitionKey, "#i": sortKey, "#s": "summary", "#f": "ref"},
		ExpressionAttributeValues: item{":r": text(p.id), ":first": text(first), ":last": text(last)},
	})
	if err != nil {
		return nil, false, err
	}
	return reply.Items, len(reply.LastEvaluatedKey) > 0, nil
}

// eachPage visits the sort keys of all items that begin with a prefix.
func (p partition) eachPage(ctx context.Context, prefix string, visit func(names []string) error) error {
	for first := prefix; ; {
		page, more, err := p.between(ctx, first, prefix+"~")
		if err != nil || len(page) == 0 {
			return err
		}
		var names []string
		for _, stored := range page {
			names = append(names, textOf(stored[sortKey]))
		}
		if err := visit(names); err != nil || !more {
			return err
		}
		first = names[len(names)-1] + " " // A space sorts before every character of a key.
	}
}

func (p partition) head(ctx context.Context) (head, error) {
	stored, err := p.get(ctx, headKey)
	if err != nil {
		return head{}, err
	}
	return parseHead(stored)
}

// withHead runs work on the current head, and again if work returns errConflict because another writer came between.
func (p partition) withHead(ctx context.Context, work func(head) error) error {
	const attempts = 10
	for attempt := 1; ; attempt++ {
		current, err := p.head(ctx)
		if err != nil {
			return err
		}
		if err := work(current); !errors.Is(err, errConflict) || attempt == attempts {
			return err
		}
	}
}

// updateHead sets the head's attributes and removes those that are nil. It returns the new head's item.
func (p partition) updateHead(ctx context.Context, when condition, attributes item) (item, error) {
	names := map[string]string{}
	values := item{}
	maps.Copy(values, when.values)
	var assignments, removals []string
	for _, name := range slices.Sorted(maps.Keys(attributes)) {
		alias := name
		if strings.HasPrefix(name, notePrefix) {
			alias = notePrefix // A note's key may have any characters, and a write has only one note.
		}
		names["#"+alias] = name
		if attributes[name] == nil {
			removals = append(removals, "#"+alias)
			continue
		}
		assignments = append(assignments, fmt.Sprintf("#%s = :%s", alias, alias))
		values[":"+alias] = attributes[name]
	}
	expression := "SET " + strings.Join(assignments, ", ")
	if len(removals) > 0 {
		expression += " REMOVE " + strings.Join(removals, ", ")
	}
	reply, err := call(ctx, p.client, (*dynamodb.Client).UpdateItem, &dynamodb.UpdateItemInput{
		TableName: p.table, Key: p.key(headKey), UpdateExpression: &expression, ConditionExpression: when.expression,
		ExpressionAttributeNames: names, ExpressionAttributeValues: values, ReturnValues: types.ReturnValueAllNew,
	})
	if err != nil {
		return nil, err
	}
	return reply.Attributes, nil
}

func (p partition) removeHead(ctx context.Context, when condition) error {
	_, err := call(ctx, p.client, (*dynamodb.Client).DeleteItem, p.deleteInput(headKey, when))
	return err
}

// setNote changes neither the epoch nor the count of writes, so a standby does not take it for a renewal.
func (p partition) setNote(ctx context.Context, key, value string) error {
	attributes := item{"format": number(format), notePrefix + key: nil}
	if value != "" {
		attributes[notePrefix+key] = text(value)
	}
	_, err := p.updateHead(ctx, condition{expression: new("attribute_not_exists(#format) OR #format = :format")}, attributes)
	return err
}
