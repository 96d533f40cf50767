package pgquery

import (
	"testing"
	"time"
)

func FuzzParseTimestamp(f *testing.F) {
	f.Add([]byte("2026-01-02 03:04:05.06+00"), int64(0))
	f.Add([]byte("0044-03-15 12:00:00+00 BC"), int64(851_990_400_120_000))
	f.Fuzz(func(t *testing.T, text []byte, microseconds int64) {
		_, _ = parseTimestamp(text)
		microseconds %= 6e16
		printed := time.Unix(946684800+microseconds/1e6, microseconds%1e6*1e3).UTC().Format("2006-01-02 15:04:05.999999-07")
		if got, err := parseTimestamp([]byte(printed)); err != nil || got != microseconds {
			t.Errorf("%s gave %d and %v, want %d", printed, got, err, microseconds)
		}
	})
}
