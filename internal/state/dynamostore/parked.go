package dynamostore

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"golang.org/x/sync/errgroup"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/panics"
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

// ownOrEarlier is notLater for an item that must be there already.
func ownOrEarlier(epoch int64) condition {
	return condition{"epoch <= :mine", item{":mine": number(epoch)}}
}

// each runs work for every element, several at a time.
func each[Element any](ctx context.Context, elements []Element, work func(context.Context, int, Element) error) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelCalls)
	for i, element := range elements {
		group.Go(func() error {
			return panics.Catch(func() error { return work(ctx, i, element) })
		})
	}
	return group.Wait()
}

// writeParking stores a write's Park and Unpark.
//
// A condition can only test the item that it writes. So a late put that may create an item could bring back
// an event that a successor has delivered, or an operator has skipped. A new event therefore first gets an empty
// item, which no reader takes for an event. The term is proved after that, and the event then only replaces the item.
func (s *store) writeParking(ctx context.Context, lease relay.Lease, write relay.StoreWrite) error {
	if _, err := s.Extend(ctx, lease); err != nil {
		return err
	}
	events := write.Parking()
	added := slices.DeleteFunc(slices.Clone(events), func(parked relay.ParkedEvent) bool { return parked.Amends })
	err := each(ctx, events, func(ctx context.Context, _ int, parked relay.ParkedEvent) error {
		return s.putParts(ctx, lease.Epoch, parked)
	})
	if err == nil && len(added) > 0 {
		err = s.reserveItems(ctx, lease, added)
	}
	if err == nil {
		err = each(ctx, events, func(ctx context.Context, _ int, parked relay.ParkedEvent) error {
			return s.park(ctx, lease.Epoch, parked)
		})
	}
	if err != nil {
		return err
	}
	return each(ctx, write.Unpark, func(ctx context.Context, _ int, ordinal uint64) error {
		return s.unpark(ctx, ordinal, new(notLater(lease.Epoch)))
	})
}

// reserveItems makes sure that each event has an item, and then that the term has not ended.
func (s *store) reserveItems(ctx context.Context, lease relay.Lease, events []relay.ParkedEvent) error {
	err := each(ctx, events, func(ctx context.Context, _ int, parked relay.ParkedEvent) error {
		when := notLater(lease.Epoch)
		_, err := callPaced(ctx, s, 0, (*dynamodb.Client).UpdateItem, &dynamodb.UpdateItemInput{
			TableName: &s.table.Name, Key: s.key(parkedKey(parked.Ordinal)), UpdateExpression: new("SET epoch = :mine"),
			ConditionExpression: &when.expression, ExpressionAttributeValues: when.values,
		})
		return err
	})
	if err == nil {
		_, err = s.Extend(ctx, lease)
	}
	if errors.Is(err, errConflict) || errors.Is(err, relay.ErrLeaseLost) {
		// The first release cannot list an empty item. This one passes over any that remain.
		empty := condition{"epoch = :mine AND attribute_not_exists(parts)", item{":mine": number(lease.Epoch)}}
		_ = each(ctx, events, func(ctx context.Context, _ int, parked relay.ParkedEvent) error {
			_, _ = s.remove(ctx, parkedKey(parked.Ordinal), &empty)
			return nil
		})
	}
	return err
}

