// Package provision has the parts of `relay init` that all Postgres sources share: the SQL that
// creates the outbox, and the checks of the table and of the user's privileges that come before it.
package provision

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/removals"
	"github.com/relay/relay/source/postgres/internal/statesql"
)

// SchemaSQL creates the schema "relay" and, if the outbox is missing, the outbox with its triggers. The further statements
// run only for a new outbox. Every type of route gets the triggers, because an edit of the config can switch it to a cursor
// with no `relay init`. A user who could not run removals.SchemaSQL still gets the table.
func SchemaSQL(spec catalog.Spec, further ...string) string {
	name := spec.Name.SQL()
	table := fmt.Sprintf("-- relay neither makes nor alters table %s. `relay init` checks it, and prints what it suggests.\n", name)
	if !spec.Mapping.Foreign() {
		table = createSQL(spec.Name, slices.Concat(further,
			[]string{"IF to_regclass('relay.removals') IS NOT NULL THEN"}, removals.CreateTriggers(name, "seq", "txid"), []string{"END IF;"}))
	}
	return pgdb.SchemaSQL() + "\n" + removals.SchemaSQL + "\n" + table
}

// createSQL makes the table unless it exists. It never alters one that does.
func createSQL(n catalog.Name, further []string) string {
	// For a user named relay, "$user" would put the table in relay's own schema.
	place := `PERFORM set_config('search_path', (SELECT string_agg(quote_ident(s), ',') ` +
		`FROM unnest(current_schemas(false)) s WHERE s <> 'relay'), true);`
	if len(n) == 2 {
		schema := n[:1].SQL()
		missing := "RAISE USING MESSAGE = " + pgquery.Literal(fmt.Sprintf("schema %[1]s does not exist, and relay creates none for an outbox; "+
			"correct the source's table, in exact letter case, or run CREATE SCHEMA %[1]s", schema))
		if n[0] == "relay" {
			missing = "CREATE SCHEMA relay"
		}
		place = fmt.Sprintf("IF to_regnamespace(%s) IS NULL THEN %s; END IF;", pgquery.Literal(schema), missing)
	}
	return fmt.Sprintf(`DO $relay$ BEGIN
IF to_regclass(%[2]s) IS NOT NULL THEN RETURN; END IF;
%[3]s

CREATE TABLE %[1]s (
  seq            bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  id             uuid        NOT NULL DEFAULT gen_random_uuid(),
  aggregate_type text        NOT NULL,
  aggregate_id   text        NOT NULL,
  event_type     text        NOT NULL,
  payload        jsonb,
  headers        jsonb,
  created_at     timestamptz NOT NULL DEFAULT clock_timestamp(),
  txid           xid8        NOT NULL DEFAULT pg_current_xact_id()
);
CREATE INDEX ON %[1]s (txid);
COMMENT ON TABLE %[1]s IS '`+removals.MadeByInit+`';
%[5]s
%[4]s
`, n.SQL(), pgquery.Literal(n.SQL()), place, strings.Join(append(further, "END $relay$;"), "\n"),
		pgdb.RevokeOpenGrantsSQL("SELECT to_regclass("+pgquery.Literal(n.SQL())+")::oid"))
}

// PrepareForCursor is for the `relay init` of a route that has no cursor. It adds the triggers to an outbox
// that an earlier `relay init` created without them, so that they are there if the route is switched to a cursor.
func PrepareForCursor(ctx context.Context, session pgquery.Session, spec catalog.Spec) error {
	if spec.Mapping.Foreign() {
		return nil
	}
	table, err := catalog.Describe(ctx, session.DB, spec, session.Timeout)
	if err == nil && table.Pageable {
		_, err = removals.SetUpTriggers(ctx, table)
	}
	return err
}

// Location is where a table is, or where `relay init` would create it.
type Location struct {
	// Name is schema-qualified and quoted. Resource names the server and the database too.
	Name, Resource string
	Exists         bool
	// HasState is set if the database has relay's own tables.
	HasState bool
}

