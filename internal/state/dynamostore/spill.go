package dynamostore

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/dynamodb"

	"github.com/relay/relay"
)

const (
	// Every renewal and every look of a standby is billed by the head's whole
	// size, so a checkpoint leaves it long before the limit of 400 KB.
	largestInline = 16 << 10
	partSize      = 350 << 10
	partPrefix    = "part/"
)

// spill is a set of parts. They are written before a head names them, and never changed.
type spill struct {
	name  string
	parts int
	// bytes is its size, or zero if an earlier term wrote it.
	bytes int
}

// A spill's name begins with its epoch. Once that is over, no head can come to name it.
func spillPrefix(epoch int64) string { return fmt.Sprintf("%020d-", epoch) }

func (p spill) key(part int) string { return fmt.Sprintf("%s%s/%04d", partPrefix, p.name, part) }

// stage returns the head's attributes for a checkpoint, having written its parts if it needs any.
func (s *store) stage(ctx context.Context, epoch int64, checkpoint relay.Checkpoint) (item, spill, error) {
	packed, staged := pack(checkpoint), spill{}
	attributes := item{
		"generation": number(int64(checkpoint.Generation)), "scope": text(checkpoint.Scope), "gap": text(checkpoint.Gap),
		"last_parked": number(int64(checkpoint.LastParked)), "checkpoint": blob(packed), "spill": nil, "parts": nil,
	}
	if len(packed) <= largestInline {
		return attributes, staged, nil
	}
	staged.name, staged.bytes = spillPrefix(epoch)+rand.Text(), len(packed)
	for data := range slices.Chunk(packed, partSize) {
		part := s.key(staged.key(staged.parts))
		part["data"] = blob(data)
		staged.parts++
		if _, err := callPaced(ctx, s, len(data), (*dynamodb.Client).PutItem, &dynamodb.PutItemInput{TableName: &s.table.Name, Item: part}); err != nil {
			return nil, staged, err
		}
	}
	attributes["checkpoint"], attributes["spill"], attributes["parts"] = nil, text(staged.name), number(int64(staged.parts))
	return attributes, staged, nil
}

var errPartMissing = errors.New("a part of it is missing")

// record still returns the generation if the rest is unreadable. Its Holder goes by the holder's clock.
func (s *store) record(ctx context.Context, h head) (relay.RouteRecord, error) {
	record := relay.RouteRecord{
		Checkpoint: relay.Checkpoint{Generation: h.generation, Scope: h.scope, Gap: h.gap, LastParked: h.lastParked},
		Notes:      h.notes, Renewal: fmt.Sprint(h.beat),
	}
	if time.Since(h.renewed) < h.ttl {
		record.Holder = h.holder
	}
	if h.data == nil && h.spill == "" {
		return record, nil
	}
	packed := h.data
	for part := range min(h.parts, largestCheckpoint/partSize) {
		stored, err := s.get(ctx, spill{name: h.spill}.key(part))
		if err != nil {
			return record, err
		}
		if len(stored) == 0 {
			return record, unusable(errPartMissing)
		}
		packed = append(packed, blobOf(stored["data"])...)
	}
	if err := unpack(packed, &record.Checkpoint); err != nil {
		return record, unusable(err)
	}
	return record, nil
}

func unusable(cause error) error {
	return relay.Misconfigured.Wrap(fmt.Errorf("cannot use the stored checkpoint: %w; upgrade relay, or see what `relay checkpoint reset ROUTE --to earliest` would send again", cause))
}

// discard deletes the spills that this term no longer needs. What it has no time for is left to its next call, or the next term.
func (s *store) discard(ctx context.Context, current spill) {
	for len(s.spills) > 0 {
		old := &s.spills[0]
		if old.parts == 0 {
			s.spills = s.spills[1:]
			continue
		}
		if s.removePart(ctx, old.key(old.parts-1), min(old.bytes, partSize)) != nil {
			break
		}
		old.parts--
	}
	if current.parts > 0 {
		s.spills = append(s.spills, current)
	}
}

// sweep deletes the parts of the epochs before a head's, unless it names them.
func (s *store) sweep(ctx context.Context, h head) error {
	input := &dynamodb.QueryInput{
		TableName: &s.table.Name, ConsistentRead: new(true), ProjectionExpression: new("#i"), KeyConditionExpression: new("#r = :r AND begins_with(#i, :p)"),
		ExpressionAttributeNames: map[string]string{"#r": partitionKey, "#i": sortKey}, ExpressionAttributeValues: item{":r": text(s.route), ":p": text(partPrefix)},
	}
	for {
		reply, err := call(ctx, s, (*dynamodb.Client).Query, input)
		if err != nil {
			return err
		}
		for _, found := range reply.Items {
			if key := textOf(found[sortKey]); key < partPrefix+spillPrefix(h.epoch) && !strings.HasPrefix(key, partPrefix+h.spill+"/") {
				if err := s.removePart(ctx, key, largestInline); err != nil {
					return err
				}
			}
		}
		if input.ExclusiveStartKey = reply.LastEvaluatedKey; len(reply.LastEvaluatedKey) == 0 {
			return nil
		}
	}
}
