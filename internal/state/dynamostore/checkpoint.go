package dynamostore

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
)

const (
	// Every renewal and every read by a standby is billed by the head's whole size,
	// so a checkpoint moves out of the head long before DynamoDB's limit of 400 KB.
	largestInline = 16 << 10
	partSize      = 350 << 10
	partPrefix    = "part/"
)

// spill is a checkpoint that is too large for the head, and is stored in parts.
// The parts are written before a head names them, and are never changed.
type spill struct {
	name  string
	parts int
	// bytes is the spill's size, or zero if an earlier term wrote it.
	bytes int
}

// A spill's name begins with its epoch. Once that epoch is over, no head can come to name the spill.
func spillPrefix(epoch int64) string { return fmt.Sprintf("%020d-", epoch) }

func (p spill) key(part int) string { return fmt.Sprintf("%s%s/%04d", partPrefix, p.name, part) }

// stage returns the head's attributes for a checkpoint. It first writes the checkpoint's parts, if that needs any.
func (s *store) stage(ctx context.Context, epoch int64, checkpoint relay.Checkpoint) (item, spill, error) {
	packed := pack(checkpoint)
	attributes := item{
		"generation": number(int64(checkpoint.Generation)), "scope": text(checkpoint.Scope), "gap": text(checkpoint.Gap),
		"last_parked": number(int64(checkpoint.LastParked)), "checkpoint": blob(packed), "spill": nil, "parts": nil,
	}
	if len(packed) <= largestInline {
		return attributes, spill{}, nil
	}
	staged := spill{name: spillPrefix(epoch) + rand.Text(), bytes: len(packed)}
	for data := range slices.Chunk(packed, partSize) {
		staged.parts++ // A put that fails may still be applied, so its part counts.
		if err := s.items.put(ctx, staged.key(staged.parts-1), item{"data": blob(data)}, condition{}); err != nil {
			return nil, staged, err
		}
	}
	maps.Copy(attributes, item{"checkpoint": nil, "spill": text(staged.name), "parts": number(int64(staged.parts))})
	return attributes, staged, nil
}

var errPartMissing = errors.New("a part of it is missing")

// readRecord still returns the generation if the rest is unreadable.
func (s *store) readRecord(ctx context.Context, h head) (relay.RouteRecord, error) {
	record := relay.RouteRecord{Checkpoint: h.checkpoint, Notes: h.notes, Holder: h.liveHolder(), Renewal: fmt.Sprint(h.version())}
	if h.packed == nil && h.spill.name == "" {
		return record, nil
	}
	packed := h.packed
	for part := range min(h.spill.parts, largestCheckpoint/partSize) {
		stored, err := s.items.get(ctx, h.spill.key(part))
		if err != nil {
			return record, err
		}
		if len(stored) == 0 {
			return record, state.Unusable("stored checkpoint", errPartMissing)
		}
		packed = append(packed, blobOf(stored["data"])...)
	}
	if err := unpack(packed, &record.Checkpoint); err != nil {
		return record, state.Unusable("stored checkpoint", err)
	}
	return record, nil
}

// discardSpills deletes this term's spills before the current one. It leaves to a later call, or term, what it has no time for.
func (s *store) discardSpills(ctx context.Context, current spill) {
	for len(s.spills) > 0 {
		old := &s.spills[0]
		if old.parts == 0 {
			s.spills = s.spills[1:]
			continue
		}
		if s.items.removePart(ctx, old.key(old.parts-1), min(old.bytes, partSize)) != nil {
			break
		}
		old.parts--
	}
	if current.parts > 0 {
		s.spills = append(s.spills, current)
	}
}

// sweep deletes the parts that were written before an epoch, apart from those of the current spill.
func (s *store) sweep(ctx context.Context, epoch int64, current spill) error {
	return s.items.eachPage(ctx, partPrefix, func(names []string) error {
		for _, name := range names {
			if name >= partPrefix+spillPrefix(epoch) || strings.HasPrefix(name, partPrefix+current.name+"/") {
				continue
			}
			if err := s.items.removePart(ctx, name, largestInline); err != nil {
				return err
			}
		}
		return nil
	})
}
