package droplog

import (
	"context"
	"slices"
	"time"

	"github.com/relay/relay"
)

// Skip is one command's records, which are stored before its events are removed.
type Skip struct {
	writer *Writer
	// The records have this time, and are in the chunks from first on.
	at    time.Time
	first uint64
}

// BeginSkip stores records as unconfirmed. There must be at least one, and all must have
// the same time. With partial, the skip has more events than records, which the log counts as a Loss.
func (w *Writer) BeginSkip(ctx context.Context, records []Record, partial bool) (skip Skip, err error) {
	skip = Skip{writer: w, at: records[0].At}
	for i := range records {
		records[i].Unconfirmed = true
	}
	var lost time.Time
	if partial {
		lost = skip.at
	}
	skip.first, err = w.appendAfter(ctx, lost, records)
	return skip, err
}

// Confirm takes the ordinals of the events that the skip has removed, and of those that it may
// have. It confirms the records of the first, keeps those of the second, and removes all others.
func (s Skip) Confirm(ctx context.Context, removed, unsure []uint64) error {
	slices.Sort(removed)
	unsure = slices.Sorted(slices.Values(unsure))
	return s.writer.rewrite(ctx, s.first, func(record *Record) (keep bool) {
		if !record.Unconfirmed || !record.At.Equal(s.at) {
			return true
		}
		_, confirmed := slices.BinarySearch(removed, record.Ordinal)
		_, open := slices.BinarySearch(unsure, record.Ordinal)
		record.Unconfirmed = !confirmed
		return confirmed || open
	})
}

// rewrite lets edit change or remove each record in the chunks from first on.
func (w *Writer) rewrite(ctx context.Context, first uint64, edit func(*Record) (keep bool)) error {
	return w.withTerm(ctx, func() error {
		for index, h := range w.chunks {
			if h.ordinal < first {
				continue
			}
			stored, err := w.store.ReadParked(ctx, []uint64{h.ordinal})
			if err != nil {
				return err
			}
			if len(stored) == 0 {
				continue
			}
			records, err := decodeChunk(stored[0])
			if err != nil {
				return err
			}
			var kept []Record
			for _, record := range records {
				if edit(&record) {
					kept = append(kept, record)
				}
			}
			var chunk relay.ParkedEvent
			chunk, w.chunks[index] = encodeChunk(h.ordinal, h.Before, kept, largestChunk)
			if _, err := w.store.Renew(ctx, w.lease, relay.StoreWrite{Park: []relay.ParkedEvent{chunk}}); err != nil {
				return err
			}
			if h.ordinal == w.last && len(w.open) > 0 {
				w.open = kept
			}
		}
		return nil
	})
}
