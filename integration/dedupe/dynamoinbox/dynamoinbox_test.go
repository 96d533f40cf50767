package dynamoinbox_test

import (
	"errors"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb/types"

	"github.com/relay/relay/dedupe/dynamoinbox"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/internal/testkit"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func key(id string) map[string]types.AttributeValue {
	return map[string]types.AttributeValue{"id": &types.AttributeValueMemberS{Value: id}}
}

// number is 0 for an attribute that is absent.
func number(t *testing.T, table, id, attribute string) int64 {
	item := testkit.Must(testbed.SharedMoto(t).Client.GetItem(t.Context(), &dynamodb.GetItemInput{TableName: &table, Key: key(id)}))(t).Item
	if value, found := item[attribute].(*types.AttributeValueMemberN); found {
		return testkit.Must(strconv.ParseInt(value.Value, 10, 64))(t)
	}
	return 0
}

func count(table string, condition *string) types.TransactWriteItem {
	return types.TransactWriteItem{Update: &types.Update{
		TableName: &table, Key: key("total"), UpdateExpression: new("ADD n :one"), ConditionExpression: condition,
		ExpressionAttributeValues: map[string]types.AttributeValue{":one": &types.AttributeValueMemberN{Value: "1"}},
	}}
}

func TestEachConsumerHasItsEffectOnce(t *testing.T) {
	moto := testbed.SharedMoto(t)
	claims, effects := moto.NewTable(t, "id"), moto.NewTable(t, "id")
	var firsts atomic.Int64
	var handlers sync.WaitGroup
	for n := range 8 {
		handlers.Go(func() {
			inbox := dynamoinbox.Inbox{Table: claims, Consumer: []string{"mail", "payments"}[n%2], Keep: time.Duration(n%2) * time.Hour}
			if first, err := inbox.Transact(t.Context(), moto.Client, "e1", count(effects, nil)); err != nil {
				t.Error(err)
			} else if first {
				firsts.Add(1)
			}
		})
	}
	if handlers.Wait(); firsts.Load() != 2 || number(t, effects, "total", "n") != 2 {
		t.Errorf("%d were first", firsts.Load())
	}
	if left := time.Until(time.Unix(number(t, claims, "payments#e1", "expires_at"), 0)); left.Round(10*time.Minute) != time.Hour || number(t, claims, "mail#e1", "expires_at") != 0 {
		t.Errorf("the claim expires in %s, or the other one does at all", left)
	}
}

func TestFailedEffectLeavesTheEventUnclaimed(t *testing.T) {
	moto := testbed.SharedMoto(t)
	inbox, effects := dynamoinbox.Inbox{Table: moto.NewTable(t, "id"), Consumer: "payments"}, moto.NewTable(t, "id")
	first, err := inbox.Transact(t.Context(), moto.Client, "e1", count(effects, new("attribute_exists(n)")))
	if cancelled, ok := errors.AsType[*types.TransactionCanceledException](err); first || !ok || *cancelled.CancellationReasons[0].Code != "ConditionalCheckFailed" {
		t.Fatal(first, err)
	}
	// The second time, the effect's own condition fails too, and it is still only a repeat.
	for _, want := range []bool{true, false} {
		if first, err := inbox.Transact(t.Context(), moto.Client, "e1", count(effects, new("attribute_not_exists(n)"))); first != want || err != nil {
			t.Fatal(first, err)
		}
	}
}

func TestBadInputIsAnError(t *testing.T) {
	good := dynamoinbox.Inbox{Table: "absent", Consumer: "a"}
	transact := func(inbox dynamoinbox.Inbox, id string, writes int) error {
		_, err := inbox.Transact(t.Context(), testbed.SharedMoto(t).Client, id, make([]types.TransactWriteItem, writes)...)
		return err
	}
	for want, err := range map[string]error{
		"set Table":          transact(dynamoinbox.Inbox{Consumer: "a"}, "e1", 0),
		"with no #":          transact(dynamoinbox.Inbox{Table: "inbox", Consumer: "a#b"}, "e1", 0),
		"the id has 0 bytes": transact(good, "", 0),
		"100 writes":         transact(good, "e1", 100),
		"TransactWriteItems": transact(good, "e1", 0),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestExample(t *testing.T) {
	moto := testbed.SharedMoto(t)
	t.Setenv("AWS_ENDPOINT_URL", moto.Endpoint)
	t.Setenv("AWS_REGION", "us-east-1")
	for _, table := range []string{"inbox", "members"} {
		testkit.Must(awsx.EnsureTable(t.Context(), moto.Client, table, "id"))(t)
	}
	if Example(); number(t, "members", "Ada", "miles") != 500 {
		t.Error("the miles were not credited once")
	}
}
