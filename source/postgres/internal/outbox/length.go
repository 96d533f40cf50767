package outbox

import "github.com/relay/relay/internal/pgdb"

// PageLength is how many rows to ask for, fitted to the rows seen so far.
type PageLength struct {
	Rows int
	// Bytes bounds the Footprint of a page of several rows.
	Bytes int

	most int
}

// NewPageLength starts small, because nothing is known yet of the rows' size.
func NewPageLength(mostRows, bytes int) PageLength {
	return PageLength{Rows: min(64, mostRows), Bytes: bytes, most: mostRows}
}

// Fit takes how a page that was full came out.
func (l *PageLength) Fit(rows, bytes int) {
	// Aim a little low: rows past the limit are fetched for nothing.
	l.Rows = max(1, min(rows*l.Bytes/bytes*7/8, 8*l.Rows, l.most))
}

// Shrink reports whether a page that failed should be asked for again, now shorter.
func (l *PageLength) Shrink(asked int, err error) bool {
	switch {
	case asked > 1 && pgdb.IsSlow(err):
		// The server may have to unpack a huge value to measure it, and a few of those would time out at every attempt.
		l.Rows = 1
	case asked > 1 && pgdb.IsBadEncoding(err):
		// The error does not say which row it means.
		l.Rows = max(1, asked/8)
	default:
		return false
	}
	return true
}
