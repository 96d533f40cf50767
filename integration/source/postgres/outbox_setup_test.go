package postgres_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

// runScript runs what `relay init --print` prints.
func (r *outboxRoute) runScript() {
	for _, step := range strings.SplitAfter(r.source.SetupSQL([]string{r.route}), "COMMIT;\n") {
		r.Exec(step)
	}
}

func TestColumnRenamedAfterThePrintedScriptHalts(t *testing.T) {
	t.Parallel()
	for _, mode := range outboxModes[:3] {
		r := &outboxRoute{wal: newWAL(t, testbed.NewDatabase(t, testbed.SharedPostgres(t))), mode: mode}
		r.Exec(strings.Replace(migratedOutbox, "headers", `"Headers"`, 1))
		r.use(postgres.Columns{})
		r.runScript()
		r.Exec(insertEvent(1, "headers", `"Headers"`) + renameColumn("payload", "body") + renameColumn(`"Headers"`, "meta") + "ALTER TABLE outbox ADD payload text")
		r.runScript() // It must not record the new column.
		start := func() (err error) {
			if mode == "wal" {
				r.at, err = r.wal.source.Start(t.Context(), r.route, relay.Latest)
			} else {
				r.at, err = r.source.Start(t.Context(), "", relay.Earliest)
			}
			if err != nil {
				return err
			}
			return r.readUpTo(1)
		}
		expectRefusal(t, start(), `renamed its column "payload" to "body"`, `renamed its column "Headers" to "meta"`)
		r.use(postgres.Columns{Payload: "body", Headers: "meta"})
		testkit.Check(t, start())
		r.expectEvents(1)
	}
}

func TestPartitionedOutboxWithGeneratedColumns(t *testing.T) {
	t.Parallel()
	const full = "ALTER TABLE unsent REPLICA IDENTITY FULL; ALTER TABLE done REPLICA IDENTITY FULL"
	onWAL(t, fmt.Sprintf(partitionedBySent, ", twice bigint GENERATED ALWAYS AS (2 * id) STORED")+full, func(w *wal) {
		w.begin(postgres.WALConfig{}, relay.Latest)
		w.Exec(insert("a") + "UPDATE outbox SET sent = true; DELETE FROM outbox;" + insert("b"))
		if w.expect("a b"); !w.isVersion18() {
			return
		}
		// Postgres cannot publish a virtual column, so `init` must not publish these deletes.
		w.close()
		w.Exec("ALTER TABLE outbox ADD thrice bigint GENERATED ALWAYS AS (3 * id) VIRTUAL")
		if advice := testkit.Must(w.trySetUp(postgres.WALConfig{}))(w.t); !strings.Contains(advice, "virtual column") {
			w.t.Errorf("the advice is %q", advice)
		}
		w.Exec("DELETE FROM outbox;" + insert("c"))
		w.expect("c")
	})
}
