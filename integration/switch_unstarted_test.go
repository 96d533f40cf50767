package integration

import (
	"testing"

	"github.com/relay/relay/integration/testbed"
)

func TestWALRouteThatNeverRanPollsFromItsInit(t *testing.T) {
	t.Parallel()
	for name, meanwhile := range map[string]string{
		"only the slot has the events":  "DELETE FROM outbox",
		"only the table has the events": "SELECT pg_drop_replication_slot(slot) FROM relay.slots",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := newDeployment(t, testbed.SharedPostgres(t))
			d.useType(pollingKind, ", start: latest", printed)
			d.expect(0, "init")
			d.insert("z1")
			d.useType(walKind, ", start: latest", printed)
			d.expect(0, "init")
			committed := d.insert("a1", "b1")
			d.Exec(meanwhile)
			d.useType(pollingKind, ", start: latest", printed)
			if log := d.expect(0, "init").Log(); adviceSQL.MatchString(log) {
				t.Errorf("advice to drop the slot at which the route begins: %s", log)
			}
			d.expectEachOnce(append(committed, d.insert("a2")...), d.drain())
			if d.checkpointsOf(pollingKind) != 1 || d.leftOfTheWAL() != 0 {
				t.Error("the route has not switched, or has left its slot")
			}
		})
	}
}
