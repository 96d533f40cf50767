package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"time"

	"github.com/relay/relay"
)

const pollInterval = 100 * time.Millisecond

// reader opens the file for each batch, so it holds nothing between calls and notices a new file at once.
type reader struct {
	source  *Source
	options relay.ReadOptions
	at      position
	// caughtUp is set once a batch has reached the end of the file, and idle if the last batch was empty.
	caughtUp, idle bool
}

func (r *reader) Next(ctx context.Context) (relay.Batch, error) {
	if r.options.Until != "" && r.source.Reached(r.at.encode(), r.options.Until) {
		return relay.Batch{}, io.EOF
	}
	if r.idle {
		select {
		case <-time.After(pollInterval):
		case <-ctx.Done():
			return relay.Batch{}, ctx.Err()
		}
	}
	file, err := r.source.openAt(r.at)
	if err != nil {
		return relay.Batch{}, err
	}
	defer file.Close()

	var events []*relay.Event
	offset := r.at.Offset
	room := r.options.BatchBytes
	lines := bufio.NewReader(io.NewSectionReader(file, offset, math.MaxInt64-offset))
	for {
		line, err := lines.ReadBytes('\n')
		if errors.Is(err, io.EOF) { // A line without its newline is not committed yet.
			r.caughtUp = true
			break
		}
		if err != nil {
			return relay.Batch{}, err
		}
		event := r.parse(line, offset)
		room -= event.Footprint()
		if room < 0 && len(events) > 0 {
			break
		}
		events = append(events, event)
		offset += int64(len(line))
	}
	r.idle = len(events) == 0
	r.at, err = positionAt(file, offset)
	if err != nil {
		return relay.Batch{}, fmt.Errorf("the file changed while it was read: %w", err)
	}
	return relay.Batch{Events: events, Position: r.at.encode(), CaughtUp: r.caughtUp}, nil
}

// entry is one line of the file.
type entry struct {
	ID            string          `json:"id"`
	AggregateType string          `json:"aggregate_type"`
	AggregateID   string          `json:"aggregate_id"`
	EventType     string          `json:"event_type"`
	CreatedAt     time.Time       `json:"created_at"`
	Payload       json.RawMessage `json:"payload"`
}

// parse returns the event of the line at an offset. No restart changes the offset, so it serves as the mark and the sequence.
func (r *reader) parse(line []byte, offset int64) *relay.Event {
	var e entry
	err := json.Unmarshal(line, &e)
	if err == nil && (e.ID == "" || e.CreatedAt.IsZero()) {
		err = errors.New("it needs an id and a created_at")
	}
	event := &relay.Event{
		ID: e.ID, AggregateType: e.AggregateType, AggregateID: e.AggregateID, Type: e.EventType, Time: e.CreatedAt, Payload: e.Payload,
		Mark:     relay.Mark{Minor: uint64(offset)},
		Sequence: string(relay.AppendSequence(nil, r.options.Generation, relay.PhaseStream, uint64(offset), 0)),
	}
	if err != nil {
		// The stub has the whole line, so the route can park it and go on with other aggregates.
		event.ID = fmt.Sprintf("line-at-%d", offset)
		event.Payload = line
		event.SetFault(fmt.Errorf("the line at byte %d of %s is not an event: %w", offset, r.source.path, err))
	}
	return event
}

// Commit does nothing, since the source never removes a line.
func (*reader) Commit(relay.Committed) {}

func (*reader) Features() relay.ReaderFeatures { return relay.ReaderFeatures{} }

func (*reader) Close() {}
