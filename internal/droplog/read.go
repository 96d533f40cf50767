package droplog

import (
	"context"
	"slices"
	"time"

	"github.com/relay/relay"
)

// Loss says which records a log no longer has.
type Loss struct {
	// Until is the time of the newest record that was dropped to make room, or zero.
	Until time.Time
	// Damage is set if a chunk cannot be read. Any record may be absent then.
	Damage error
}

// listChunks returns a header with no records for a chunk whose own cannot be read, and the damage.
func listChunks(ctx context.Context, store relay.Store) (chunks []header, damage, err error) {
	for after := uint64(0); ; {
		page, err := store.ListParked(ctx, after)
		if err != nil || len(page) == 0 {
			return chunks, damage, err
		}
		for _, stored := range page {
			h, err := decodeHeader(stored)
			if err != nil {
				damage = err
			}
			chunks = append(chunks, h)
		}
		after = page[len(page)-1].Ordinal
	}
}

// Read visits a log's records, the oldest first. It changes nothing, and is safe beside a writer.
func Read(ctx context.Context, store relay.Store, visit func(Record) error) (loss Loss, err error) {
	const chunksPerRead = 32
	var chunks []header
	if chunks, loss.Damage, err = listChunks(ctx, store); err != nil {
		return loss, err
	}
	var previous uint64
	for page := range slices.Chunk(chunks, chunksPerRead) {
		var ordinals []uint64
		for _, h := range page {
			ordinals = append(ordinals, h.ordinal)
		}
		stored, err := store.ReadParked(ctx, ordinals)
		if err != nil {
			return loss, err
		}
		for _, h := range page {
			if h.ordinal != previous+1 {
				loss.Until = later(loss.Until, h.Before)
			}
			previous = h.ordinal
			index := slices.IndexFunc(stored, func(chunk relay.ParkedEvent) bool { return chunk.Ordinal == h.ordinal })
			if index < 0 {
				loss.Until = later(loss.Until, h.Newest) // A writer has just dropped it.
				continue
			}
			records, err := decodeChunk(stored[index])
			if err != nil {
				loss.Damage = err
			}
			for _, record := range records {
				if err := visit(record); err != nil {
					return loss, err
				}
			}
		}
	}
	return loss, nil
}
