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
	format = 1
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

// beat changes with every write to a head.
type beat struct{ epoch, writes int64 }

// head is a route's main item. Its zero value stands for none.
type head struct {
	beat
	holder string // empty unless the lease is taken
	ttl    time.Duration
	// renewed is by the holder's clock.
	renewed time.Time

	generation uint32
	scope, gap string
	lastParked uint64
	notes      relay.Notes
	// data is the packed checkpoint, unless that is in the parts of the named spill.
	data  []byte
	spill string
	parts int
}

func parseHead(stored item) (head, error) {
	if version := numberOf(stored["format"]); len(stored) > 0 && version != format {
		return head{}, relay.Misconfigured.Wrap(fmt.Errorf("the route's state has format %d, which this release cannot read; upgrade relay", version))
	}
	return head{
		notes: notesOf(stored), lastParked: uint64(numberOf(stored["last_parked"])),
		beat:   beat{numberOf(stored["epoch"]), numberOf(stored["writes"])},
		holder: textOf(stored["holder"]), ttl: time.Duration(numberOf(stored["lease_ms"])) * time.Millisecond,
		renewed:    time.UnixMilli(numberOf(stored["renewed_ms"])),
		generation: uint32(numberOf(stored["generation"])), scope: textOf(stored["scope"]), gap: textOf(stored["gap"]),
		data: blobOf(stored["checkpoint"]), spill: textOf(stored["spill"]), parts: int(numberOf(stored["parts"])),
	}, nil
}

const notePrefix = "note_"

func notesOf(stored item) relay.Notes {
	notes := relay.Notes{}
	for name, value := range stored {
		if topic, isNote := strings.CutPrefix(name, notePrefix); isNote {
			notes[relay.NoteKey(topic)] = textOf(value)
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
	plain := append(binary.AppendUvarint(nil, uint64(len(checkpoint.Position))), checkpoint.Position...)
	plain = append(binary.AppendUvarint(plain, uint64(len(checkpoint.Pending))), checkpoint.Pending...)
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
		fields[i], plain = append(fields[i], plain[size:][:length]...), plain[size:][length:]
	}
	into.Position, into.Pending = relay.Position(fields[0]), fields[1]
	into.Settled, err = relay.DecodeMarks(plain)
	return err
}
