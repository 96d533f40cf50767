package dynamostore

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/dynamodb/types"

	"github.com/relay/relay"
)

const (
	format     = 1
	headKey    = "head"
	notePrefix = "note_"
	// largestCheckpoint is far above a million shards. It keeps damaged data from exhausting memory.
	largestCheckpoint = 256 << 20
)

type item = map[string]types.AttributeValue

func text(value string) types.AttributeValue { return &types.AttributeValueMemberS{Value: value} }
func blob(value []byte) types.AttributeValue { return &types.AttributeValueMemberB{Value: value} }

func number(value int64) types.AttributeValue {
	return &types.AttributeValueMemberN{Value: strconv.FormatInt(value, 10)}
}

func textOf(value types.AttributeValue) string {
	if member, ok := value.(*types.AttributeValueMemberS); ok {
		return member.Value
	}
	return ""
}

func blobOf(value types.AttributeValue) []byte {
	if member, ok := value.(*types.AttributeValueMemberB); ok {
		return member.Value
	}
	return nil
}

func numberOf(value types.AttributeValue) (parsed int64) {
	if member, ok := value.(*types.AttributeValueMemberN); ok {
		parsed, _ = strconv.ParseInt(member.Value, 10, 64) // A condition on a wrong number fails.
	}
	return parsed
}

// head is a route's main item. A route that has none has a zero epoch and no notes.
type head struct {
	epoch, writes int64
	holder        string // empty unless the lease is taken
	ttl           time.Duration
	// renewed is by the holder's clock.
	renewed time.Time
	notes   relay.Notes
	// checkpoint lacks the fields that pack writes. Those are in packed, or else in the spill.
	checkpoint relay.Checkpoint
	packed     []byte
	spill      spill
}

// version changes with every write to a head, apart from a note.
type version struct{ epoch, writes int64 }

func (h head) version() version { return version{h.epoch, h.writes} }
func (h head) exists() bool     { return h.epoch != 0 || len(h.notes) > 0 }

// liveHolder trusts the holder's clock, so it must not decide a takeover.
func (h head) liveHolder() string {
	if time.Since(h.renewed) < h.ttl {
		return h.holder
	}
	return ""
}

// nextEpoch begins at the time, so that a route which is dropped and created again reuses no epoch.
func (h head) nextEpoch() int64 {
	if h.epoch == 0 {
		return time.Now().UnixMilli()
	}
	return h.epoch + 1
}

func parseHead(stored item) (head, error) {
	if found := numberOf(stored["format"]); len(stored) > 0 && found != format {
		return head{}, relay.Misconfigured.Wrap(fmt.Errorf("the route's state has format %d, which this release cannot read; upgrade relay", found))
	}
	return head{
		epoch: numberOf(stored["epoch"]), writes: numberOf(stored["writes"]), holder: textOf(stored["holder"]),
		ttl:     time.Duration(numberOf(stored["lease_ms"])) * time.Millisecond,
		renewed: time.UnixMilli(numberOf(stored["renewed_ms"])),
		notes:   notesOf(stored),
		checkpoint: relay.Checkpoint{
			Generation: uint32(numberOf(stored["generation"])), Scope: textOf(stored["scope"]), Gap: textOf(stored["gap"]),
			LastParked: uint64(numberOf(stored["last_parked"])),
		},
		packed: blobOf(stored["checkpoint"]),
		spill:  spill{name: textOf(stored["spill"]), parts: int(numberOf(stored["parts"]))},
	}, nil
}

func notesOf(stored item) relay.Notes {
	notes := relay.Notes{}
	for name, value := range stored {
		if key, isNote := strings.CutPrefix(name, notePrefix); isNote {
			notes[relay.NoteKey(key)] = textOf(value)
		}
	}
	return notes
}

// A compressor takes a megabyte, and there may be five checkpoints a second.
var compressors = sync.Pool{New: func() any {
	writer, _ := gzip.NewWriterLevel(nil, gzip.BestSpeed) // The level is valid.
	return writer
}}

// pack is gzip of: the position and the pending checkpoint, each after its length as a varint, and the settled marks.
func pack(checkpoint relay.Checkpoint) []byte {
	plain := binary.AppendUvarint(nil, uint64(len(checkpoint.Position)))
	plain = append(plain, checkpoint.Position...)
	plain = binary.AppendUvarint(plain, uint64(len(checkpoint.Pending)))
	plain = append(plain, checkpoint.Pending...)
	var packed bytes.Buffer
	writer := compressors.Get().(*gzip.Writer)
	defer compressors.Put(writer)
	writer.Reset(&packed)
	_, _ = writer.Write(append(plain, relay.EncodeMarks(checkpoint.Settled)...)) // A buffer takes everything.
	_ = writer.Close()
	return packed.Bytes()
}

var errDamaged = errors.New("it is damaged")

// unpack still returns the position if only the marks are unreadable.
func unpack(packed []byte, into *relay.Checkpoint) error {
	reader, err := gzip.NewReader(bytes.NewReader(packed))
	if err != nil {
		return errDamaged
	}
	plain, err := io.ReadAll(io.LimitReader(reader, largestCheckpoint))
	if err != nil || len(plain) == largestCheckpoint {
		return errDamaged
	}
	var fields [2][]byte
	for i := range fields {
		length, size := binary.Uvarint(plain)
		if size <= 0 || length > uint64(len(plain)-size) {
			return errDamaged
		}
		fields[i] = append(fields[i], plain[size:][:length]...)
		plain = plain[size:][length:]
	}
	into.Position = relay.Position(fields[0])
	into.Pending = fields[1]
	into.Settled, err = relay.DecodeMarks(plain)
	return err
}
