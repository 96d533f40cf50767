package relay_test

import (
	"strings"
	"testing"

	"github.com/relay/relay"
)

func TestKeysPastTheLimitAreRefused(t *testing.T) {
	longest := strings.Repeat("k", relay.MaxKeySize)
	event := &relay.Event{ID: longest, AggregateType: longest, AggregateID: longest, Type: longest}
	for _, key := range []*string{&event.ID, &event.AggregateType, &event.AggregateID, &event.Type} {
		if err := event.CheckKeys(); err != nil {
			t.Fatal(err)
		}
		*key += "k"
		if err := event.CheckKeys(); err == nil || !strings.Contains(err.Error(), "65537 bytes") {
			t.Error(err)
		}
		*key = longest
	}
}
