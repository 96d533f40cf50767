package integration

import (
	"fmt"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

// Frameworks make their test databases from such a dump. It has relay's tables, triggers and publications, and none of its rows.
func TestInitOnADatabaseFromASchemaOnlyDump(t *testing.T) {
	t.Parallel()
	for _, sourceType := range []string{"postgres-poll", "postgres-wal"} {
		t.Run(sourceType, func(t *testing.T) {
			deployAt := func(d *deployment) {
				d.configure(fmt.Sprintf("type: %s, url: %q", sourceType, d.URL), printed)
				d.expect(0, "init")
				committed := d.insert("a1", "b1")
				d.expectOnce(committed, d.drain())
			}
			original := newDeployment(t, testbed.Own(testbed.StartPostgres())(t))
			deployAt(original)

			loaded := newDeployment(t, original.Server)
			testkit.Check(t, original.Server.CopyDatabase(original.URL, loaded.URL, "--schema-only"))
			loaded.Exec("GRANT SELECT ON relay.parked TO PUBLIC") // As default privileges would have done.
			deployAt(loaded)
			if loaded.Number("SELECT count(*) WHERE has_table_privilege('public', 'relay.parked', 'SELECT')") != 0 {
				t.Error("anyone may read the parked events")
			}
		})
	}
}
