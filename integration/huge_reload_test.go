package integration

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

// restartWith stops relay cleanly, which confirms all that it may, and starts it with other keys for the source.
func (h *hugeRow) restartWith(keys string) {
	h.relay.stopCleanly()
	h.configure(streaming(h.URL)+keys, printed)
	h.start()
}

func (h *hugeRow) expectWholePayload() {
	h.t.Helper()
	if !strings.Contains(h.relay.Output(), `"`+strings.Repeat("x", 2_000_000)+`"`) {
		h.t.Error("the large payload was not sent whole")
	}
}

func TestParkedWALEventIsSentOnceItFits(t *testing.T) {
	t.Parallel()
	for name, only := range onlyInTheWAL {
		t.Run(name, func(t *testing.T) {
			h := deployHugeRow(t, streaming, only.keys)
			h.start()
			h.write(only.statement)
			h.awaitSent("b1")
			stub := h.awaitParkedPair("max_event_size is 65536")[0]
			h.awaitCheckpoint()
			h.relay.Stop(syscall.SIGKILL)
			h.start()
			h.Exec(fmt.Sprintf(only.statement, "b2", "'2'"))
			h.awaitSent("b2")
			h.restartWith(only.keys + ", max_event_size: 1MiB")
			h.awaitParkedPair("max_event_size is 1048576")
			h.restartWith(only.keys)
			h.awaitSent("a1 a2")
			h.expectWholePayload()
			testkit.Check(t, contains(h.relay.Output()[:100], stub.ID))
			h.awaitFreeSlot()
		})
	}
}

func TestParkedChangeIsSentWithoutItsExcludedColumn(t *testing.T) {
	t.Parallel()
	only := onlyInTheWAL["changes"]
	h := deployHugeRow(t, streaming, only.keys)
	h.start()
	h.write(only.statement)
	h.awaitParkedPair("max_event_size")
	h.restartWith(", max_event_size: 64KiB, capture: changes, tables: [outbox], exclude_columns: [outbox.payload]")
	h.awaitSent("a1 a2")
}

func TestParkedEventWhoseWALIsGoneHoldsOnlyItsAggregate(t *testing.T) {
	t.Parallel()
	only := onlyInTheWAL["messages"]
	h := deployHugeRow(t, streaming, only.keys)
	h.start()
	h.write(only.statement)
	h.awaitParkedPair("max_event_size")
	h.relay.stopCleanly()
	testkit.Eventually(t, "the slot is dropped", func() bool {
		h.Exec("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = current_database() AND NOT active")
		return h.slots() == 0
	})
	h.configure(streaming(h.URL)+only.keys, printed)
	h.expect(0, "checkpoint", "reset", "app/s1", "--to", "latest", "--yes")
	h.start()
	stub := h.awaitParkedPair("cannot be read again")[0]
	h.Exec(fmt.Sprintf(only.statement, "b2", "'2'"))
	h.awaitSent("b2")
	h.awaitFreeSlot()
	h.expect(0, "parked", "skip", "app/s1", stub.ID)
	h.awaitSent("b2 a2")
}

func TestParkedWALEventOutlastsAFailover(t *testing.T) {
	t.Parallel()
	const keys = ", capture: messages"
	primary := testbed.Own(testbed.StartPostgres18())(t)
	p := pair{deployment: newDeployment(t, primary)}
	p.standby = p.On(testbed.Own(primary.StartStandby(primary.Port, "sync_replication_slots=on"))(t))
	p.configure(streaming(p.URL)+keys+", max_event_size: 64KiB", printed)
	p.expect(0, "init")
	testkit.Check(t, p.Server.Set("synchronized_standby_slots", "standby"))
	h := &hugeRow{deployment: p.deployment}
	h.start()
	p.awaitCopiedSlot()
	h.write(emitHuge)
	h.awaitSent("b1")
	h.awaitParkedPair("max_event_size")
	h.relay.stopCleanly()
	testkit.Eventually(t, "the standby has the parked events", func() bool { return p.standby.Number("SELECT count(*) FROM relay.parked") == 2 })
	p.failOver()
	h.configure(streaming(h.URL)+keys, printed)
	h.start()
	h.awaitSent("a1 a2")
	h.expectWholePayload()
}

