package route

import (
	"context"
	"fmt"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/delivery"
	"github.com/relay/relay/internal/lease"
)

const (
	sinkNotePrefix = "sink:"
	// sinkNoteBytes bounds a sink's notes, which come back with every renewal of the lease.
	sinkNoteBytes = 32 << 10
)

// Connect connects a sink within its timeout.
func Connect(
	ctx context.Context, route string, sink relay.Sink, tuning *Tuning, scope string, warn func(kind, message string),
) (relay.Writer, error) {
	return connect(ctx, sink, relay.WriteOptions{Route: route, Scope: scope, Calls: tuning.InFlight, Timeout: tuning.Timeout, Warn: warn})
}

func connect(ctx context.Context, sink relay.Sink, options relay.WriteOptions) (relay.Writer, error) {
	ctx, cancel := context.WithTimeout(ctx, options.Timeout)
	defer cancel()
	writer, err := sink.Connect(ctx, options)
	switch {
	case err == nil:
		return writer, nil
	case ctx.Err() != nil:
		return nil, fmt.Errorf("no answer from the sink within %s: %w", options.Timeout, err)
	}
	return nil, err
}

// DeadLetterHeaders are the headers that an event gains on its way to a dead-letter target.
func DeadLetterHeaders() []string { return []string{delivery.ReasonHeader, delivery.RouteHeader} }

// WithNotes returns a sink that reads a route's notes and stores none. A replay or an audit
// uses it to place each event where that route does.
func WithNotes(sink relay.Sink, notes relay.Notes) relay.Sink { return sinkWithNotes{sink, notes} }

type sinkWithNotes struct {
	relay.Sink
	notes relay.Notes
}

func (s sinkWithNotes) Connect(ctx context.Context, options relay.WriteOptions) (relay.Writer, error) {
	options.Notes = newSinkNotes(s.notes, nil)
	return s.Sink.Connect(ctx, options)
}

// sinkNotes implements relay.SinkNotes. Without a lease, it keeps new values only in memory.
type sinkNotes struct {
	lease  *lease.Writer
	values map[string]string
	bytes  int
}

func newSinkNotes(all relay.Notes, writer *lease.Writer) *sinkNotes {
	notes := &sinkNotes{lease: writer, values: map[string]string{}}
	for topic, value := range all {
		if key, ofSink := strings.CutPrefix(string(topic), sinkNotePrefix); ofSink {
			notes.put(key, value)
		}
	}
	return notes
}

func (n *sinkNotes) Get(key string) string { return n.values[key] }

func (n *sinkNotes) Set(ctx context.Context, key, value string) error {
	if n.values[key] == "" && n.bytes+len(key)+len(value) > sinkNoteBytes {
		return relay.ErrNotesFull
	}
	if n.lease != nil {
		if err := n.lease.SetNote(ctx, relay.NoteKey(sinkNotePrefix+key), value); err != nil {
			return err
		}
	}
	n.put(key, value)
	return nil
}

func (n *sinkNotes) put(key, value string) {
	if n.values[key] == "" {
		n.bytes += len(key) + len(value)
	}
	n.values[key] = value
}
