package route

import (
	"context"
	"strings"

	"github.com/relay/relay"
)

const (
	sinkNotePrefix = "sink:"
	// sinkNoteBytes bounds a sink's notes, which come back with every renewal of the lease.
	sinkNoteBytes = 32 << 10
)

// leaderSink tells a sink what only the route's leader knows.
type leaderSink struct {
	relay.Sink
	keeper *keeper
}

func (s leaderSink) Connect(ctx context.Context, options relay.WriteOptions) (relay.Writer, error) {
	options.Notes, options.Leading = newSinkNotes(*s.keeper.notes.Load(), s.keeper), s.keeper.maySend
	return s.Sink.Connect(ctx, options)
}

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

// sinkNotes implements relay.SinkNotes. Without a keeper, it keeps new values only in memory.
type sinkNotes struct {
	keeper *keeper
	values map[string]string
	bytes  int
}

func newSinkNotes(all relay.Notes, keeper *keeper) *sinkNotes {
	notes := &sinkNotes{keeper: keeper, values: map[string]string{}}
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
	if n.keeper != nil {
		err := n.keeper.withStore(ctx, func(ctx context.Context, store relay.Store) error {
			return store.Note(ctx, relay.NoteKey(sinkNotePrefix+key), value)
		})
		if err != nil {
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
