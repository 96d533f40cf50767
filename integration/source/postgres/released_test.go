package postgres_test

import (
	"crypto/md5"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/dedupe"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/internal/testkit/released"
	"github.com/relay/relay/source/postgres"
)

// Each test's database has another name, so the text that is hashed is pinned, and not the id itself.
func TestReleasedIDsOfPolledRowsNameTheDatabaseAndTheTable(t *testing.T) {
	t.Parallel()
	const table = `
		CREATE TABLE outbox (seq bigserial PRIMARY KEY, aggregate_type text, aggregate_id text, event_type text, payload text,
			txid xid8 NOT NULL DEFAULT pg_current_xact_id());
		INSERT INTO outbox VALUES (nextval('outbox_seq_seq'), 'flight', '1', 'a', NULL, '3')`
	for progress, identity := range map[string]string{"cursor": "/public.outbox/3/1", "delete": "/public.outbox/1"} {
		o, _, err := existingTable(t, table, postgres.PollConfig{Progress: progress})
		testkit.Check(t, err)
		sum := md5.Sum([]byte(o.Name + identity))
		want := fmt.Sprintf("%x-%x-%x-%x-%x", sum[:4], sum[4:6], sum[6:8], sum[8:10], sum[10:])
		if got := o.open(o.locate(relay.Earliest)).expect("a")[0].ID; got != want {
			t.Errorf("progress %s: got %s, want %s", progress, got, want)
		}
	}
}

func TestReleasedMarksOfPolledRows(t *testing.T) {
	t.Parallel()
	for _, progress := range []string{"cursor", "delete"} {
		o, _, err := existingTable(t, plainOutbox+"ALTER TABLE outbox ADD txid xid8 NOT NULL DEFAULT pg_current_xact_id();"+
			insert("whole", "stub")+"UPDATE outbox SET aggregate_type = NULL WHERE id = 2", postgres.PollConfig{Progress: progress, Columns: postgres.Columns{Seq: "id"}})
		testkit.Check(t, err)
		whole := relay.Mark{Minor: 1}
		if progress == "delete" {
			whole.Major = uint64(o.Number("SELECT xmin::text::bigint FROM outbox WHERE id = 1"))
		}
		events := o.open(o.locate(relay.Earliest)).expect("whole stub")
		if events[0].Mark != whole || events[1].Mark != (relay.Mark{Minor: 2}) || events[1].Ref() != "2" {
			t.Errorf("progress %s: %+v and %+v", progress, events[0], events[1])
		}
	}
}

func TestReleasedIDAndMarkOfARowBackfilledByKey(t *testing.T) {
	onWAL(t, `CREATE TABLE outbox (a int, b text, aggregate_id text, event_type text, PRIMARY KEY (a, b)); INSERT INTO outbox VALUES (7, 'x', '1', 'old')`, func(w *wal) {
		w.begin(postgres.WALConfig{Backfill: true}, relay.Earliest)
		event := w.expect("old")[0]
		database := testbed.Column[string](w.Database, "SELECT system_identifier || '/' || oid FROM pg_control_system(), pg_database WHERE datname = current_database()")[0]
		table := binary.BigEndian.AppendUint32(nil, uint32(w.Number("SELECT 'outbox'::regclass::oid::bigint")))
		sum := sha256.Sum256(append(table, "\x00\x00\x00\x00\x00\x00\x00\x00"+"7\x00x"...))
		mark := relay.Mark{Major: binary.BigEndian.Uint64(sum[:]) | 1<<63, Minor: binary.BigEndian.Uint64(sum[8:])}
		if event.ID != dedupe.EventID("7", "x", database, "public.outbox") || event.Mark != mark || event.Sequence != "00000001-0-000000000000000000000000" {
			w.t.Errorf("%+v", event)
		}
	})
}

func TestReleasedSlotRowBeginsARoute(t *testing.T) {
	onWAL(t, "CREATE TABLE flights (id int PRIMARY KEY)", func(w *wal) {
		testkit.Must(w.trySetUp(postgres.WALConfig{Capture: "changes", Tables: []string{"flights"}}))(w.t)
		w.Exec(released.Read(w.t, "v1/postgres-slot.sql"))
		w.Exec("INSERT INTO flights VALUES (1)")
		w.at = testkit.Must(w.source.Start(w.t.Context(), w.route, relay.Latest))(w.t)
		w.expect("insert")
		w.close()

		// Only the row's plan can tell that the table has left the publication since.
		w.Exec(fmt.Sprintf("ALTER PUBLICATION %[1]s DROP TABLE flights; ALTER PUBLICATION %[1]s ADD TABLE flights", w.slot()))
		if _, err := w.source.Start(w.t.Context(), w.route, relay.Latest); !errors.Is(err, relay.ErrGap) {
			w.t.Errorf("got %v, want a gap", err)
		}
	})
}
