package capture

import (
	"fmt"
	"testing"
)

func TestItemWithoutAnEventTypeIsIgnoredUnlessItLooksLikeAnEvent(t *testing.T) {
	// Each case has what detect, ignore and reject make of it.
	for _, c := range []struct{ sortKey, attributes, want string }{
		{"ORDER#1", `"id":{"S":"1"},"type":{"S":"Order"},"total":{"N":"5"},"created_at":{"S":"2026-01-02T03:04:05Z"}`, "[ignored ignored rejected]"},
		{"PREVENT#1", `"event_count":{"N":"2"}`, "[ignored ignored rejected]"},
		{"ORDER#1#EVT#2", `"type":{"S":"Placed"}`, "[rejected ignored rejected]"},
		{"1", `"payload":{"S":"{}"}`, "[rejected ignored rejected]"},
		{"1", `"aggregate_id":{"S":"a"}`, "[rejected ignored rejected]"},
		{"1", `"eventType":{"S":"Placed"}`, "[rejected ignored rejected]"},
		{"OUTBOX", `"name":{"S":"Placed"}`, "[rejected ignored rejected]"},
		{"1", `"event_name":{"S":"Placed"}`, "[rejected ignored rejected]"},
		{"1", `"detail-type":{"S":"Placed"}`, "[rejected ignored rejected]"},
		{"1", `"entityType":{"S":"OutboxEvent"}`, "[rejected ignored rejected]"},
		{"1", `"type":{"S":"Placed"},"data":{"M":{}}`, "[rejected ignored rejected]"},
		{"1", `"Body":{"S":"{}"},"Type":{"S":"Placed"}`, "[rejected ignored rejected]"},
		{"1", `"type":{"S":"Order"},"data":{"S":"OPEN#2026"}`, "[ignored ignored rejected]"},
		{"1", `"data":{"M":{}},"event_id":{"S":"concert"}`, "[ignored ignored rejected]"},
		{"1", `"event_type":{"NULL":true}`, "[rejected rejected rejected]"},
		{"1", `"event_type":{"S":"Placed"}`, "[sent sent sent]"},
	} {
		record, err := StreamsRecord(JSON(envelope("INSERT", fmt.Sprintf(`"Keys":{"PK":{"S":"p"},"SK":{"S":%q}},"NewImage":{%s}`, c.sortKey, c.attributes))))
		if err != nil {
			t.Fatal(err)
		}
		var got []string
		for _, untyped := range []Untyped{"", Ignore, Reject} {
			switch found := (Capture{Mode: Outbox, Table: "bookings", Untyped: untyped}).Events(&record, 1); {
			case len(found) == 0:
				got = append(got, "ignored")
			case found[0].Fault != nil:
				got = append(got, "rejected")
			default:
				got = append(got, "sent")
			}
		}
		if fmt.Sprint(got) != c.want {
			t.Errorf("%s with %s: %s, want %s", c.sortKey, c.attributes, got, c.want)
		}
	}
}
