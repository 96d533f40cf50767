package pgoutput

import (
	"bytes"
	"encoding/binary"
	"reflect"
	"slices"
	"testing"

	"github.com/relay/relay"

	"github.com/jackc/pglogrepl"
)

const eight = "\x00\x00\x00\x00\x00\x00\x01\x02"

var samples = []string{
	"B" + eight + eight + "\x00\x00\x00\x07",
	"C\x00" + eight + eight + eight,
	"R\x00\x00\x00\x09public\x00a\x00f\x00\x01\x01id\x00\x00\x00\x00\x17\xff\xff\xff\xff",
	"I\x00\x00\x00\x09N\x00\x03t\x00\x00\x00\x02hint\x00\x00\x00\x00",
	"U\x00\x00\x00\x09K\x00\x01t\x00\x00\x00\x011N\x00\x01u",
	"U\x00\x00\x00\x09N\x00\x01n",
	"D\x00\x00\x00\x09O\x00\x01n",
	"T\x00\x00\x00\x02\x00\x00\x00\x00\x09\x00\x00\x00\x0a",
	"M\x01" + eight + "outbox\x00\x00\x00\x00\x02{}",
}

func TestEveryMessageThatIsCutShortOrPaddedIsRefused(t *testing.T) {
	for _, sample := range samples {
		var message Message
		if err := message.Decode([]byte(sample)); err != nil {
			t.Errorf("%q: %v", sample, err)
		}
		for size := range len(sample) + 2 {
			if size != len(sample) && message.Decode([]byte(sample + "\x00")[:size]) == nil {
				t.Errorf("%q passed with %d bytes", sample, size)
			}
		}
	}
}

func TestShrinkOmitsOnlyWhatDoesNotFitAndCannotBeAKey(t *testing.T) {
	sizes := slices.Concat([]int{100_000, 100_000}, slices.Repeat([]int{relay.MaxKeySize}, 17), []int{Small})
	data := binary.BigEndian.AppendUint16([]byte("I\x00\x00\x00\x09N"), uint16(len(sizes)))
	for _, size := range sizes {
		data = append(binary.BigEndian.AppendUint32(append(data, 't'), uint32(size)), make([]byte, size)...)
	}
	shrunk, err := Shrink(bytes.NewReader(data), 150_000)
	var message Message
	if err != nil || message.Decode(shrunk) != nil {
		t.Fatal(err)
	}
	for i, value := range message.New {
		// The room for keys ends before the last of them.
		if omitted := i == 1 || i == 18; (value.State == relay.ValueOmitted) != omitted || value.Size+len(value.Text) != sizes[i] {
			t.Errorf("value %d has %d bytes kept and %d omitted", i, len(value.Text), value.Size)
		}
	}
}

// FuzzDecode holds Decode to pglogrepl's reading of a row, and Shrink to Decode's.
func FuzzDecode(f *testing.F) {
	for _, sample := range samples {
		f.Add([]byte(sample))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		shrunk, shrinkErr := Shrink(bytes.NewReader(data), len(data))
		var message, again Message
		if message.Decode(data) != nil || message.Kind != Insert && message.Kind != Update && message.Kind != Delete || len(data) > 1000 {
			return
		}
		for _, value := range append(message.Old, message.New...) {
			if value.State == relay.ValueOmitted {
				return // Postgres never sends it.
			}
		}
		message = Message{}
		if message.Decode(data) != nil || shrinkErr != nil || again.Decode(shrunk) != nil || !reflect.DeepEqual(message, again) {
			t.Fatalf("shrinking made %+v of %+v: %v", again, message, shrinkErr)
		}
		if message.Kind != Insert || len(message.New) == 0 {
			return
		}
		parsed, err := pglogrepl.Parse(data)
		theirs, _ := parsed.(*pglogrepl.InsertMessage)
		if err != nil || theirs.RelationID != message.Table || len(theirs.Tuple.Columns) != len(message.New) {
			t.Fatalf("pglogrepl reads %+v, %v", parsed, err)
		}
		for i, column := range theirs.Tuple.Columns {
			if relay.ValueState(column.DataType) != message.New[i].State || !bytes.Equal(column.Data, message.New[i].Text) {
				t.Fatalf("column %d is %+v, and %+v to pglogrepl", i, message.New[i], column)
			}
		}
	})
}
