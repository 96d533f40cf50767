package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/relay/relay/integration/testbed"
)

func TestOnlyTheOutboxsOwnerMayUseTheTriggersFunction(t *testing.T) {
	t.Parallel()
	d := deploy(t, printed)
	owner, other := "owner_"+strings.ToLower(d.Name), "other_"+strings.ToLower(d.Name)
	d.Exec(fmt.Sprintf("CREATE ROLE %[1]q; CREATE ROLE %[2]q; ALTER TABLE outbox OWNER TO %[1]q; DROP TRIGGER relay_delete ON outbox", owner, other))
	d.expect(0, "init")
	for role, want := range map[string]bool{owner: true, other: false} {
		if got := testbed.Column[bool](d.Database, fmt.Sprintf("SELECT has_function_privilege('%s', 'relay.record_removal()', 'EXECUTE')", role))[0]; got != want {
			t.Errorf("%s may use the function: %t", role, got)
		}
	}
}
