package sourcetest

import (
	"slices"
	"strconv"
	"time"

	"github.com/relay/relay/internal/droplog"
)

// recording has two writers take turns at one log, which the engine keeps with the methods for parked events.
func (s storeTest) recording() {
	writers := []*droplog.Writer{droplog.NewWriter(s.open()), droplog.NewWriter(s.open())}
	var want, got []string
	for turn, count := range []int{1, 2, 1500, 1} {
		records := make([]droplog.Record, count)
		at := time.Now()
		var removed []uint64
		for i := range records {
			id := strconv.Itoa(len(want))
			want = append(want, id)
			removed = append(removed, uint64(len(want)))
			records[i] = droplog.Record{Kind: droplog.Skipped, ID: id, At: at, Ordinal: removed[i]}
		}
		skip, err := writers[turn%2].BeginSkip(s.Context(), records, false)
		s.succeeded("writing records", err)
		s.succeeded("confirming records", skip.Confirm(s.Context(), removed, nil))
	}
	reader := s.open()
	read := func() {
		got = nil
		_, err := droplog.Read(s.Context(), reader, func(record droplog.Record) error {
			if !record.Unconfirmed {
				got = append(got, record.ID)
			}
			return nil
		})
		s.succeeded("reading records", err)
	}
	if read(); !slices.Equal(got, want) {
		s.Fatalf("read %d confirmed records, want %d in their order", len(got), len(want))
	}
	s.succeeded("dropping records", droplog.Drop(s.Context(), reader))
	if read(); len(got) > 0 {
		s.Fatalf("%d records are left after Drop", len(got))
	}
}
