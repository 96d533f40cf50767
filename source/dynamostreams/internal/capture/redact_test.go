package capture

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/relay/relay"
)

func TestStubHasOnlyMappedAttributes(t *testing.T) {
	const (
		keys    = `"Keys":{"pk":{"S":"secret key"}}`
		bad     = `"id":{"S":"e1"},"aggregate_id":{"S":"a"},"payload":{"S":"mine"},"note":{"S":"secret"}`
		sibling = `{"M":{"id":{"S":"e2"},"event_type":{"S":"secret sibling"}}}`
		mapped  = `{"id":{"S":"e1"},"aggregate_id":{"S":"a"},"payload":{"S":"mine"}}`
	)
	for mode, record := range map[Mode]string{
		Outbox:    envelope("INSERT", keys+`,"NewImage":{`+bad+`}`),
		Attribute: envelope("MODIFY", keys+`,"OldImage":{"card":{"S":"secret"}},"NewImage":{"card":{"S":"secret"},"outbox":{"L":[{"M":{`+bad+`}},`+sibling+`]}}`),
	} {
		stub := events(t, mode, record)[0]
		if string(stub.Payload) != mapped || stub.Fault == nil || strings.Contains(stub.Err().Error(), "secret") {
			t.Errorf("%s: %s, %v", mode, stub.Payload, stub.Err())
		}
		capture := Capture{Mode: mode, Table: "bookings", Attribute: "outbox"}
		if capture.Redact(stub) != stub {
			t.Errorf("%s: a new stub was redacted again", mode)
		}
		stored := capture.Redact(&relay.Event{ID: "e1", AggregateID: "a", Payload: []byte(record), Fault: &relay.Fault{Err: errors.New(`record 1 of table bookings, key "secret key": bad`)}})
		if text := fmt.Sprintln(string(stored.Payload), stored.Err()); !strings.Contains(text, mapped) || strings.Contains(text, "secret") {
			t.Errorf("%s: a stub of an earlier release has %s", mode, text)
		}
	}
}
