// Package dedupe derives the ids by which a repeated event is recognised. A consumer
// drops repeats with an inbox: [github.com/relay/relay/dedupe/pginbox] for
// Postgres, or [github.com/relay/relay/dedupe/dynamoinbox] for DynamoDB.
package dedupe

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
)

// EventID derives an id for an event whose writer gave it none. The parts must
// be the same each time that the event is read, as its place in a log is. The result is a
// version 8 UUID, and equal parts give the same one in every release.
func EventID(parts ...string) string {
	sum := digest("event", parts)
	sum[6] = sum[6]&0x0f | 0x80
	sum[8] = sum[8]&0x3f | 0x80
	text := hex.AppendEncode(make([]byte, 0, 36), sum[:4])
	for _, group := range [][]byte{sum[4:6], sum[6:8], sum[8:10], sum[10:16]} {
		text = hex.AppendEncode(append(text, '-'), group)
	}
	return string(text)
}

// TransportID derives the 64 hex digits under which a broker drops repeats.
//
// A broker silently discards a message whose id it has seen, so no single part
// will do: the scope changes when history is sent again on purpose, writers may
// reuse an event id, and a database crash may reissue a sequence.
func TransportID(scope, sequence, eventID string) string {
	sum := digest("transport", []string{scope, sequence, eventID})
	return hex.EncodeToString(sum[:])
}

// digest puts each part's length before it, so that no two lists hash alike.
func digest(purpose string, parts []string) [sha256.Size]byte {
	input := append(make([]byte, 0, 192), purpose...)
	for _, part := range parts {
		input = binary.BigEndian.AppendUint64(input, uint64(len(part)))
		input = append(input, part...)
	}
	return sha256.Sum256(input)
}
