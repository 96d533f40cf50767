package tablequeue

import (
	"errors"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/panics"
)

func TestPanicOnTheRemoverFailsOnlyItsReader(t *testing.T) {
	var failure error
	// It has no table, so removing a row panics.
	r := &remover{reader: &reader{fetcher: &fetcher{}}, wake: make(chan struct{}, 1), stopped: make(chan struct{})}
	r.options.Fail = func(err error) { failure = err }
	settled := relay.Mark{Major: 1, Minor: 1}
	r.ledger = &ledger{entries: []entry{{key: "1", mark: settled}}}
	r.Commit(relay.Committed{Settled: []relay.Mark{settled}})
	if r.run(t.Context()); !errors.Is(failure, panics.ErrPanic) {
		t.Error(failure)
	}
}
