package integration

import (
	"syscall"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakesqs"
	"github.com/relay/relay/internal/testkit"
)

func TestReplayOfRowsLeavesNoneOutBehindALongBacklog(t *testing.T) {
	t.Parallel()
	sink, _, _ := onePartition(t)
	d := newDeployment(t, testbed.SharedPostgres(t))
	d.pipelineKeys = printedTarget
	d.configure(streaming(d.URL), sink)
	d.expect(0, "init")
	delivered := d.insert("a1", "a2")
	d.drain()
	d.Exec(`DO $$ BEGIN FOR n IN 1..10001 LOOP
		INSERT INTO outbox (aggregate_type, aggregate_id, event_type) VALUES ('flight', 'b', 'Booked'); COMMIT;
	END LOOP; END $$`)
	d.Exec("UPDATE relay.routes SET position = position - 'old'")
	d.expectExactly(delivered, d.replayed("--from", "earliest", "--aggregate", "a"))
	testkit.Check(t, contains(d.expect(1, "verify", "app/s1").Log(), "try again once"))
}

func TestReplayFromTheCheckpointKeepsEventsThatTheRouteHasPassed(t *testing.T) {
	t.Parallel()
	queue, sink := fakeQueue(t, "events")
	queue.Behave(fakesqs.Behaviour{OnRequest: fakesqs.Unavailable})
	d := newDeployment(t, testbed.SharedPostgres(t))
	d.pipelineKeys = "targets: {down: {" + sink.yaml + "}}"
	d.configure(streaming(d.URL), printed)
	d.expect(0, "init")
	d.drain()
	committed := d.insert("a1")
	command := []string{"replay", "app/s1", "--from", "checkpoint", "--to", "latest", "--into", "down"}
	replay := d.start(command...)
	replay.awaitLog("the sink failed")
	replay.Stop(syscall.SIGTERM)
	d.drain()
	queue.Behave(fakesqs.Behaviour{})
	d.expect(0, command...)
	d.judge(committed, testkit.Must(sink.read())(t))
}