func TestParkedBackfillRowIsSentOnceItFits(t *testing.T) {
	t.Parallel()
	h := &hugeRow{deployment: newDeployment(t, testbed.SharedPostgres(t))}
	h.Exec("CREATE TABLE outbox (id serial PRIMARY KEY, aggregate_type text, aggregate_id text, event_type text, payload json)")
	h.write(insertHuge)
	h.Exec("UPDATE outbox SET aggregate_id = repeat(aggregate_id, 2000)") // Long ids must still hold their aggregates.
	h.configure(streaming(h.URL)+", backfill: true, max_event_size: 64KiB", printed)
	h.expect(0, "init")
	h.start()
	h.awaitSent("b1")
	h.awaitParkedPair("max_event_size")
	h.restartWith(", backfill: true")
	h.awaitSent("a1 a2")
	h.expectWholePayload()
}

func TestParkedOutboxRowOutlastsItsDeletion(t *testing.T) {
	t.Parallel()
	h := deployHugeRow(t, streaming, "")
	h.start()
	h.write(insertHuge)
	h.awaitParkedPair("max_event_size")
	h.Exec("DELETE FROM outbox;" + fmt.Sprintf(insertHuge, "b2", "'2'"))
	h.awaitSent("b1 b2")
	h.restartWith("")
	h.awaitSent("a1 a2")
	h.expectWholePayload()
}

func TestParkedOutboxRowIsKeptFromRetention(t *testing.T) {
	t.Parallel()
	h := deployHugeRow(t, streaming, ", retention: 1s")
	h.start()
	h.write(insertHuge)
	h.awaitParkedPair("max_event_size")
	testkit.Eventually(t, "the other rows are pruned", func() bool { return h.Number("SELECT count(*) FROM outbox WHERE event_type <> 'a1'") == 0 })
	h.Exec("UPDATE outbox SET payload = '1'")
	h.expect(0, "parked", "retry", "app/s1")
	h.awaitSent("b1 a1 a2")
	h.awaitFreeSlot()
}

func TestHeldSlotIsAnnouncedAndOutlastsAReset(t *testing.T) {
	t.Parallel()
	only := onlyInTheWAL["messages"]
	h := deployHugeRow(t, streaming, only.keys)
	// A slot that was adopted is replaced by any reset.
	h.Exec("DELETE FROM relay.slots")
	h.expect(0, "init")
	h.start()
	h.write(only.statement)
	stub := h.awaitParkedPair("max_event_size")[0]
	h.relay.awaitLog("the slot keeps all WAL since a parked event")
	h.relay.stopCleanly()
	testkit.Check(t, contains(h.expect(1, "checkpoint", "reset", "app/s1", "--to", "latest", "--yes").Log(), stub.ID))
	h.configure(streaming(h.URL)+only.keys, printed)
	h.start()
	h.awaitSent("a1 a2")
}

// switchSource moves a route with a parked event of the WAL to polling.
func switchSource(t *testing.T, keys string) *hugeRow {
	h := deployHugeRow(t, streaming, "")
	h.start()
	h.write(insertHuge)
	h.awaitSent("b1")
	h.awaitParkedPair("max_event_size")
	h.relay.stopCleanly()
	h.configure(polling(h.URL)+keys, printed)
	return h
}

func TestParkedWALRowIsSentAfterASwitchToPolling(t *testing.T) {
	t.Parallel()
	h := switchSource(t, "")
	h.expect(0, "checkpoint", "reset", "app/s1", "--to", "latest", "--yes")
	h.start()
	h.awaitSent("a1 a2")
	h.expectWholePayload()
}

func TestParkedEventOfAnotherSourceHoldsOnlyItsAggregate(t *testing.T) {
	t.Parallel()
	h := switchSource(t, ", progress: delete")
	h.Exec("DELETE FROM outbox")
	h.expect(0, "checkpoint", "reset", "app/s1", "--to", "earliest", "--yes")
	h.start()
	stub := h.awaitParkedPair("another source")[0]
	h.Exec(fmt.Sprintf(insertHuge, "b2", "'2'"))
	h.awaitSent("b2")
	h.expect(0, "parked", "skip", "app/s1", stub.ID)
	h.awaitSent("b2 a2")
}
