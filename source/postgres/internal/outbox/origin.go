package outbox

import (
	"path"

	"github.com/relay/relay"
)

// OldTableAdvice follows the gap of a route whose config names another table than its checkpoint does.
const OldTableAdvice = "if the old table still exists, name it in the config again and the route carries on; " +
	"to move the route, drain the old table first, because a reset gives up its unsent events"

// OtherOrigin is the gap of a checkpoint that was made on another table.
func (t Table) OtherOrigin(origin string) error {
	if path.Dir(origin) != path.Dir(t.Origin) {
		return relay.Gapf("the checkpoint belongs to cluster/database/table %s, but %s is %s: the database was restored from a dump or copied row by row", origin, t.Name, t.Origin)
	}
	return relay.Gapf("the checkpoint belongs to the table with OID %s, not to %s: the config names another table, or the table was replaced; %s", path.Base(origin), t.Name, OldTableAdvice)
}
