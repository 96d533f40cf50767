package integration

import (
	"cmp"
	"flag"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

var hugeRowMB = flag.Int("huge-row", 0, "give TestHugeRow a row of this many MB and the default max_event_size, instead of 2 MB and 64 KiB")

// hugeRow is a daemon, and three events of which the first is huge: a1, a2 and b1.
type hugeRow struct {
	*deployment
	relay   *process
	written time.Time
}

func deployHugeRow(t *testing.T, source func(string) string, keys string) *hugeRow {
	h := &hugeRow{deployment: newDeployment(t, testbed.SharedPostgres(t))}
	if h.lease = "3s"; *hugeRowMB == 0 {
		keys += ", max_event_size: 64KiB"
	}
	h.Exec(`CREATE TABLE outbox (seq bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id uuid NOT NULL DEFAULT gen_random_uuid(),
		aggregate_type text NOT NULL, aggregate_id text NOT NULL, event_type text NOT NULL, payload json, headers jsonb,
		created_at timestamptz NOT NULL DEFAULT clock_timestamp(), txid xid8 NOT NULL DEFAULT pg_current_xact_id());
		CREATE INDEX ON outbox (txid)`)
	h.configure(source(h.URL)+keys, printed)
	h.expect(0, "init")
	return h
}

func (h *hugeRow) start() {
	h.relay = h.daemon()
	h.relay.awaitReadiness(http.StatusOK, "running")
}

// write runs the statement for each event, with its name for %[1]s and its payload for %[2]s.
func (h *hugeRow) write(statement string) {
	huge := fmt.Sprintf(`'"' || repeat('x', %d) || '"'`, cmp.Or(*hugeRowMB, 2)*1_000_000)
	h.Exec("BEGIN;" + fmt.Sprintf(statement, "a1", huge) + fmt.Sprintf(statement, "a2", "'2'") + fmt.Sprintf(statement, "b1", "'1'") + "COMMIT")
	h.written = time.Now()
}

const (
	insertHuge = "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload) VALUES ('flight', left('%[1]s', 1), '%[1]s', (%[2]s)::json);"
	emitHuge   = `SELECT pg_logical_emit_message(true, 'outbox', '{"aggregate_type": "flight", "aggregate_id": "' || left('%[1]s', 1) || '", "event_type": "%[1]s", "payload": ' || %[2]s || '}');`
)

// onlyInTheWAL has the ways to write an event that no row can stand in for. Only a1 and a2 share a row.
var onlyInTheWAL = map[string]struct{ keys, statement string }{
	"messages":    {", capture: messages", emitHuge},
	"deleted row": {"", insertHuge + "DELETE FROM outbox;"},
	"changes": {", start: latest, capture: changes, tables: [outbox]", `
		INSERT INTO outbox (seq, aggregate_type, aggregate_id, event_type, payload) OVERRIDING SYSTEM VALUE
		VALUES (ascii('%[1]s'), '', '', '%[1]s', (%[2]s)::json)
		ON CONFLICT (seq) DO UPDATE SET event_type = excluded.event_type, payload = excluded.payload;`},
}

var (
	eventName     = regexp.MustCompile(`"event_type":"([ab]\d)"`)
	highWaterMark = regexp.MustCompile(`VmHWM:\s*(\d+) kB`)
)

func (h *hugeRow) awaitSent(want string) {
	h.t.Helper()
	h.relay.await(func() error {
		var sent []string
		for _, match := range eventName.FindAllStringSubmatch(h.relay.Output(), -1) {
			sent = append(sent, match[1])
		}
		if got := strings.Join(sent, " "); got != want {
			return fmt.Errorf("sent [%s], want [%s]", got, want)
		}
		return nil
	})
}

func (h *hugeRow) awaitRefusal() {
	h.t.Helper()
	h.relay.awaitLog("bytes and max_event_size is")
	h.t.Logf("refused %.1f s after the commit", time.Since(h.written).Seconds())
}

// awaitParkedPair waits for the huge event and the one behind it.
func (d *deployment) awaitParkedPair(reason string) (parked []parkedEntry) {
	d.t.Helper()
	testkit.Eventually(d.t, fmt.Sprintf("two events are parked for %q", reason), func() bool {
		parked = d.parked()
		return len(parked) == 2 && strings.Contains(parked[0].Reason, reason)
	})
	return parked
}

func (d *deployment) awaitFreeSlot() {
	d.t.Helper()
	now := d.Number("SELECT (pg_current_wal_lsn() - '0/0')::bigint")
	testkit.Eventually(d.t, "the slot has moved on", func() bool {
		return d.Number("SELECT (min(confirmed_flush_lsn) - '0/0')::bigint FROM pg_replication_slots WHERE database = current_database()") >= now
	})
}

// finish judges the memory only if the row is too large to hide in it.
func (h *hugeRow) finish() {
	const mostMiB = 200
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", h.relay.PID())) // Only Linux has it.
	if match := highWaterMark.FindSubmatch(status); match != nil {
		peakMiB := testkit.Must(strconv.Atoi(string(match[1])))(h.t) >> 10
		if h.t.Logf("peak memory %d MiB", peakMiB); *hugeRowMB > mostMiB && peakMiB > mostMiB {
			h.t.Errorf("that is above %d MiB", mostMiB)
		}
	}
	h.relay.stopCleanly()
}

func TestHugeRow(t *testing.T) {
	t.Parallel()
	for name, source := range map[string]struct {
		yaml func(string) string
		keys string
	}{"cursor": {polling, ""}, "delete": {polling, ", progress: delete"}, "wal outbox": {streaming, ""}} {
		t.Run(name+" parks its aggregate until the row is repaired", func(t *testing.T) {
			h := deployHugeRow(t, source.yaml, source.keys)
			h.start()
			h.write(insertHuge)
			h.awaitRefusal()
			h.awaitSent("b1")
			h.awaitParkedPair("max_event_size")
			h.Exec("UPDATE outbox SET payload = '1' WHERE event_type = 'a1'")
			h.expect(0, "parked", "retry", "app/s1")
			h.awaitSent("b1 a1 a2")
			h.finish()
		})
	}
	for name, only := range onlyInTheWAL {
		t.Run(name+" parks its aggregate until the event is skipped", func(t *testing.T) {
			h := deployHugeRow(t, streaming, only.keys)
			h.start()
			h.write(only.statement)
			h.awaitRefusal()
			h.awaitSent("b1")
			h.expect(0, "parked", "skip", "app/s1", h.awaitParkedPair("slot keeps all WAL")[0].ID)
			h.awaitSent("b1 a2")
			h.awaitFreeSlot()
			h.finish()
		})
	}
	t.Run("snapshot parks the row until it is repaired", func(t *testing.T) {
		h := deployHugeRow(t, streaming, ", capture: changes, tables: [outbox]")
		h.expect(0, "teardown", "app/s1", "--yes")
		h.write(insertHuge)
		h.start()
		h.awaitRefusal()
		h.awaitSent("a2 b1")
		h.Exec("UPDATE outbox SET payload = '1' WHERE event_type = 'a1'")
		stub := h.awaitParkedPair("max_event_size")[0]
		h.expect(0, "parked", "retry", "app/s1")
		h.awaitSent("a2 b1 a1 a1")
		if lines := strings.Split(h.relay.Output(), "\n"); !strings.Contains(lines[2], stub.ID) || !strings.Contains(lines[2], `"snapshot"`) {
			t.Errorf("the row's first event is %s", lines[2])
		}
		h.finish()
	})
}

func TestLongKeyIsParkedWhole(t *testing.T) {
	t.Parallel()
	d := deployWith(t, polling, "", printed)
	committed := d.insert("a1", "b1", "c1")
	d.Exec("UPDATE outbox SET aggregate_id = repeat(aggregate_id, CASE aggregate_id WHEN 'a' THEN 65537 WHEN 'b' THEN 65536 ELSE 1 END)")
	committed[1].Aggregate = strings.Repeat("b", 65536)
	d.expectOnce(committed[1:], d.drain())
	d.expectParked("has 65537 bytes, and the limit is 65536", committed[0])
	if !strings.Contains(d.expect(0, "parked", "show", committed[0].ID).Output(), strings.Repeat("a", 65537)) {
		t.Error("the parked event lacks its key")
	}
}