// Locate finds a table's location. It works before `relay init` has run.
func Locate(ctx context.Context, session pgquery.Session, name catalog.Name) (found Location, err error) {
	err = session.QueryRow(ctx, `
		SELECT name,
			concat_ws('/', (SELECT system_identifier FROM pg_control_system()), extract(epoch FROM pg_postmaster_start_time()),
				current_database(), name),
			to_regclass($1) IS NOT NULL, EXISTS (SELECT FROM pg_tables WHERE schemaname = 'relay' AND tablename = 'holds')
		FROM format('%I.%I', coalesce(
			(SELECT nspname::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = to_regclass($1)),
			nullif($2, ''), (array_remove(current_schemas(false)::text[], 'relay'))[1], 'public'), $3::text) name`,
		name.SQL(), schemaOf(name), name[len(name)-1]).Scan(&found.Name, &found.Resource, &found.Exists, &found.HasState)
	return found, err
}

// schemaOf returns "" for a name that has no schema.
func schemaOf(name catalog.Name) string {
	if len(name) == 2 {
		return name[0]
	}
	return ""
}

// Readers are the routes of one pipeline that `relay init` is to register on an outbox.
type Readers struct {
	Routes []string
	// ConsumedBy is the setting by which they delete or mark the rows, if they do.
	ConsumedBy string
}

// CheckOutbox is the part of `relay init`'s checks that all readers of an outbox share. It changes
// nothing. It calls inspect unless the table is missing and will be created, in relay's own shape.
func CheckOutbox(ctx context.Context, session pgquery.Session, spec catalog.Spec, readers Readers, survey *relay.Survey,
	inspect func(Location) error,
) error {
	found, err := Locate(ctx, session, spec.Name)
	if err != nil {
		return err
	}
	demand := relay.Demand{Resource: found.Resource, Wanted: len(readers.Routes)}
	if readers.ConsumedBy != "" {
		demand.Check = func(wanted int) error {
			if wanted == 1 {
				return nil
			}
			return fmt.Errorf("%d routes of this config read table %s, but with `%s` it can serve only one; "+
				"use `progress: cursor` or type postgres-wal for all of them",
				wanted, found.Name, readers.ConsumedBy)
		}
	}
	survey.Add(demand)
	open, err := OpenGrants(ctx, session, found.Name)
	survey.Advise(open...)
	if err != nil {
		return err
	}
	if !found.Exists && (!spec.Mapping.Foreign() || survey.Planned(found.Resource)) {
		survey.Plan(found.Resource)
		withheld, err := session.Texts(ctx, withheldGrantsSQL, found.Name)
		survey.Advise(withheld...)
		return err
	}
	if err = inspect(found); !CanContinue(err) || !found.HasState {
		return err
	}
	return errors.Join(err, found.refuseToHaltConsumer(ctx, session, readers.Routes))
}

// refuseToHaltConsumer protects a running route that deletes or marks the table's rows. It halts as soon as another route holds them.
func (l Location) refuseToHaltConsumer(ctx context.Context, session pgquery.Session, routes []string) error {
	var consumer *string
	err := session.QueryRow(ctx, `
		SELECT min(route) FROM relay.holds JOIN `+statesql.Checkpoints+` USING (route) WHERE outbox = $1 AND consuming
			AND EXISTS (SELECT unnest($2::text[]) EXCEPT SELECT route FROM relay.holds WHERE outbox = $1)`, l.Name, routes).Scan(&consumer)
	if err != nil || consumer == nil {
		return err
	}
	return relay.Misconfigured.Wrap(fmt.Errorf("route %s is running and deletes or marks the rows of table %s, "+
		"so it would halt if another route read them too; stop that route first, or change it to `progress: cursor` or type postgres-wal",
		session.DB.RouteName(ctx, session.Timeout, *consumer), l.Name))
}
