package dynamooutbox_test

import (
	"errors"
	"testing"

	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb/types"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/outbox"
	"github.com/relay/relay/outbox/dynamooutbox"
)

// What relay makes of these items is tested in integration/library_test.go.
func TestMain(m *testing.M) { testbed.Main(m) }

func TestExamples(t *testing.T) {
	moto := testbed.SharedMoto(t)
	t.Setenv("AWS_ENDPOINT_URL", moto.Endpoint)
	t.Setenv("AWS_REGION", "us-east-1")
	holders := map[string]string{"flights": "outbox", "outbox": "event_type"}
	for table := range holders {
		testkit.Must(awsx.EnsureTable(t.Context(), moto.Client, table, "id"))(t)
	}
	ExampleAttribute()
	ExamplePut()
	for table, attribute := range holders {
		if items := testkit.Must(moto.Client.Scan(t.Context(), &dynamodb.ScanInput{TableName: &table}))(t).Items; len(items) != 1 || items[0][attribute] == nil {
			t.Errorf("%s has %v", table, items)
		}
	}
}

func TestPutDoesNotOverwriteAnEvent(t *testing.T) {
	moto := testbed.SharedMoto(t)
	put := testkit.Must(dynamooutbox.Put(t.Context(), moto.NewTable(t, "id"), outbox.Event{Type: "Booked"}))(t)
	for _, refused := range []bool{false, true} {
		_, err := moto.Client.TransactWriteItems(t.Context(), &dynamodb.TransactWriteItemsInput{TransactItems: []types.TransactWriteItem{put}})
		if _, cancelled := errors.AsType[*types.TransactionCanceledException](err); cancelled != refused || !refused && err != nil {
			t.Fatal(err)
		}
	}
}

func TestEventNeedsAType(t *testing.T) {
	_, attributeErr := dynamooutbox.Attribute(t.Context(), outbox.Event{})
	if _, putErr := dynamooutbox.Put(t.Context(), "outbox", outbox.Event{}); attributeErr == nil || putErr == nil {
		t.Error(attributeErr, putErr)
	}
}
