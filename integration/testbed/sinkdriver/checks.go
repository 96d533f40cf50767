package sinkdriver

import (
	"errors"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/sink/sinktest"
)

// Secret is what a test puts where a secret goes, so that ExpectError can look for it.
const Secret = "hunter2"

// ExpectError checks an error's outcome, and that it has the text and no Secret.
func ExpectError(t *testing.T, err error, outcome relay.Outcome, text string) {
	t.Helper()
	if err == nil || relay.ResultOf(err).Outcome != outcome || !strings.Contains(err.Error(), text) || strings.Contains(err.Error(), Secret) {
		t.Errorf("got %s (%v), want %s with %q and no secret", relay.ResultOf(err).Outcome, err, outcome, text)
	}
}

// ExpectNoConnection is ExpectError for connecting.
func ExpectNoConnection(t *testing.T, sink relay.Sink, outcome relay.Outcome, text string) {
	t.Helper()
	_, err := TryConnect(t, sink, "")
	ExpectError(t, err, outcome, text)
}

// ExpectBadKeys checks that each config is refused at its key, with no Secret in the complaint.
func ExpectBadKeys[Config any](t *testing.T, build func(Config) (relay.Sink, error), configs map[string][]Config) {
	t.Helper()
	for key, bad := range configs {
		for _, config := range bad {
			_, err := build(config)
			if complaint, ok := errors.AsType[*relay.ConfigError](err); !ok || complaint.Key != key || strings.Contains(complaint.Problem, Secret) {
				t.Errorf("%+v: got %v, want a complaint about %s with no secret", config, err, key)
			}
		}
	}
}

// Reread returns what the writer finds in the destination of an event.
func (d *Driver) Reread(event *relay.Event) (receipts []relay.Receipt, _ relay.Coverage, _ error) {
	lane, err := d.Lane(d.t.Context(), event)
	if err != nil {
		return nil, relay.Coverage{}, err
	}
	coverage, err := d.Writer.Features().Reread(d.t.Context(), lane.Destination, func(receipt relay.Receipt) error {
		receipts = append(receipts, receipt)
		return nil
	})
	return receipts, coverage, err
}

// ReceiptIDs lists ids with spaces between, "?" for none, and "*" after a replayed one.
func ReceiptIDs(receipts []relay.Receipt) string {
	ids := make([]string, len(receipts))
	for i, receipt := range receipts {
		if ids[i] = receipt.ID; receipt.ID == "" {
			ids[i] = "?"
		} else if receipt.Replayed {
			ids[i] += "*"
		}
	}
	return strings.Join(ids, " ")
}

// ExpectScopedDeduplication checks that a destination drops a retry, but neither another
// row whose writer reused an id, nor an event that is sent again on purpose.
func ExpectScopedDeduplication(t *testing.T, s sinktest.Subject) {
	t.Helper()
	events := Events("a", "a")
	events[1].ID = events[0].ID
	for _, scope := range []string{"first", "first", "after a reset"} {
		driver := testkit.Must(TryConnect(t, s.Sink, scope))(t)
		driver.Expect("accepted", events[0])
		driver.Expect("accepted", events[1])
	}
	if got := IDs(testkit.Must(s.Read())(t)); got != "e1 e1 e1 e1" {
		t.Errorf("%q arrived, want both events once for each scope", got)
	}
}
