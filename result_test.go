package relay_test

import (
	"testing"

	"github.com/relay/relay"
)

func TestFailureWithNoReasonIsStillThatFailure(t *testing.T) {
	result := relay.ResultOf(relay.Rejected.Wrap(nil))
	if result.Outcome != relay.Rejected || result.Err.Error() != "no reason given" {
		t.Errorf("%+v", result)
	}
}

func TestOutcomeOfAnyValueHasAName(t *testing.T) {
	for outcome, want := range map[relay.Outcome]string{relay.Retry: "retry", relay.Broken: "broken", 6: "outcome(6)", 255: "outcome(255)"} {
		if got := outcome.String(); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
