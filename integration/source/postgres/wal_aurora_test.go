package postgres_test

import (
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
)

// auroraMarkers makes pg_logical_emit_message return a number far beyond the WAL, in one database.
const auroraMarkers = `DO $$ BEGIN
	EXECUTE (SELECT format('ALTER FUNCTION %s RENAME TO real_emit_message', oid::regprocedure)
		FROM pg_proc WHERE proname = 'pg_logical_emit_message' AND proargtypes[2] = 'text'::regtype);
END $$;
CREATE FUNCTION pg_catalog.pg_logical_emit_message(t bool, p text, c text) RETURNS pg_lsn LANGUAGE sql AS
	$$ SELECT real_emit_message(t, p, c); SELECT 'B0234/7C794C04'::pg_lsn $$;`

func TestMarkerThatReturnsNoWALPosition(t *testing.T) {
	onWAL(t, auroraMarkers+"CREATE TABLE a (id int PRIMARY KEY); INSERT INTO a VALUES (1)", func(w *wal) {
		w.begin(changesOf("a"), relay.Earliest)
		w.Exec("SET LOCAL synchronous_commit = off; INSERT INTO a VALUES (2)")
		w.restart(relay.Latest)
		w.Exec("SET LOCAL synchronous_commit = off; INSERT INTO a VALUES (3)")
		w.expectChanges(`insert 3 {"before":null,"after":{"id":3}}`)
	})
}

func TestServerThatRefusesWALFunctionsGetsTheAdvice(t *testing.T) {
	t.Parallel()
	w := newWAL(t, testbed.NewDatabase(t, testbed.Own(testbed.StartPostgres("wal_level=replica"))(t)))
	w.Exec("CREATE TABLE a (id int PRIMARY KEY)")
	for _, name := range []string{"pg_current_wal_lsn", "pg_current_wal_flush_lsn", "pg_current_wal_insert_lsn"} {
		w.Exec("ALTER FUNCTION " + name + " RENAME TO real_" + name + "; CREATE FUNCTION pg_catalog." + name + `() RETURNS pg_lsn LANGUAGE plpgsql AS
			$$ BEGIN RAISE object_not_in_prerequisite_state USING MESSAGE = 'wal_level must be set to ''logical'''; END $$`)
	}
	_, setUpErr := w.trySetUp(changesOf("a"))
	_, beginErr := w.source.Start(t.Context(), walRoute, relay.Earliest)
	w.at = `{"kind":"postgres-wal","version":1,"lsn":"0/1"}`
	for _, err := range []error{setUpErr, beginErr, w.tryOpen()} {
		expectRefusal(t, err, "rds.logical_replication=1")
		if relay.ResultOf(err).Outcome != relay.Misconfigured {
			t.Errorf("%v would not halt the route", err)
		}
	}
}
