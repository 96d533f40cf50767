package droplog

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
)

// Log follows a route's key in the key of one of its logs. No saved name begins with a dot.
type Log string

// Skips have a log of their own, so that a flood of dead letters cannot push them out.
const (
	Skips   Log = "@.skipped"
	Letters Log = "@.dead-letters"
)

// Logs are all that a route has.
var Logs = []Log{Skips, Letters}

// Key is the log's key in the store.
func (l Log) Key(routeKey string) string { return routeKey + string(l) }

// Kept is how many of its newest records a log keeps. It has less than one chunk more.
const Kept = 100_000

const (
	// All writers use one holder's name, so each can begin a term at once. That fences the others, which then begin again.
	holder   = "records"
	leaseTTL = time.Second
	attempts = 20
	// A chunk with fewer records than openBelow takes further ones, so that single records do not make a chunk each.
	openBelow = 100
)

var conflictBackoff = backoff.Policy{Base: 10 * time.Millisecond, Max: 500 * time.Millisecond}

// Writer adds to one log. It is for one goroutine, but any number of writers may share a log.
type Writer struct {
	store relay.Store
	kept  int

	// The rest is valid only while inTerm is set.
	inTerm bool
	lease  relay.Lease
	last   uint64
	chunks []header
	// open has the records of the last chunk, if that takes further ones.
	open []Record
}

// NewWriter takes the store of a log's Key, and does not connect.
func NewWriter(store relay.Store) *Writer { return &Writer{store: store, kept: Kept} }

// appendAfter stores records durably, and returns the ordinal of the first chunk that has any. It also takes
// the time of the newest record that the caller had to drop, or zero. After an error it may have stored some.
func (w *Writer) appendAfter(ctx context.Context, lost time.Time, records []Record) (first uint64, err error) {
	for len(records) > 0 && err == nil {
		err = w.withTerm(ctx, func() error {
			taken, err := w.appendChunks(ctx, lost, records, &first)
			if err == nil {
				records, lost = records[taken:], time.Time{}
			}
			return err
		})
	}
	return first, err
}

// appendChunks makes one write, and returns how many of the records that has stored.
func (w *Writer) appendChunks(ctx context.Context, lost time.Time, records []Record, first *uint64) (taken int, err error) {
	const chunksPerWrite = 16
	var before time.Time
	var write relay.StoreWrite
	remaining := records
	switch tail := len(w.chunks) - 1; {
	case len(w.open) > 0 && lost.IsZero():
		before = w.chunks[tail].Before
		remaining = slices.Concat(w.open, records[:min(len(records), chunksPerWrite*chunkRecords)])
		taken = -len(w.open)
		w.chunks = w.chunks[:tail]
		w.last--
	case tail >= 0:
		before = w.chunks[tail].Newest
	}
	if !lost.IsZero() {
		before = later(before, lost)
		w.last++ // A reader takes the unused ordinal for a chunk that was dropped.
	}
	if *first == 0 {
		*first = w.last + 1
	}
	for len(remaining) > 0 && len(write.Park) < chunksPerWrite {
		w.last++
		chunk, h := encodeChunk(w.last, before, remaining, chunkBytes)
		write.Park = append(write.Park, chunk)
		w.chunks = append(w.chunks, h)
		w.open = nil
		if h.Records < openBelow && h.Records == len(remaining) {
			w.open = slices.Clone(remaining)
		}
		before, remaining, taken = h.Newest, remaining[h.Records:], taken+h.Records
	}
	write.Unpark = w.takeSurplus()
	write.Checkpoint = &relay.Checkpoint{Position: "{}", LastParked: w.last}
	_, err = w.store.Renew(ctx, w.lease, write)
	return taken, err
}

// takeSurplus returns the oldest chunks that the log can do without.
func (w *Writer) takeSurplus() (ordinals []uint64) {
	total := 0
	for _, chunk := range w.chunks {
		total += chunk.Records
	}
	for len(w.chunks) > 1 && total-w.chunks[0].Records >= w.kept {
		total -= w.chunks[0].Records
		ordinals = append(ordinals, w.chunks[0].ordinal)
		w.chunks = w.chunks[1:]
	}
	return ordinals
}

// withTerm runs work in a term, and again in a new one if another writer has come between.
func (w *Writer) withTerm(ctx context.Context, work func() error) error {
	for attempt := 1; ; attempt++ {
		err := w.begin(ctx)
		if err == nil {
			err = work()
		}
		w.inTerm = err == nil
		if !errors.Is(err, relay.ErrLeaseLost) {
			return err
		}
		// The error is not wrapped, since the route's own lease is not in question.
		if attempt == attempts || !backoff.Sleep(ctx, conflictBackoff.Delay(attempt)) {
			return errors.New("other processes keep writing the route's records")
		}
	}
}

func (w *Writer) begin(ctx context.Context) error {
	if w.inTerm {
		return nil
	}
	lease, record, err := w.store.Acquire(ctx, holder, leaseTTL)
	if err != nil {
		return err
	}
	w.lease, w.last, w.open = lease, record.LastParked, nil
	if w.chunks, _, err = listChunks(ctx, w.store); err != nil || len(w.chunks) == 0 {
		return err
	}
	tail := w.chunks[len(w.chunks)-1]
	if tail.ordinal != w.last || tail.Records == 0 || tail.Records >= openBelow {
		return nil
	}
	stored, err := w.store.ReadParked(ctx, []uint64{tail.ordinal})
	if len(stored) > 0 {
		w.open, _ = decodeChunk(stored[0]) // A damaged chunk stays as it is, and must not stop the route.
	}
	return err
}

// Drop removes the log in a store.
func Drop(ctx context.Context, store relay.Store) error {
	_, err := store.Drop(ctx)
	if held := (*relay.LeaseHeldError)(nil); !errors.As(err, &held) {
		return err
	}
	lease, _, err := store.Acquire(ctx, holder, leaseTTL)
	if err == nil {
		err = store.Release(ctx, lease)
	}
	if err == nil {
		_, err = store.Drop(ctx)
	}
	return err
}