// putParts writes all of a body but its first part, one part at a time.
func (s *store) putParts(ctx context.Context, epoch int64, parked relay.ParkedEvent) error {
	const attempts = 3
	for part := 1; part*partSize < len(parked.Body); part++ {
		stored := s.key(bodyKey(parked.Ordinal, part))
		stored["epoch"], stored["data"] = number(epoch), blob(partOf(parked.Body, part))
		err := s.put(ctx, stored, notLater(epoch))
		// Among hundreds of puts, one may well fail. It does no harm if that one lands later.
		for failures := 1; failures < attempts && isTransient(err) && backoff.Sleep(ctx, dataBackoff.Delay(failures)); failures++ {
			err = s.put(ctx, stored, notLater(epoch))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func isTransient(err error) bool {
	return err != nil && !errors.Is(err, errConflict) && relay.ResultOf(err).Outcome == relay.Retry
}

func partOf(body []byte, part int) []byte {
	return body[part*partSize : min(len(body), (part+1)*partSize)]
}

func (s *store) put(ctx context.Context, stored item, when condition) error {
	_, err := callPaced(ctx, s, len(blobOf(stored["data"]))+len(blobOf(stored["summary"])), (*dynamodb.Client).PutItem, &dynamodb.PutItemInput{
		TableName: &s.table.Name, Item: stored, ConditionExpression: &when.expression, ExpressionAttributeValues: when.values,
	})
	return err
}

// park replaces the item that is listed. The body's other parts are there by then.
func (s *store) park(ctx context.Context, epoch int64, parked relay.ParkedEvent) error {
	stored, parts := s.key(parkedKey(parked.Ordinal)), (len(parked.Body)+partSize-1)/partSize
	stored["summary"], stored["ref"], stored["parts"] = blob(parked.Summary), text(parked.Ref), number(int64(parts))
	stored["epoch"], stored["data"] = number(epoch), blob(partOf(parked.Body, 0))
	err := s.put(ctx, stored, ownOrEarlier(epoch))
	if !parked.Amends || !errors.Is(err, errConflict) {
		return err
	}
	// It has been skipped, or else the term is over. In the first case, the parts that were just written are of no use.
	if parts == 1 {
		return nil
	}
	if stored, err = s.get(ctx, parkedKey(parked.Ordinal)); err != nil || len(stored) > 0 {
		return err
	}
	return s.removeParts(ctx, parked.Ordinal, parts)
}

func (s *store) unpark(ctx context.Context, ordinal uint64, when *condition) error {
	removed, err := s.remove(ctx, parkedKey(ordinal), when)
	if err != nil {
		return err
	}
	return s.removeParts(ctx, ordinal, int(numberOf(removed["parts"])))
}

func (s *store) removeParts(ctx context.Context, ordinal uint64, parts int) (err error) {
	for part := 1; err == nil && part < parts; part++ {
		err = s.removePart(ctx, bodyKey(ordinal, part), partSize)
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

func (s *store) ListParked(ctx context.Context, after uint64) (page []relay.ParkedEvent, err error) {
	h, err := s.head(ctx)
	for err == nil && len(page) == 0 && after < h.lastParked {
		var items []item
		if items, err = s.between(ctx, parkedKey(after+1), parkedKey(h.lastParked)); len(items) == 0 {
			break
		}
		for _, stored := range items {
			ordinal, _ := strconv.ParseUint(strings.TrimPrefix(textOf(stored[sortKey]), parkedPrefix), 10, 64) // It lies between two such keys.
			if after = max(ordinal, after+1); stored["summary"] != nil {
				page = append(page, relay.ParkedEvent{Ordinal: after, Ref: textOf(stored["ref"]), Summary: blobOf(stored["summary"])})
			}
		}
	}
	return page, err
}

func (s *store) ReadParked(ctx context.Context, ordinals []uint64) ([]relay.ParkedEvent, error) {
	if _, err := s.head(ctx); err != nil {
		return nil, err
	}
	found := make([]relay.ParkedEvent, len(ordinals))
	err := each(ctx, slices.Sorted(slices.Values(ordinals)), func(ctx context.Context, i int, ordinal uint64) error {
		stored, err := s.get(ctx, parkedKey(ordinal))
		if err != nil || stored["summary"] == nil {
			return err
		}
		found[i] = relay.ParkedEvent{Ordinal: ordinal, Ref: textOf(stored["ref"]), Summary: blobOf(stored["summary"]), Body: blobOf(stored["data"])}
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
	return slices.DeleteFunc(found, func(parked relay.ParkedEvent) bool { return parked.Ordinal == 0 }), err
}

func (s *store) dropParked(ctx context.Context) error {
	for _, prefix := range []string{parkedPrefix, bodyPrefix} {
		for {
			items, err := s.between(ctx, prefix, prefix+"~")
			if err == nil {
				err = each(ctx, items, func(ctx context.Context, _ int, stored item) error {
					_, err := s.remove(ctx, textOf(stored[sortKey]), nil)
					return err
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
