package state

import (
	"testing"
	"time"

	"github.com/relay/relay"
)

func TestReleasedStubOpensWhole(t *testing.T) {
	stored := relay.ParkedEvent{
		Ordinal: 4, Ref: "17",
		Summary: []byte(`{"version":1,"aggregate":"03b6b3e9163de296148de9c5a7a44d19e56cd9ae1a554bf6","size":216,"id":"e17","aggregate_type":"flight",` +
			`"aggregate_id":"p","event_type":"Booked","parked_at":"2026-03-01T10:35:00Z","reason":"too large"}`),
		Body: []byte(`{"id":"e17","aggregate_type":"flight","aggregate_id":"p","event_type":"Booked","time":[-62135596800,0],` +
			`"sequence":"00000001-1-000000000000001100000000","replay":"replay-1","null":true,"defect":"row 17 is too large"}` + "\n"),
	}
	stub, err := Event(stored)
	if err != nil {
		t.Fatal(err)
	}
	if stub.Ref() != "17" || stub.Fault == nil || stub.Err().Error() != "row 17 is too large" || stub.Payload != nil || !stub.Time.IsZero() || stub.Replay != "replay-1" {
		t.Errorf("%+v", stub)
	}
	again := NewParked(4, stub, "too large", time.Date(2026, 3, 1, 10, 35, 0, 0, time.UTC))
	if again.Ref != stored.Ref || string(again.Summary) != string(stored.Summary) || string(again.Body) != string(stored.Body) {
		t.Errorf("it came back as %q\n%s\n%s", again.Ref, again.Summary, again.Body)
	}
}
