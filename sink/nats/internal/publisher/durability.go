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

func (s *sequences) snapshot() map[string]uint64 {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return maps.Clone(s.highest)
}

// checkAck warns if a stream may lose what it acknowledges, or has done so.
func (w *writer) checkAck(ack *jetstream.PubAck) {
	if ack.Duplicate {
		return
	}
	all := &w.acknowledged
	all.mutex.Lock()
	earlier, seen := w.earlier[ack.Stream], w.seen[ack.Stream]
	if all.highest == nil {
		all.highest = map[string]uint64{}
	}
	// A stream that gives out a number again has lost the message that had it.
	lost := ack.Sequence <= earlier
	if lost {
		delete(w.earlier, ack.Stream)
	}
	if w.seen[ack.Stream] = true; lost || ack.Sequence > all.highest[ack.Stream] {
		all.highest[ack.Stream] = ack.Sequence
	}
	all.mutex.Unlock()

	if lost {
		w.options.Warn("data_loss", fmt.Sprintf("stream %s had acknowledged messages up to number %d, and is now at %d, so it has lost messages or was created again; "+
			"find them with `relay verify`, and send them again with `relay replay`", ack.Stream, earlier, ack.Sequence))
	}
	// Connect has inspected the stream of a fixed subject. Only an acknowledgement names that of any other.
	if !seen && !w.fixed {
		go panics.Log(slog.Default(), "inspecting a NATS stream", func() { w.inspectStream(ack.Stream) })
	}
}

// inspectStream gives up if relay may not ask, since it would only have warned.
func (w *writer) inspectStream(name string) {
	ctx, cancel := context.WithTimeout(context.Background(), w.options.Timeout)
	defer cancel()
	if stream, err := w.streams.Stream(ctx, name); err == nil {
		w.warnOfSettings(stream.CachedInfo())
	}
}

func (w *writer) warnOfSettings(info *jetstream.StreamInfo) {
	name := info.Config.Name
	if info.Config.Retention == jetstream.InterestPolicy && info.State.Consumers == 0 {
		w.options.Warn("stream_without_consumers", fmt.Sprintf("stream %s keeps messages only for its consumers and has none, so events wait until you create one", name))
	}
	if info.Config.Storage == jetstream.MemoryStorage {
		w.options.Warn("memory_stream", fmt.Sprintf("stream %s is kept in memory, so restarting its servers loses events; use file storage", name))
	}
	if info.Config.PersistMode == jetstream.AsyncPersistMode {
		w.options.Warn("async_stream", fmt.Sprintf("stream %s has persist_mode async, so it loses acknowledged events if its server is killed; use a stream with the default mode", name))
	}
}
