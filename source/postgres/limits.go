package postgres

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

const (
	defaultTable        = "outbox"
	defaultMaxEventSize = 8 << 20
	largestEventSize    = 128 << 20
	largestBatchSize    = 100_000
)

// newLimits checks the keys that both sources have, and fills in their defaults.
func newLimits(batchSize, maxEventSize int, timeout time.Duration) (outbox.Limits, error) {
	var rowsErr, sizeErr error
	if batchSize > largestBatchSize {
		rowsErr = &relay.ConfigError{Key: "batch_size", Problem: fmt.Sprintf("too large; use at most %d", largestBatchSize)}
	}
	if maxEventSize > largestEventSize {
		sizeErr = &relay.ConfigError{Key: "max_event_size", Problem: "too large; use at most 128MiB"}
	}
	return outbox.Limits{Rows: cmp.Or(batchSize, 5000), EventSize: cmp.Or(maxEventSize, defaultMaxEventSize), Timeout: cmp.Or(timeout, 15*time.Second)}, errors.Join(rowsErr, sizeErr)
}

func parseTable(key, text string) (outbox.Name, error) {
	name, err := outbox.ParseName(text)
	if err != nil {
		return nil, &relay.ConfigError{Key: key, Problem: err.Error()}
	}
	return name, nil
}
