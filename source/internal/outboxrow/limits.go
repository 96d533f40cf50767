package outboxrow

import "time"

// Limits bound one query.
type Limits struct {
	Rows      int
	EventSize int
	Timeout   time.Duration
}

// PageLength is how many rows to ask for, fitted to the rows seen so far.
type PageLength struct {
	Rows int
	// Bytes bounds the Footprint of a page of several rows.
	Bytes int

	maxRows int
}

// NewPageLength starts small, because nothing is known yet of the rows' size.
func NewPageLength(maxRows, bytes int) PageLength {
	return PageLength{Rows: min(64, maxRows), Bytes: bytes, maxRows: maxRows}
}

// Fit adjusts the length after a full page, which had so many rows and bytes.
func (l *PageLength) Fit(rows, bytes int) {
	// Aim a little low: rows past the limit are fetched for nothing.
	l.Rows = max(1, min(rows*l.Bytes/bytes*7/8, 8*l.Rows, l.maxRows))
}
