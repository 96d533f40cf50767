package publisher

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"sync"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/relay/relay/internal/panics"
)

// sequences has the highest sequence number that each stream has acknowledged.
type sequences struct {
	mutex   sync.Mutex
	highest map[string]uint64
}

// ackWatch compares the acknowledgements that one writer gets with those of the writers before it. The mutex of all guards its maps.
type ackWatch struct {
	all *sequences
	// earlier is what all had when the writer connected.
	earlier map[string]uint64
	// seen has the streams that have answered the writer.
	seen map[string]bool
}

func (s *sequences) newWatch() ackWatch {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.highest == nil {
		s.highest = map[string]uint64{}
	}
	return ackWatch{all: s, earlier: maps.Clone(s.highest), seen: map[string]bool{}}
}

// record returns the stream's earlier sequence number if the stream has fallen below it, and otherwise 0.
// It also reports whether this is the stream's first answer to the writer.
func (a ackWatch) record(ack *jetstream.PubAck) (fellFrom uint64, first bool) {
	a.all.mutex.Lock()
	defer a.all.mutex.Unlock()
	first = !a.seen[ack.Stream]
	a.seen[ack.Stream] = true
	// A stream that gives out a number again has lost the message that had it.
	if ack.Sequence <= a.earlier[ack.Stream] {
		fellFrom = a.earlier[ack.Stream]
		delete(a.earlier, ack.Stream)
	}
	if fellFrom > 0 || ack.Sequence > a.all.highest[ack.Stream] {
		a.all.highest[ack.Stream] = ack.Sequence
	}
	return fellFrom, first
}

// checkAck warns if a stream may lose what it acknowledges, or has done so.
func (w *writer) checkAck(ack *jetstream.PubAck) {
	if ack.Duplicate {
		return
	}
	fellFrom, first := w.acks.record(ack)
	if fellFrom > 0 {
		w.options.Warn("data_loss", fmt.Sprintf("stream %s had acknowledged messages up to number %d, and is now at %d, "+
			"so it has lost messages or was created again; "+
			"find them with `relay verify`, and send them again with `relay replay`", ack.Stream, fellFrom, ack.Sequence))
	}
	// Connect has inspected the stream of a fixed subject. Only an acknowledgement names that of any other.
	if first && !w.fixed {
		go panics.Log(slog.Default(), "inspecting a NATS stream", func() { w.inspectStream(ack.Stream) })
	}
}

// inspectStream gives up if relay may not ask, since it would only have warned.
func (w *writer) inspectStream(name string) {
	ctx, cancel := context.WithTimeout(context.Background(), w.options.Timeout)
	defer cancel()
	if stream, err := w.readStream(ctx, name); err == nil {
		w.warnOfSettings(stream.CachedInfo())
	}
}

func (w *writer) warnOfSettings(info *jetstream.StreamInfo) {
	name := info.Config.Name
	if info.Config.Retention == jetstream.InterestPolicy && info.State.Consumers == 0 {
		w.options.Warn("stream_without_consumers", fmt.Sprintf("stream %s keeps messages only for its consumers and has none, "+
			"so events wait until you create one", name))
	}
	if info.Config.Storage == jetstream.MemoryStorage {
		w.options.Warn("memory_stream", fmt.Sprintf("stream %s is kept in memory, so restarting its servers loses events; use file storage", name))
	}
	if info.Config.PersistMode == jetstream.AsyncPersistMode {
		w.options.Warn("async_stream", fmt.Sprintf("stream %s has persist_mode async, "+
			"so it loses acknowledged events if its server is killed; use a stream with the default mode", name))
	}
}
