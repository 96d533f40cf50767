package dynamostore

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"golang.org/x/sync/errgroup"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/panics"
)

const (
	parkedPrefix  = "parked/"
	bodyPrefix    = "body/"
	parallelCalls = 8
)

func parkedKey(ordinal uint64) string { return fmt.Sprintf("%s%020d", parkedPrefix, ordinal) }

// bodyKey is for the parts of a body after the first, which is in the parked item itself.
func bodyKey(ordinal uint64, part int) string {
	return fmt.Sprintf("%s%020d/%04d", bodyPrefix, ordinal, part)
}

// notFromLaterEpoch keeps a deposed holder from touching what a later holder wrote.
// The deposed one may have passed the check of the head just before it froze.
func notFromLaterEpoch(epoch int64) condition {
	return condition{new("attribute_not_exists(epoch) OR epoch <= :mine"), item{":mine": number(epoch)}}
}

// each runs work for every element, several at a time.
func each[Element any](ctx context.Context, elements []Element, work func(context.Context, Element) error) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelCalls)
	for _, element := range elements {
		group.Go(func() error {
			return panics.Catch(func() error { return work(ctx, element) })
		})
	}
	return group.Wait()
}

// writeParking stores a write's Park and Unpark.
//
// A condition can only test the item that it writes. So a late put that may create an item could bring back
// an event that a successor has delivered, or an operator has skipped. A new event therefore first gets an empty
// item, which no reader takes for an event. The term is checked after that, and the event then only replaces the item.
func (s *store) writeParking(ctx context.Context, lease relay.Lease, write relay.StoreWrite) error {
	if len(write.Park) == 0 && len(write.Unpark) == 0 {
		return nil
	}
	if _, err := s.Extend(ctx, lease); err != nil {
		return err
	}
	events := write.Parking()
	added := slices.DeleteFunc(slices.Clone(events), func(parked relay.ParkedEvent) bool { return parked.Amends })
	err := each(ctx, events, func(ctx context.Context, parked relay.ParkedEvent) error {
		return s.putBodyParts(ctx, lease.Epoch, parked)
	})
	if err == nil && len(added) > 0 {
		err = s.reserveItems(ctx, lease, added)
	}
	if err == nil {
		err = each(ctx, events, func(ctx context.Context, parked relay.ParkedEvent) error { return s.park(ctx, lease.Epoch, parked) })
	}
	if err != nil {
		return err
	}
	return each(ctx, write.Unpark, func(ctx context.Context, ordinal uint64) error {
		return s.unpark(ctx, ordinal, notFromLaterEpoch(lease.Epoch))
	})
}

// reserveItems makes sure that each event has an item, and then that the term has not ended.
func (s *store) reserveItems(ctx context.Context, lease relay.Lease, events []relay.ParkedEvent) error {
	when := notFromLaterEpoch(lease.Epoch)
	err := each(ctx, events, func(ctx context.Context, parked relay.ParkedEvent) error {
		_, err := callPaced(ctx, s.client, 0, (*dynamodb.Client).UpdateItem, &dynamodb.UpdateItemInput{
			TableName: s.items.table, Key: s.items.key(parkedKey(parked.Ordinal)), UpdateExpression: new("SET epoch = :mine"),
			ConditionExpression: when.expression, ExpressionAttributeValues: when.values,
		})
		return err
	})
	if err == nil {
		_, err = s.Extend(ctx, lease)
	}
	if errors.Is(asLeaseLost(err), relay.ErrLeaseLost) {
		// The first release fails on an empty item, so they are removed if possible. ListParked skips any that remain.
		empty := condition{new("epoch = :mine AND attribute_not_exists(parts)"), when.values}
		_ = each(ctx, events, func(ctx context.Context, parked relay.ParkedEvent) error {
			_, _ = s.items.remove(ctx, parkedKey(parked.Ordinal), empty)
			return nil
		})
	}
	return err
}

// putBodyParts writes all of a body but its first part, one part at a time.
func (s *store) putBodyParts(ctx context.Context, epoch int64, parked relay.ParkedEvent) error {
	const attempts = 3
	for part := 1; part*partSize < len(parked.Body); part++ {
		attributes := item{"epoch": number(epoch), "data": blob(partOf(parked.Body, part))}
		// Among hundreds of puts, one may well fail. It does no harm if that put is applied later.
		for attempt := 1; ; attempt++ {
			err := s.items.put(ctx, bodyKey(parked.Ordinal, part), attributes, notFromLaterEpoch(epoch))
			if err == nil {
				break
			}
			transient := !errors.Is(err, errConflict) && relay.ResultOf(err).Outcome == relay.Retry
			if !transient || attempt == attempts || !backoff.Sleep(ctx, dataBackoff.Delay(attempt)) {
				return err
			}
		}
	}
	return nil
}

func partOf(body []byte, part int) []byte {
	return body[part*partSize : min(len(body), (part+1)*partSize)]
}

