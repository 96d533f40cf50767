package relay

import (
	"encoding/hex"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestMarksRoundTrip(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	bases := []uint64{0, 1 << 40, math.MaxUint64 - 19}
	for range 500 {
		var marks []Mark
		for range random.IntN(60) {
			marks = append(marks, Mark{Major: bases[random.IntN(3)], Minor: bases[random.IntN(3)] + random.Uint64N(20)})
		}
		slices.SortFunc(marks, Mark.Compare)
		marks = slices.Compact(marks)
		if got, err := DecodeMarks(EncodeMarks(marks)); err != nil || !slices.Equal(got, marks) {
			t.Fatalf("%v came back as %v, %v", marks, got, err)
		}
	}
}

func TestMarksStoredForm(t *testing.T) {
	var marks []Mark
	for minor := range uint64(100_000) {
		marks = append(marks, Mark{Minor: 5 + minor})
	}
	marks = append(marks, Mark{Minor: 100_010}, Mark{Major: 2, Minor: 1})
	if got := hex.EncodeToString(EncodeMarks(marks)); got != "01"+"0005a08d06"+"000601"+"020101" {
		t.Errorf("stored as %s", got)
	}
}

func TestDamagedMarksAreRefused(t *testing.T) {
	for _, text := range []string{"02", "0100", "01000500", "010005ffffffff7f", "0100ffffffffffffffffff0102", "010005ff"} {
		data, _ := hex.DecodeString(text)
		if marks, err := DecodeMarks(data); err == nil {
			t.Errorf("%s was read as %d marks", text, len(marks))
		}
	}
}

func FuzzDecodeMarks(f *testing.F) {
	f.Add(EncodeMarks([]Mark{{Minor: 1}, {Minor: 2}, {Major: 9, Minor: 4}}))
	f.Fuzz(func(t *testing.T, data []byte) {
		marks, err := DecodeMarks(data)
		if err != nil || len(marks) > 10_000 {
			return
		}
		again, err := DecodeMarks(EncodeMarks(marks))
		if err != nil || !slices.Equal(again, marks) || !slices.IsSortedFunc(marks, Mark.Compare) {
			t.Fatalf("%v came back as %v, %v", marks, again, err)
		}
	})
}
