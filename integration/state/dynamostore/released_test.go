package dynamostore_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb/types"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/internal/state/dynamostore"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/internal/testkit/released"
)

func releasedTable(t *testing.T, file string) dynamostore.Table {
	table := newTable(t)
	for line := range strings.Lines(released.Read(t, file)) {
		var attributes map[string]struct {
			S, N string
			B    []byte
		}
		testkit.Check(t, json.Unmarshal([]byte(line), &attributes))
		stored := item{}
		for name, value := range attributes {
			switch {
			case value.N != "":
				stored[name] = &types.AttributeValueMemberN{Value: value.N}
			case value.B != nil:
				stored[name] = blob(value.B)
			default:
				stored[name] = text(value.S)
			}
		}
		testkit.Must(testbed.SharedMoto(t).Client.PutItem(t.Context(), &dynamodb.PutItemInput{TableName: &table.Name, Item: stored}))(t)
	}
	return table
}

func TestReleasedStateOpensWhole(t *testing.T) {
	table := releasedTable(t, "v1/dynamodb-state.jsonl")
	same := func(got, want string) {
		t.Helper()
		if got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
	describe := func(c relay.Checkpoint) string {
		return fmt.Sprintf("%s %v %d %s %q %d", c.Position, c.Settled, c.Generation, c.Scope, c.Gap, c.LastParked)
	}
	for _, route := range []string{"app/small", "app/large"} {
		var lease relay.Lease
		var record relay.RouteRecord
		store := table.Store(route)
		testkit.Check(t, testkit.Until(func() (err error) {
			lease, record, err = store.Acquire(t.Context(), "new-host", time.Hour)
			return err
		}))
		same(fmt.Sprint(lease.Epoch, record.Notes), "8 map[breaker:paused]")
		same(describe(record.Checkpoint), `{"batch":9} [{0 6} {0 7} {3 1}] 2 SCOPE "gap: it fades" 2`)
		token, next, unpark, err := state.DecodePending(record.Checkpoint)
		same(fmt.Sprintln(token, describe(next), unpark, err), `TOKEN {"batch":10} [{2 9}] 2 SCOPE "gap: it fades" 3 [1] <nil>`+"\n")
	}
	parked := testkit.Must(table.Store("app/small").ReadParked(t.Context(), []uint64{1}))(t)
	if len(parked) != 1 {
		t.Fatalf("%d events are parked", len(parked))
	}
	event := testkit.Must(state.Event(parked[0]))(t)
	same(fmt.Sprintf("%s %v %s %s", event.Type, event.Headers, event.Payload, testkit.Must(state.Describe(parked[0]))(t).Reason), `p1 [{tenant zürich}] {"seat": "12A"} too large`)
}