// park replaces the event's item, which must exist. The body's other parts are there by then.
func (s *store) park(ctx context.Context, epoch int64, parked relay.ParkedEvent) error {
	parts := (len(parked.Body) + partSize - 1) / partSize
	err := s.items.put(ctx, parkedKey(parked.Ordinal), item{
		"summary": blob(parked.Summary), "ref": text(parked.Ref), "parts": number(int64(parts)),
		"epoch": number(epoch), "data": blob(partOf(parked.Body, 0)),
	}, condition{new("epoch <= :mine"), item{":mine": number(epoch)}})
	if !parked.Amends || !errors.Is(err, errConflict) {
		return err
	}
	// The event has been skipped, or else the term is over. In the first case, the parts that were just written are of no use.
	if parts == 1 {
		return nil
	}
	if stored, err := s.items.get(ctx, parkedKey(parked.Ordinal)); err != nil || len(stored) > 0 {
		return err
	}
	return s.removeBodyParts(ctx, parked.Ordinal, parts)
}

func (s *store) unpark(ctx context.Context, ordinal uint64, when condition) error {
	removed, err := s.items.remove(ctx, parkedKey(ordinal), when)
	if err != nil {
		return err
	}
	return s.removeBodyParts(ctx, ordinal, int(numberOf(removed["parts"])))
}

func (s *store) removeBodyParts(ctx context.Context, ordinal uint64, parts int) (err error) {
	for part := 1; err == nil && part < parts; part++ {
		err = s.items.removePart(ctx, bodyKey(ordinal, part), partSize)
	}
	return err
}

func (s *store) SkipParked(ctx context.Context, ordinal uint64) error {
	return s.unpark(ctx, ordinal, condition{})
}

func (s *store) ListParked(ctx context.Context, after uint64) ([]relay.ParkedEvent, error) {
	h, err := s.items.head(ctx)
	if err != nil {
		return nil, err
	}
	var listed []relay.ParkedEvent
	// A page may have only empty items.
	for len(listed) == 0 && after < h.checkpoint.LastParked {
		page, _, err := s.items.between(ctx, parkedKey(after+1), parkedKey(h.checkpoint.LastParked))
		if len(page) == 0 {
			return nil, err
		}
		for _, stored := range page {
			ordinal, _ := strconv.ParseUint(strings.TrimPrefix(textOf(stored[sortKey]), parkedPrefix), 10, 64) // It lies between two such keys.
			after = max(ordinal, after+1)
			if stored["summary"] != nil {
				listed = append(listed, relay.ParkedEvent{Ordinal: after, Ref: textOf(stored["ref"]), Summary: blobOf(stored["summary"])})
			}
		}
	}
	return listed, nil
}

func (s *store) ReadParked(ctx context.Context, ordinals []uint64) ([]relay.ParkedEvent, error) {
	// Reading the head checks the format.
	if _, err := s.items.head(ctx); err != nil {
		return nil, err
	}
	var wanted []*relay.ParkedEvent
	for _, ordinal := range slices.Sorted(slices.Values(ordinals)) {
		wanted = append(wanted, &relay.ParkedEvent{Ordinal: ordinal})
	}
	if err := each(ctx, wanted, s.readParked); err != nil {
		return nil, err
	}
	var found []relay.ParkedEvent
	for _, parked := range wanted {
		if parked.Ordinal != 0 {
			found = append(found, *parked)
		}
	}
	return found, nil
}

// readParked fills in the event with the given Ordinal, or clears the Ordinal if there is no such event.
func (s *store) readParked(ctx context.Context, parked *relay.ParkedEvent) error {
	stored, err := s.items.get(ctx, parkedKey(parked.Ordinal))
	if err != nil || stored["summary"] == nil {
		parked.Ordinal = 0
		return err
	}
	parked.Ref = textOf(stored["ref"])
	parked.Summary = blobOf(stored["summary"])
	parked.Body = blobOf(stored["data"])
	for part := 1; part < int(numberOf(stored["parts"])); part++ {
		rest, err := s.items.get(ctx, bodyKey(parked.Ordinal, part))
		if err != nil {
			return err
		}
		if len(rest) == 0 {
			return errors.New("a parked event lacks a part; it may have just been skipped")
		}
		parked.Body = append(parked.Body, blobOf(rest["data"])...)
	}
	return nil
}

func (s *store) dropParked(ctx context.Context) error {
	removeAll := func(names []string) error {
		return each(ctx, names, func(ctx context.Context, name string) error {
			_, err := s.items.remove(ctx, name, condition{})
			return err
		})
	}
	if err := s.items.eachPage(ctx, parkedPrefix, removeAll); err != nil {
		return err
	}
	return s.items.eachPage(ctx, bodyPrefix, removeAll)
}

// SkipManyParked implements relay.BulkSkipper with parallel calls. BatchWriteItem would
// need another privilege, and would not say which items existed or how many parts they had.
func (s *store) SkipManyParked(ctx context.Context, ordinals []uint64) (removed []uint64, err error) {
	var mutex sync.Mutex
	err = each(ctx, ordinals, func(ctx context.Context, ordinal uint64) error {
		stored, err := s.items.remove(ctx, parkedKey(ordinal), condition{})
		if err != nil || stored["summary"] == nil {
			return err
		}
		mutex.Lock()
		removed = append(removed, ordinal)
		mutex.Unlock()
		return s.removeBodyParts(ctx, ordinal, int(numberOf(stored["parts"])))
	})
	return removed, err
}
