package shards

import (
	"encoding/json"
	"fmt"
	"time"

	"github.com/relay/relay"
)

const positionVersion = 1

// stamp is Unix time in seconds. Zero is no time.
type stamp int64

func stampOf(t time.Time) stamp { return stamp(max(0, t.Unix())) }
func (s stamp) time() time.Time { return time.Unix(int64(s), 0) }
func (s stamp) String() string  { return s.time().UTC().Format(time.RFC3339) }

// header is the part of a position that does not grow with the stream.
type header struct {
	// Batch counts the batches that had events. It must come first; see positionBudget.commit.
	Batch   uint64 `json:"batch"`
	Kind    string `json:"kind"`
	Version int    `json:"version"`
	Stream  string `json:"stream"`
	// Began is when the route's first position was made. With Latest, older changes are left out.
	Began  stamp `json:"began"`
	Latest bool  `json:"latest,omitempty"`
	// All changes that are older than Drained lie before the position.
	Drained stamp `json:"drained,omitempty"`
	// Retention is the stream's, in seconds, when the position was made. Changes before Trimmed may have left
	// the stream under a shorter one.
	Retention int64 `json:"retention,omitempty"`
	Trimmed   stamp `json:"trimmed,omitempty"`
	// Ignored is when the route first read a new item that held no event. It is zero once the route has found an event.
	Ignored stamp `json:"ignored,omitempty"`
	// Pruned says that the ancestors of the shards may be left out. They are finished.
	Pruned bool `json:"pruned,omitempty"`
	// Segments is above zero until the scan is over. Its segments are the only shards until then.
	Segments int `json:"segments,omitempty"`
	// End is set in the position of a range that has an end.
	End *rangeEnd `json:"stretch,omitempty"`
}

type position struct {
	header
	Shards []progress `json:"shards"`
}

// progress is one shard's part of a position.
type progress struct {
	ID string `json:"id"`
	// After is the last record that has none unread before it, and At its time.
	After string `json:"after,omitempty"`
	At    stamp  `json:"at,omitempty"`
	// Seen is a time that no unread record is older than.
	Seen stamp `json:"seen"`
	// Records are numbered for their marks: Base stands for the first that was
	// read, Count is how many lie up to After, and Ahead are those passed beyond it.
	Base  uint64   `json:"base,omitempty"`
	Count uint64   `json:"count,omitempty"`
	Ahead []uint64 `json:"ahead,omitempty"`
	// Done is when the shard was finished, and Followed says that a child has been started.
	Done     stamp `json:"done,omitempty"`
	Followed bool  `json:"followed,omitempty"`
}

// hasMore reports whether records are still to come from the shard or from an unknown child.
func (p progress) hasMore() bool { return p.Done == 0 || !p.Followed }

func mustMarshal[Part header | progress | position](part Part) []byte {
	text, err := json.Marshal(part)
	if err != nil {
		panic(err) // Strings and numbers always encode.
	}
	return text
}

func (p position) encode() relay.Position { return relay.Position(mustMarshal(p)) }

func parsePosition(text relay.Position, kind string) (position, error) {
	var p position
	err := json.Unmarshal([]byte(text), &p)
	switch {
	case p.Kind == kind && p.Version > positionVersion:
		return p, relay.Misconfigured.Wrap(fmt.Errorf("the checkpoint has format %d, which this release cannot read; upgrade relay", p.Version))
	case p.Kind != kind && p.Kind != "":
		return p, relay.Gapf("the checkpoint is from a source of type %.40q, not %s", p.Kind, kind)
	case err != nil, p.Kind == "", p.Stream == "", p.Began <= 0, p.Segments < 0, p.Segments > MostSegments:
		return p, relay.Gapf("the checkpoint is damaged")
	}
	return p, nil
}

// oldestUnread is a time that no record after the position is older than.
func (p position) oldestUnread() stamp {
	var oldest stamp
	for _, shard := range p.Shards {
		if shard.hasMore() && (oldest == 0 || shard.Seen < oldest) {
			oldest = shard.Seen
		}
	}
	if oldest == 0 || p.Segments > 0 {
		return p.Began
	}
	return oldest
}

// encodePosition joins each shard's cached text, since most do not change from batch to batch.
func encodePosition(head header, shards []*shard) relay.Position {
	start := mustMarshal(head)
	size := len(start) + len(`,"shards":[]`)
	for _, s := range shards {
		if s.encoded == nil {
			s.encoded = mustMarshal(s.withAhead())
		}
		size += len(s.encoded) + 1
	}
	text := append(make([]byte, 0, size), start[:len(start)-1]...)
	text = append(text, `,"shards":[`...)
	for i, s := range shards {
		if i > 0 {
			text = append(text, ',')
		}
		text = append(text, s.encoded...)
	}
	return relay.Position(append(text, "]}"...))
}
