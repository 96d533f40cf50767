package dynamostore

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb/types"
	"golang.org/x/sync/errgroup"

	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/state"
)

const (
	parkedPrefix, bodyPrefix = "parked/", "body/"
	parallelCalls            = 8
)

func parkedKey(ordinal uint64) string { return fmt.Sprintf("%s%020d", parkedPrefix, ordinal) }

// bodyKey is for the parts of a body after the first, which is in the parked item itself.
func bodyKey(ordinal uint64, part int) string {
	return fmt.Sprintf("%s%020d/%04d", bodyPrefix, ordinal, part)
}

// notLater keeps a deposed holder, who may have passed the head's check just
// before it froze, from touching what a later one wrote.
func notLater(epoch int64) condition {
	return condition{"attribute_not_exists(epoch) OR epoch <= :mine", item{":mine": number(epoch)}}
}

// each runs work for every element, several at a time. The store must have connected.
func each[Element any](ctx context.Context, s *store, elements []Element, work func(context.Context, *store, int, Element) error) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelCalls)
	for i, element := range elements {
		own := &store{table: s.table, route: s.route, client: s.client}
		group.Go(func() error {
			return panics.Catch(func() error { return work(ctx, own, i, element) })
		})
	}
	return group.Wait()
}

func (s *store) writeParking(ctx context.Context, epoch int64, write state.Write) error {
	err := each(ctx, s, write.Parking(), func(ctx context.Context, s *store, _ int, parked state.Parked) error {
		return s.park(ctx, epoch, parked)
	})
	if err != nil {
		return err
	}
	return each(ctx, s, write.Unpark, func(ctx context.Context, s *store, _ int, ordinal uint64) error {
		return s.unpark(ctx, ordinal, new(notLater(epoch)))
	})
}

// park writes the item that is listed last, so that its parts are there by then.
func (s *store) park(ctx context.Context, epoch int64, parked state.Parked) error {
	parts, when := slices.Collect(slices.Chunk(parked.Body, partSize)), notLater(epoch)
	for part := len(parts) - 1; part >= 0; part-- {
		stored := s.key(bodyKey(parked.Ordinal, part))
		if part == 0 {
			stored = s.key(parkedKey(parked.Ordinal))
			stored["summary"], stored["ref"], stored["parts"] = blob(parked.Summary), text(parked.Ref), number(int64(len(parts)))
			if parked.Amends {
				when.expression = "epoch <= :mine"
			}
		}
		stored["epoch"], stored["data"] = number(epoch), blob(parts[part])
		_, err := call(ctx, s, (*dynamodb.Client).PutItem, &dynamodb.PutItemInput{
			TableName: &s.table.Name, Item: stored, ConditionExpression: &when.expression, ExpressionAttributeValues: when.values,
		})
		if parked.Amends && errors.Is(err, errConflict) {
			return nil // It has been skipped, or else the renewal that follows finds the term over.
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *store) unpark(ctx context.Context, ordinal uint64, when *condition) error {
	input := &dynamodb.DeleteItemInput{TableName: &s.table.Name, Key: s.key(parkedKey(ordinal)), ReturnValues: types.ReturnValueAllOld}
	if when != nil {
		input.ConditionExpression, input.ExpressionAttributeValues = &when.expression, when.values
	}
	reply, err := call(ctx, s, (*dynamodb.Client).DeleteItem, input)
	for part := 1; err == nil && part < int(numberOf(reply.Attributes["parts"])); part++ {
		err = s.remove(ctx, bodyKey(ordinal, part))
	}
	return err
}

func (s *store) SkipParked(ctx context.Context, ordinal uint64) error {
	return s.unpark(ctx, ordinal, nil)
}

// between returns a page of the items whose sort keys lie in a range, with only their keys and summaries.
func (s *store) between(ctx context.Context, first, last string) ([]item, error) {
	reply, err := call(ctx, s, (*dynamodb.Client).Query, &dynamodb.QueryInput{
		TableName: &s.table.Name, ConsistentRead: new(true), ProjectionExpression: new("#i, #s, #f"), KeyConditionExpression: new("#r = :r AND #i BETWEEN :first AND :last"),
		ExpressionAttributeNames:  map[string]string{"#r": partitionKey, "#i": sortKey, "#s": "summary", "#f": "ref"},
		ExpressionAttributeValues: item{":r": text(s.route), ":first": text(first), ":last": text(last)},
	})
	if err != nil {
		return nil, err
	}
	return reply.Items, nil
}

func (s *store) ListParked(ctx context.Context, after uint64) ([]state.Parked, error) {
	h, err := s.head(ctx)
	if err != nil || after >= h.lastParked {
		return nil, err
	}
	items, err := s.between(ctx, parkedKey(after+1), parkedKey(h.lastParked))
	page := make([]state.Parked, len(items))
	for i, stored := range items {
		ordinal, _ := strconv.ParseUint(strings.TrimPrefix(textOf(stored[sortKey]), parkedPrefix), 10, 64) // It lies between two such keys.
		page[i] = state.Parked{Ordinal: max(ordinal, after+1), Ref: textOf(stored["ref"]), Summary: blobOf(stored["summary"])}
	}
	return page, err
}

func (s *store) ReadParked(ctx context.Context, ordinals []uint64) ([]state.Parked, error) {
	if _, err := s.head(ctx); err != nil {
		return nil, err
	}
	found := make([]state.Parked, len(ordinals))
	err := each(ctx, s, slices.Sorted(slices.Values(ordinals)), func(ctx context.Context, s *store, i int, ordinal uint64) error {
		stored, err := s.get(ctx, parkedKey(ordinal))
		if err != nil || len(stored) == 0 {
			return err
		}
		found[i] = state.Parked{Ordinal: ordinal, Ref: textOf(stored["ref"]), Summary: blobOf(stored["summary"]), Body: blobOf(stored["data"])}
		for part := 1; part < int(numberOf(stored["parts"])); part++ {
			rest, err := s.get(ctx, bodyKey(ordinal, part))
			if err == nil && len(rest) == 0 {
				err = errors.New("a parked event lacks a part; it may have just been skipped")
			}
			if err != nil {
				return err
			}
			found[i].Body = append(found[i].Body, blobOf(rest["data"])...)
		}
		return nil
	})
	return slices.DeleteFunc(found, func(parked state.Parked) bool { return parked.Ordinal == 0 }), err
}

func (s *store) dropParked(ctx context.Context) error {
	for _, prefix := range []string{parkedPrefix, bodyPrefix} {
		for {
			items, err := s.between(ctx, prefix, prefix+"~")
			if err == nil {
				err = each(ctx, s, items, func(ctx context.Context, s *store, _ int, stored item) error {
					return s.remove(ctx, textOf(stored[sortKey]))
				})
			}
			if err != nil {
				return err
			}
			if len(items) == 0 {
				break
			}
		}
	}
	return nil
}
