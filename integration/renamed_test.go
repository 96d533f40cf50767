package integration

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/hooktest"
	"github.com/relay/relay/internal/testkit"
)

func TestRenamedPipelineCarriesOnWhenItsNameGoesToAnotherTable(t *testing.T) {
	t.Parallel()
	receiver := hooktest.Start(t)
	d := deployWith(t, polling, ", start: latest", webhookAt(receiver))
	d.drain()
	pending := d.insert("a1")
	config := fmt.Sprintf("listen: off\nlease: 1s\npipelines:\n  app: {source: {%[1]s, table: outbox_v2}, sinks: {s1: {%[2]s}}}\n"+
		"  legacy: {source: {%[1]s, start: latest}, sinks: {s1: {%[2]s}}}\n", polling(d.URL), webhookAt(receiver).yaml)
	testkit.Check(t, os.WriteFile(filepath.Join(d.dir, "relay.yaml"), []byte(config), 0o600))
	d.expect(0, "init")
	d.drain()
	d.judge(pending, testkit.Must(receiver.Read())(t))
}

func TestReplayIsResumedAfterARename(t *testing.T) {
	t.Parallel()
	queue, sink := fakeQueue(t, "events")
	d := deploy(t, destination{yaml: sink.yaml + ", start: latest"})
	d.insertMany(200)
	d.drain()
	d.interruptReplay([]string{"replay", "app/s1", "--from", "earliest"}, queue)
	d.renameInConfig("s1", "orders")
	const command = "relay replay app/orders --from earliest"
	testkit.Check(t, contains(d.expect(0, "checkpoint", "list", "--json").Output(), command))
	testkit.Check(t, contains(d.follow(0, command, "--json").Output(), `"resumed":true`))
}

func TestRenameCommandAfterAKillInDynamoDB(t *testing.T) {
	t.Parallel()
	d := newDynamoDeployment(t)
	d.onMoto("", printed)
	daemon := d.daemon()
	daemon.awaitReadiness(http.StatusOK, "running")
	daemon.Stop(syscall.SIGKILL)
	d.expect(0, "route", "rename", "app/s1", "app/orders")
}

func TestAdviceNamesARenamedRouteByItsPresentName(t *testing.T) {
	t.Parallel()
	onEachPostgresSource(t, func(t *testing.T, source func(string) string) {
		d := deployWith(t, source, "", printed)
		d.drain()
		d.expect(0, "route", "rename", "app/s1", "app/retired")
		d.configure(source(d.URL), webhookAt(hooktest.Start(t)))
		d.renameInConfig("s1", "orders")
		d.expect(0, "init")
		commands := allAdvice(d.expect(0, "doctor").Output(), "relay teardown")
		if len(commands) == 0 {
			t.Fatal("no advice")
		}
		for _, command := range commands {
			if !strings.HasSuffix(command, " app/retired") {
				t.Errorf("the advice is %q", command)
			}
		}
	})
}

func TestChangeOfDestinationDoesNotMakeDeletesRecordedForGood(t *testing.T) {
	t.Parallel()
	d := deploy(t, webhookAt(hooktest.Start(t)))
	d.drain()
	d.configure(polling(d.URL), webhookAt(hooktest.Start(t)))
	// Another test's open transaction can keep a delivered row among those that may be unread.
	d.insert("a1")
	testkit.Eventually(t, "the checkpoint is past the row's transaction", func() bool {
		d.drain()
		return testbed.Column[bool](d.Database, `
			SELECT coalesce(pg_snapshot_xmin((position->>'old')::pg_snapshot) > (SELECT txid FROM outbox), false) FROM relay.routes WHERE route = 'app/s1'`)[0]
	})
	d.Exec("DELETE FROM outbox")
	if records := testbed.Column[string](d.Database, "SELECT operation FROM relay.removals"); len(records) > 0 {
		t.Errorf("the delete of a delivered row was recorded: %q", records)
	}
}
