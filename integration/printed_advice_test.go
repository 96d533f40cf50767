package integration

import (
	"regexp"
	"strings"
	"testing"

	"github.com/relay/relay/integration/testbed"
)

// runPrintedSQL runs the statements that a failed init prints between backquotes.
func runPrintedSQL(t *testing.T, d *deployment) {
	t.Helper()
	log := d.expect(1, "init").Log()
	found := regexp.MustCompile("`(ALTER TABLE [^`]+)`").FindStringSubmatch(log)
	if found == nil {
		t.Fatalf("no SQL in:\n%s", log)
	}
	d.Exec(found[1])
}

func TestPrintedMigrationKeepsTheOrderOfExistingRows(t *testing.T) {
	t.Parallel()
	d := newDeployment(t, testbed.SharedPostgres(t))
	d.Exec(`CREATE SCHEMA "Sales.EU";
		CREATE TABLE "Sales.EU".outbox (id bigserial PRIMARY KEY, aggregate_id text, event_type text, payload jsonb, attempts int);
		INSERT INTO "Sales.EU".outbox (aggregate_id, event_type, payload) VALUES ('1', 'placed', '{}'), ('1', 'shipped', '{}')`)
	d.Exec(`UPDATE "Sales.EU".outbox SET attempts = 1 WHERE id = 1`)
	d.configure(polling(d.URL)+`, table: '"Sales.EU".outbox'`, printed)
	runPrintedSQL(t, d)
	order := testbed.Column[string](d.Database, `SELECT event_type FROM "Sales.EU".outbox ORDER BY txid, seq`)
	if got := strings.Join(order, " "); got != "placed shipped" {
		t.Errorf("the rows are numbered in the order %s", got)
	}
	d.expect(0, "init")
}

func TestPrintedStatementConvertsEveryLargeObjectColumn(t *testing.T) {
	t.Parallel()
	d := newDeployment(t, testbed.SharedPostgres(t))
	d.Exec(`CREATE TABLE outbox (id bigserial PRIMARY KEY, aggregate_id text, event_type text, payload oid, headers oid);
		INSERT INTO outbox VALUES (DEFAULT, '1', 'placed', lo_from_bytea(0, '{"seat":"12A"}'), lo_from_bytea(0, '{"tenant":"acme"}'))`)
	d.configure(polling(d.URL)+", progress: delete", printed)
	runPrintedSQL(t, d)
	d.expect(0, "init")
	expectEachOnce(t, d.drain().Output(), `"seat":"12A"`, `"tenant":"acme"`)
}
