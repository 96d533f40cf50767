// Package archive has what the sources that keep a relay.History share.
package archive

import (
	"time"

	"github.com/relay/relay"
)

// Unreachable is the error for a point that history no longer reaches.
func Unreachable(why, earliest string) error {
	return relay.Gapf("history no longer reaches that point: %s; the earliest that it does reach is %s", why, earliest)
}

// Moment writes a time as a point that is not before it.
func Moment(t time.Time) string {
	return t.Add(time.Millisecond - 1).Truncate(time.Millisecond).UTC().Format(time.RFC3339Nano)
}

// Fraction is how far a value is from first to last, between 0 and 1.
func Fraction[Number ~int64 | ~uint64](value, first, last Number) float64 {
	if last <= first {
		return 1
	}
	return min(1, max(0, (float64(value)-float64(first))/(float64(last)-float64(first))))
}
