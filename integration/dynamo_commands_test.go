package integration

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb/types"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/internal/testkit"
)

func TestDynamoFromInitToTeardown(t *testing.T) {
	t.Parallel()
	d := newDynamoDeployment(t)
	d.configure(fmt.Sprintf("type: dynamodb-streams, table: %s, region: us-east-1, endpoint: %q", d.table, d.moto.Endpoint), printed)
	script := d.expect(0, "init", "--print").Output()
	for _, command := range []string{"update-table --table-name " + d.table + " --stream-specification", "create-table --table-name relay_state"} {
		testkit.Check(t, contains(script, "--   aws dynamodb "+command))
	}
	testkit.Check(t, contains(d.expect(1, "run", "--drain").Log(), "has no stream; run `relay init`"))

	d.expect(0, "init")
	d.expect(0, "init")
	testkit.Check(t, d.put("a"))
	testkit.Check(t, d.put("a"))
	d.expectOnce(d.committed, d.drain())

	d.expect(0, "teardown", "app/s1", "--yes")
	d.expectOnce(d.committed, d.drain())

	testkit.Must(d.moto.Client.UpdateTable(t.Context(), &dynamodb.UpdateTableInput{
		TableName: &d.table, StreamSpecification: &types.StreamSpecification{StreamEnabled: new(false)},
	}))(t)
	daemon := d.daemon()
	// Moto answers 500 for a stream that is turned off, so relay cannot read it to its end.
	daemon.awaitLog("after the last record comes a gap: the table no longer feeds")
	daemon.stopCleanly()

	testkit.Must(d.moto.Client.DeleteTable(t.Context(), &dynamodb.DeleteTableInput{TableName: &d.table}))(t)
	testkit.Must(awsx.EnsureTable(t.Context(), d.moto.Client, d.table, "id"))(t)
	d.expect(0, "init")
	for range 3 {
		testkit.Check(t, d.put("a"))
	}
	if halted := d.expect(3, "run", "--drain"); halted.Output() != "" || !strings.Contains(halted.Log(), "has been replaced") {
		t.Errorf("printed %q", halted.Output())
	}
	d.expect(0, "checkpoint", "reset", "app/s1", "--to", "earliest", "--yes")
	d.expectOnce(d.committed[2:], d.drain())
}

func TestDynamoLatestLeavesOutWhatCameBefore(t *testing.T) {
	t.Parallel()
	d := newDynamoDeployment(t)
	d.onMoto(", start: latest", printed)
	testkit.Check(t, d.put("a"))
	if output := d.drain().Output(); output != "" {
		t.Errorf("printed %s", output)
	}
	testkit.Check(t, d.put("a"))
	d.expectOnce(d.committed[1:], d.drain())
}

func TestDynamoInvalidEventHaltsAndSaysWhere(t *testing.T) {
	t.Parallel()
	d := newDynamoDeployment(t)
	d.onMoto("", destination{yaml: printed.yaml + ", on_reject: halt"})
	testkit.Check(t, d.put("a"))
	testkit.Must(d.moto.Client.PutItem(t.Context(), &dynamodb.PutItemInput{TableName: &d.table, Item: attributes{"id": text("b"), "outbox": text("junk")}}))(t)
	halted := d.expect(1, "run", "--drain")
	d.expectOnce(d.committed, halted)
	testkit.Check(t, contains(halted.Log(), `key "b": its attribute "outbox" must be a map`))
}

func TestDynamoCheckWarnsOfAThirdReader(t *testing.T) {
	t.Parallel()
	d := &deployment{t: t, dir: t.TempDir()}
	d.configure("type: dynamodb-streams, table: bookings", printed, printed)
	if log := d.expect(0, "check").Log(); log != "" {
		t.Error(log)
	}
	d.configure("type: dynamodb-streams, table: bookings", printed, printed, printed)
	testkit.Check(t, contains(d.expect(0, "check").Log(), "3 sinks read the stream of table bookings, but a shard takes only two readers"))
	d.configure("type: dynamodb-streams, tabel: bookings", printed)
	testkit.Check(t, contains(d.expect(2, "check").Log(), `did you mean "table"?`))
}

// The steps are those of docs/reference/dynamodb.md.
func TestDynamoExample(t *testing.T) {
	t.Setenv("AWS_REGION", "us-east-1")
	t.Setenv("AWS_ENDPOINT_URL", testbed.SharedMoto(t).Endpoint)
	t.Setenv("AWS_ENDPOINT_URL_SQS", testbed.SharedSQS(t).Endpoint)
	d := &deployment{t: t, dir: t.TempDir()}
	program, config := filepath.Join(d.dir, "booking"), testkit.Must(filepath.Abs("../examples/booking/relay.yaml"))(t)
	testkit.Check(t, exec.Command("go", "build", "-o", program, "../examples/booking").Run())
	booking := func(status int, arguments ...string) string {
		t.Helper()
		command := testkit.Must(testbed.StartCommand(d.dir, program, arguments...))(t)
		if command.Wait() != status {
			t.Fatalf("booking %v: %s", arguments, command.Log())
		}
		return strings.TrimSpace(command.Output())
	}

	t.Setenv("QUEUE_URL", booking(0, "create"))
	d.expect(0, "init", "-c", config)
	booking(0, "book", "RL107-12A", "Ada")
	booking(1, "book", "RL107-12A", "Grace")
	d.expect(0, "run", "--drain", "--listen", "off", "-c", config)
	if got := booking(0, "receive"); got != `SeatBooked {"passenger":"Ada","seat":"RL107-12A"}` {
		t.Error(got)
	}
}
