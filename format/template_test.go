package format

import (
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit"
)

func TestTemplateRejectsAnEventWithoutItsHeader(t *testing.T) {
	template := testkit.Must(ParseTemplate("{header.tenant}.events"))(t)
	_, appendErr := template.Append(nil, &relay.Event{})
	_, _, escapedErr := template.Escaped(&relay.Event{})
	for _, err := range []error{appendErr, escapedErr} {
		if outcome := relay.ResultOf(err).Outcome; outcome != relay.Rejected {
			t.Errorf("the error %v has the outcome %v, want %v", err, outcome, relay.Rejected)
		}
	}
}
