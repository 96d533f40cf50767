package capture

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay/internal/testkit/released"
)

func TestReleasedIDsAndSequences(t *testing.T) {
	const item = `{"id":{"S":"b1"},"seat":{"N":"7"},"outbox":{"L":[{"M":{"id":{"S":"e1"},"event_type":{"S":"Booked"}}},{"M":{"event_type":{"S":"NoID"}}}]}}`
	const change = `{"eventID":"c1","eventName":"MODIFY","tableName":"bookings","dynamodb":{"ApproximateCreationDateTime":%s,` +
		`"SequenceNumber":"4400000000000000000001234",` + key + `,"OldImage":{"id":{"S":"b1"}},"NewImage":` + item + `}}`
	arrived := time.Unix(1772361299, 0)
	streamed, err := StreamsRecord(fmt.Appendf(nil, change, "1772361296"))
	if err != nil {
		t.Fatal(err)
	}
	scanned := ScannedRecord(JSON(item), []string{"id"}, arrived)
	scanned.Scan = 1772359200
	var sent strings.Builder
	for _, from := range []struct {
		name   string
		record Record
	}{{"streams", streamed}, {"kinesis", KinesisRecord("49", arrived, fmt.Appendf(nil, change, "1772361296780"))}, {"scan", scanned}} {
		for _, mode := range []Mode{Changes, Attribute} {
			fmt.Fprintf(&sent, "\n%s, capture %s\n", from.name, mode)
			for _, event := range (Capture{Mode: mode, Table: "bookings", Attribute: "outbox"}).Events(&from.record, 2) {
				fmt.Fprintf(&sent, "  %s %s %s %s, id %s\n", event.Sequence, event.AggregateType, event.AggregateID, event.Type, event.ID)
				if mode == Changes {
					fmt.Fprintf(&sent, "  body %#q\n", event.Payload)
				}
			}
		}
	}
	released.Expect(t, "wire/dynamodb.txt", sent.String())
}
