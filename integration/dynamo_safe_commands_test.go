package integration

import (
	"strings"
	"testing"

	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb/types"

	"github.com/relay/relay/internal/testkit"
)

func TestDynamoCommandsCheckFirstAndSayWhatTheyDo(t *testing.T) {
	t.Parallel()
	d := newDynamoDeployment(t)
	source := d.source("dynamodb-streams", d.table, d.moto.Endpoint, ", empty_pages: 3")
	d.writePipelines([2]string{"app", source}, [2]string{"typo", d.source("dynamodb-streams", "absent", d.moto.Endpoint, "")})
	testkit.Check(t, contains(d.expect(1, "init").Log(), "there is no table absent"))
	d.configure(strings.Replace(source, d.stateTable, d.moto.NewTable(t, "id"), 1), printed)
	testkit.Check(t, contains(d.expect(1, "init").Log(), "is not a state table"))

	// Neither of those has created anything.
	d.configure(source, printed)
	testkit.Check(t, contains(d.expect(0, "init").Output(), "Created DynamoDB stream on "+d.table+"\nCreated DynamoDB table "+d.stateTable+"\n"))
	testkit.Check(t, d.put("a"))
	d.drain()
	d.expect(0, "checkpoint", "save", "app/s1", "monday")

	testkit.Must(d.moto.Client.UpdateItem(t.Context(), &dynamodb.UpdateItemInput{
		TableName: &d.stateTable, Key: map[string]types.AttributeValue{"route": text(d.table + "/app/s1"), "item": text("head")},
		UpdateExpression: new("SET #checkpoint = :damaged"), ExpressionAttributeNames: map[string]string{"#checkpoint": "checkpoint"},
		ExpressionAttributeValues: map[string]types.AttributeValue{":damaged": &types.AttributeValueMemberB{Value: []byte("damaged")}},
	}))(t)
	testkit.Check(t, contains(d.expect(2, "teardown", "app/s1").Log(), "1 saved checkpoint: monday"))
	d.follow(0, advice(t, d.expect(1, "run", "--drain").Log(), "relay checkpoint reset"), "--yes")
	d.expectOnce(d.committed, d.drain())
	testkit.Check(t, contains(d.expect(0, "teardown", "app/s1", "--yes").Output(), "Dropped 1 saved checkpoint: monday"))
}
