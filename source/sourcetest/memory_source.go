package sourcetest

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"sync"
	"time"

	"github.com/relay/relay"
)

// idleWait is how long a MemorySource's reader waits for an event before it returns an empty batch.
const idleWait = 50 * time.Millisecond

// MemorySource is a relay.Source that keeps its events, and the state of its routes, in memory. It never
// discards an event and has no optional feature. The zero value is empty and ready for use. Any goroutine may use it.
type MemorySource struct {
	stores MemoryStores

	mutex  sync.Mutex
	events []relay.Event
	// appended is closed by the next Append. It is nil until a reader asks for it.
	appended chan struct{}
}

var _ relay.Source = (*MemorySource)(nil)

// Append commits events. The source sets each one's Mark and Sequence, and its ID and Time if those are empty.
// The caller must not change an event's Payload or Headers afterwards.
func (s *MemorySource) Append(events ...relay.Event) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	for _, event := range events {
		number := len(s.events) + 1
		event.Mark = relay.Mark{Minor: uint64(number)}
		if event.ID == "" {
			event.ID = "event-" + strconv.Itoa(number)
		}
		if event.Time.IsZero() {
			event.Time = time.Now().UTC()
		}
		s.events = append(s.events, event)
	}
	if s.appended != nil {
		close(s.appended)
		s.appended = nil
	}
}

// committed returns the events so far, and a channel that is closed when there are more.
func (s *MemorySource) committed() ([]relay.Event, <-chan struct{}) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.appended == nil {
		s.appended = make(chan struct{})
	}
	return s.events, s.appended
}

// memoryPosition returns the position after so many events.
func memoryPosition(count int) relay.Position {
	return relay.Position(fmt.Sprintf(`{"kind":"memory","count":%d}`, count))
}

func parseMemoryPosition(position relay.Position) (count int, valid bool) {
	var parsed struct {
		Kind  string
		Count int
	}
	err := json.Unmarshal([]byte(position), &parsed)
	return parsed.Count, err == nil && parsed.Kind == "memory" && parsed.Count >= 0
}

// Start implements relay.Source.
func (s *MemorySource) Start(ctx context.Context, _ string, at relay.Point) (relay.Position, error) {
	if at == relay.Latest {
		return s.End(ctx)
	}
	return memoryPosition(0), nil
}

// End implements relay.Source.
func (s *MemorySource) End(context.Context) (relay.Position, error) {
	events, _ := s.committed()
	return memoryPosition(len(events)), nil
}

// Reached implements relay.Source.
func (*MemorySource) Reached(at, end relay.Position) bool {
	passed, atValid := parseMemoryPosition(at)
	wanted, endValid := parseMemoryPosition(end)
	return atValid && endValid && passed >= wanted
}

// Open implements relay.Source.
func (s *MemorySource) Open(_ context.Context, options relay.ReadOptions) (relay.Reader, error) {
	events, _ := s.committed()
	passed, valid := parseMemoryPosition(options.From)
	if !valid || passed > len(events) {
		return nil, relay.Gapf("the checkpoint is not from this in-memory source")
	}
	return &memoryReader{source: s, options: options, passed: passed}, nil
}

// Store implements relay.Source.
func (s *MemorySource) Store(route string) relay.Store { return s.stores.Store(route) }

// Features implements relay.Source.
func (*MemorySource) Features() relay.SourceFeatures { return relay.SourceFeatures{} }

type memoryReader struct {
	source  *MemorySource
	options relay.ReadOptions
	// passed is the number of events before the reader's position.
	passed   int
	caughtUp bool
}

func (r *memoryReader) Next(ctx context.Context) (relay.Batch, error) {
	if r.source.Reached(memoryPosition(r.passed), r.options.Until) {
		return relay.Batch{}, io.EOF
	}
	events, appended := r.source.committed()
	if r.caughtUp && r.passed == len(events) {
		select {
		case <-appended:
			events, _ = r.source.committed()
		case <-time.After(idleWait):
		case <-ctx.Done():
			return relay.Batch{}, ctx.Err()
		}
	}
	var batch relay.Batch
	room := r.options.BatchBytes
	for _, event := range events[r.passed:] {
		event.Sequence = string(relay.AppendSequence(nil, r.options.Generation, relay.PhaseStream, event.Mark.Minor, 0))
		room -= event.Footprint()
		if room < 0 && len(batch.Events) > 0 {
			break
		}
		batch.Events = append(batch.Events, &event)
	}
	r.passed += len(batch.Events)
	r.caughtUp = r.caughtUp || r.passed == len(events)
	batch.Position = memoryPosition(r.passed)
	batch.CaughtUp = r.caughtUp
	return batch, nil
}

func (*memoryReader) Commit(relay.Committed)         {}
func (*memoryReader) Features() relay.ReaderFeatures { return relay.ReaderFeatures{} }
func (*memoryReader) Close()                         {}
