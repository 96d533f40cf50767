package checkup

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/retention"
	"github.com/relay/relay/source/postgres/internal/slot"
)

// State examines the schema "relay", and what is kept for readers that are gone.
func (c *Checkup) State(ctx context.Context, usage relay.Usage) {
	c.Prepared = c.stateRights(ctx) && !c.Failed(relay.CheckState, c.DB.Prepare(ctx, c.slots.Timeout))
	if c.Prepared {
		c.Pass(relay.CheckState, "schema relay is up to date, and the user may write it")
		c.holds(ctx, usage.Known)
	}
	c.orphans(ctx, usage)
	c.openGrants(ctx, "")
}

func (c *Checkup) stateRights(ctx context.Context) bool {
	denied, ok := c.Texts(ctx, relay.CheckState, `
		SELECT DISTINCT relname::text FROM pg_class t JOIN pg_namespace n ON n.oid = relnamespace, unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) wanted
		WHERE nspname = 'relay' AND relkind = 'r' AND (relname <> 'migrations' OR wanted = 'SELECT')
			AND NOT (has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(t.oid, wanted)) ORDER BY 1`)
	if len(denied) > 0 {
		c.Fail(relay.CheckState, "user %[1]s lacks rights on these tables of schema relay: %[2]s; run `GRANT USAGE ON SCHEMA relay TO %[1]s; "+
			"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA relay TO %[1]s`", c.user, strings.Join(denied, ", "))
	}
	return ok && len(denied) == 0
}

// holds leaves out what is not named like a route, which expires by itself.
func (c *Checkup) holds(ctx context.Context, known []string) {
	advice, ok := c.Texts(ctx, "orphaned_routes", `
		SELECT format('route %1$s is not in this config and is not running, but no row of %2$s is pruned until it has read it; '
			'unless another config owns it, see what `+"`relay teardown %1$s`"+` would drop', `+pgdb.RouteNameSQL("holds.route")+`, outbox)
		FROM relay.holds LEFT JOIN relay.routes USING (route)
		WHERE route <> ALL ($1::text[]) AND route ~ '^[^/@#: ]+/[^/@#: ]+$' AND (expires_at > clock_timestamp()) IS NOT TRUE ORDER BY route LIMIT 100`, known)
	unused, _ := c.Texts(ctx, "orphaned_routes", `
		SELECT format('route %1$s reads another table, but a config has named %3$s for it, so no row of that is pruned; '
			'if the route will not be moved there, end that hold alone with `+"`relay teardown %2$s --yes`"+`', `+pgdb.RouteNameSQL("unused.route")+`, hold, outbox)
		FROM (`+retention.UnusedHoldsSQL+`) unused ORDER BY hold LIMIT 100`)
	if ok {
		c.Advise("orphaned_routes", append(advice, unused...), "no forgotten route holds rows back")
	}
}

// orphans includes other programs' slots, since the whole cluster shares one disk for its WAL.
func (c *Checkup) orphans(ctx context.Context, usage relay.Usage) {
	const check = "orphaned_slots"
	advice, ok := c.Texts(ctx, check, `
		SELECT format('nothing reads slot %1$s, which is not relay''s and holds %2$s of WAL; if its reader is gone for good, run SELECT pg_drop_replication_slot(%1$L)',
			slot_name, pg_size_pretty(pg_current_wal_lsn() - restart_lsn))
		FROM pg_replication_slots WHERE NOT active AND restart_lsn IS NOT NULL AND NOT starts_with(slot_name, 'relay_')
			AND slot_name <> ALL (coalesce($1::text[], '{}')) ORDER BY slot_name`, usage.TakeoverSlots)
	if ok && c.Prepared {
		own, err := c.slots.Orphans(ctx, usage.Known)
		left, leftErr := slot.Leftovers(ctx, c.slots, slices.DeleteFunc(slices.Clone(usage.Routes), func(route string) bool { return slices.Contains(usage.WithSlots, route) }))
		advice, ok = slices.Concat(own, left, advice), !c.Failed(check, cmp.Or(err, leftErr))
	}
	if ok && (c.Prepared || len(advice) > 0) {
		c.Advise(check, advice, "no forgotten slot holds WAL")
	}
}

// Right is a privilege on a table, and what relay needs it for.
type Right struct {
	Privilege, Purpose string
	// Optional is set if relay can do without it for now.
	Optional bool
}

// Rights takes tables that exist, quoted for SQL.
func (c *Checkup) Rights(ctx context.Context, tables []string, rights ...Right) {
	var held []string
	for _, right := range rights {
		// A grant of every column, or of those that relay uses, serves too.
		test := "has_any_column_privilege"
		if right.Privilege == "DELETE" {
			test = "has_table_privilege"
		}
		denied, ok := c.Texts(ctx, "rights", fmt.Sprintf(`SELECT name FROM unnest($1::text[]) name WHERE NOT %s(name, $2::text)`, test), tables, right.Privilege)
		complain := c.Fail
		if right.Optional {
			complain = c.Warn
		}
		if len(denied) > 0 {
			complain("rights", "user %[1]s lacks %[2]s on %[3]s, which %[4]s needs; run GRANT %[2]s ON %[3]s TO %[1]s", c.user, right.Privilege, strings.Join(denied, ", "), right.Purpose)
		} else if ok {
			held = append(held, right.Privilege)
		}
	}
	if len(held) == len(rights) {
		c.Pass("rights", "the user has %s", strings.Join(held, " and "))
	}
}
