package checkup

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/retention"
)

// State checks the schema "relay", and what is kept for readers that are gone.
func (c *Checkup) State(ctx context.Context, usage relay.Usage) {
	c.Prepared = c.statePrivileges(ctx) && !c.Report.Failed(relay.CheckState, c.Session.DB.Prepare(ctx, c.Session.Timeout))
	if c.Prepared {
		c.Report.Pass(relay.CheckState, "schema relay is up to date, and the user may write it")
		c.holds(ctx, usage.Known)
	}
	c.orphans(ctx, usage)
	c.openGrants(ctx, "")
}

func (c *Checkup) statePrivileges(ctx context.Context) bool {
	denied, ok := c.Texts(ctx, relay.CheckState, `
		SELECT DISTINCT relname::text FROM pg_class t JOIN pg_namespace n ON n.oid = relnamespace,
			unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) wanted
		WHERE nspname = 'relay' AND relkind = 'r' AND (relname <> 'migrations' OR wanted = 'SELECT')
			AND NOT (has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(t.oid, wanted)) ORDER BY 1`)
	if len(denied) > 0 {
		c.Report.Fail(relay.CheckState, "user %[1]s lacks privileges on these tables of schema relay: %[2]s; "+
			"run `GRANT USAGE ON SCHEMA relay TO %[1]s; GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA relay TO %[1]s`",
			c.user, strings.Join(denied, ", "))
	}
	return ok && len(denied) == 0
}

// holds finds the retention holds that no route needs. It leaves out those that are not named like a route, which expire by themselves.
func (c *Checkup) holds(ctx context.Context, known []string) {
	running, err := c.Slots.RunningRoutes(ctx)
	if c.Report.Failed("orphaned_routes", err) {
		return
	}
	advice, ok := c.Texts(ctx, "orphaned_routes", `
		SELECT format('route %1$s is not in this config and is not running, but no row of %2$s is pruned until it has read it; '
			'unless another config owns it, see what `+"`relay teardown %1$s`"+` would drop', `+pgdb.RouteNameSQL("holds.route")+`, outbox)
		FROM relay.holds WHERE route <> ALL ($1::text[]) AND route ~ '^[^/@#: ]+/[^/@#: ]+$' ORDER BY route LIMIT 100`,
		slices.Concat(known, running))
	unused, _ := c.Texts(ctx, "orphaned_routes", `
		SELECT format('route %1$s reads another table, but a config has named %3$s for it, so no row of that is pruned; '
			'if the route will not be moved there, end that hold alone with `+"`relay teardown %2$s --yes`"+`',
			`+pgdb.RouteNameSQL("unused.route")+`, hold, outbox)
		FROM (`+retention.UnusedHoldsSQL+`) unused ORDER BY hold LIMIT 100`)
	if ok {
		c.Report.Advise("orphaned_routes", append(advice, unused...), "no forgotten route holds rows back")
	}
}

// orphans includes other programs' slots, since the whole cluster shares one disk for its WAL.
func (c *Checkup) orphans(ctx context.Context, usage relay.Usage) {
	const check = "orphaned_slots"
	advice, ok := c.Texts(ctx, check, `
		SELECT format('nothing reads slot %1$s, which is not relay''s and holds %2$s of WAL; '
			'if its reader is gone for good, run SELECT pg_drop_replication_slot(%1$L)',
			slot_name, pg_size_pretty(pg_current_wal_lsn() - restart_lsn))
		FROM pg_replication_slots WHERE NOT active AND restart_lsn IS NOT NULL AND NOT starts_with(slot_name, 'relay_')
			AND slot_name <> ALL (coalesce($1::text[], '{}')) ORDER BY slot_name`, usage.TakeoverSlots)
	if ok && c.Prepared {
		own, err := c.Slots.Orphans(ctx, usage.Known)
		polling := slices.DeleteFunc(slices.Clone(usage.Routes), func(route string) bool { return slices.Contains(usage.WithSlots, route) })
		left, leftErr := c.Slots.Leftovers(ctx, polling)
		advice = slices.Concat(own, left, advice)
		ok = !c.Report.Failed(check, cmp.Or(err, leftErr))
	}
	if ok && (c.Prepared || len(advice) > 0) {
		c.Report.Advise(check, advice, "no forgotten slot holds WAL")
	}
}

// Privilege is a privilege on a table, and what relay needs it for.
type Privilege struct {
	Name, Purpose string
	// Optional is set if relay can do without it for now.
	Optional bool
}

// Privileges checks that the user has the privileges on a table that exists. Its name is quoted for SQL.
func (c *Checkup) Privileges(ctx context.Context, table string, needed ...Privilege) {
	var held []string
	for _, privilege := range needed {
		// A grant of every column, or of those that relay uses, serves too.
		test := "has_any_column_privilege"
		if privilege.Name == "DELETE" {
			test = "has_table_privilege"
		}
		var granted bool
		err := c.Session.QueryRow(ctx, "SELECT "+test+"($1::text, $2::text)", table, privilege.Name).Scan(&granted)
		if c.Report.Failed("rights", err) {
			continue
		}
		complain := c.Report.Fail
		if privilege.Optional {
			complain = c.Report.Warn
		}
		if granted {
			held = append(held, privilege.Name)
		} else {
			complain("rights", "user %[1]s lacks %[2]s on %[3]s, which %[4]s needs; run GRANT %[2]s ON %[3]s TO %[1]s",
				c.user, privilege.Name, table, privilege.Purpose)
		}
	}
	if len(held) == len(needed) {
		c.Report.Pass("rights", "the user has %s", strings.Join(held, " and "))
	}
}
