package conformance_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
	"github.com/relay/relay/source/sourcetest"
)

func newStores(t *testing.T, url string) *postgres.Stores {
	return testkit.Must(postgres.NewStores(postgres.StoresConfig{URL: url}))(t)
}

func TestStoresPassTheStoreSuite(t *testing.T) {
	t.Parallel()
	database := testbed.NewDatabase(t, testbed.SharedPostgres(t))
	stores := newStores(t, database.URL)
	database.Exec(stores.SetupSQL(nil))
	sourcetest.RunStore(t, stores.Store)
}

func TestStoresReportMissingPrivileges(t *testing.T) {
	t.Parallel()
	database := testbed.NewDatabase(t, testbed.SharedPostgres(t))
	testkit.Must(newStores(t, database.URL).Setup(t.Context(), nil))(t)
	role := "reader_" + database.Name
	database.Exec(fmt.Sprintf("CREATE ROLE %[1]s; GRANT USAGE ON SCHEMA relay TO %[1]s; GRANT SELECT ON ALL TABLES IN SCHEMA relay TO %[1]s;"+
		"GRANT ALL ON relay.boot TO %[1]s; ALTER DATABASE %[2]s SET role = %[1]s", role, database.Name))
	stores := newStores(t, database.URL)
	var report relay.Report
	stores.Check(t.Context(), &report, relay.Usage{})
	if found := report.Findings(); len(found) != 1 || !strings.Contains(found[0].Message, "parked, routes") || !strings.Contains(found[0].Fix, "GRANT") {
		t.Errorf("Check found %+v", found)
	}
	if plan := testkit.Must(stores.PlanTeardown(t.Context(), nil))(t); plan.Refusal == nil || plan.Store == "" {
		t.Errorf("the plan is %+v", plan)
	}
}

func TestExampleSourceRunsAsACommand(t *testing.T) {
	t.Parallel()
	const example = "../../../examples/custom-source"
	dir := t.TempDir()
	binary := filepath.Join(dir, "relay")
	events := filepath.Join(dir, "events.jsonl")
	build := exec.CommandContext(t.Context(), "go", "build", "-o", binary, ".")
	build.Dir = example
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	database := testbed.NewDatabase(t, testbed.SharedPostgres(t))
	run := func(arguments ...string) string {
		t.Helper()
		command := exec.CommandContext(t.Context(), binary, arguments...)
		command.Dir = example
		command.Env = append(os.Environ(), "EVENTS_FILE="+events, "DATABASE_URL="+database.URL)
		var log strings.Builder
		command.Stderr = &log
		output, err := command.Output()
		if err != nil {
			t.Fatalf("%v: %v\n%s%s", arguments, err, output, &log)
		}
		return string(output)
	}
	const line = `{"id": %q, "aggregate_type": "order", "aggregate_id": "7", "event_type": "Placed", "created_at": "2026-03-01T10:00:00Z", "payload": {}}` + "\n"
	first := fmt.Sprintf(line, "first-event")
	testkit.Check(t, os.WriteFile(events, []byte(first), 0o600))
	run("init")
	if sent := run("run", "--drain"); !strings.Contains(sent, "first-event") {
		t.Errorf("the first run sent %q", sent)
	}
	testkit.Check(t, os.WriteFile(events, fmt.Appendf([]byte(first), line, "second-event"), 0o600))
	if sent := run("run", "--drain"); strings.Contains(sent, "first-event") || !strings.Contains(sent, "second-event") {
		t.Errorf("the second run sent %q", sent)
	}
	run("doctor")
	run("status")
	run("teardown", "file/console", "--yes")
	if left := database.Number("SELECT count(*) FROM relay.routes WHERE route = 'file/console'"); left != 0 {
		t.Error("teardown left the route's state")
	}
}
