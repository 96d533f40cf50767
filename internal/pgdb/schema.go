package pgdb

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
)

// A released migration is never edited; a change to the schema is a new file.
//
//go:embed migrations/*.sql
var migrationFiles embed.FS

var migrations = loadMigrations()

func loadMigrations() []string {
	names, _ := fs.Glob(migrationFiles, "migrations/*.sql") // Fails only on a bad pattern.
	scripts := make([]string, len(names))
	for i, name := range names {
		script, _ := migrationFiles.ReadFile(name) // Embedded, and just listed.
		scripts[i] = string(script)
	}
	return scripts
}

// Boot is an SQL expression whose value changes when the server crashes,
// restarts or is replaced. Transaction ids that never reached the disk are then
// issued again, so a position kept in memory can no longer be trusted. The
// token alone would not do, because a dump or a copied volume carries it along.
const Boot = `concat_ws('/', (SELECT token FROM relay.boot), extract(epoch FROM pg_postmaster_start_time()), 'relay.boot'::regclass::oid)`

// SchemaSQL creates or upgrades the schema "relay". It is safe to repeat.
func SchemaSQL() string {
	const ownTables = "SELECT oid FROM pg_class WHERE relnamespace = 'relay'::regnamespace AND relkind = 'r' AND pg_has_role(relowner, 'USAGE')"
	var script strings.Builder
	script.WriteString(`DO $relay$ BEGIN
IF to_regnamespace('relay') IS NULL THEN
  CREATE SCHEMA relay;
END IF;
IF to_regclass('relay.migrations') IS NULL THEN
  CREATE TABLE relay.migrations (version integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now());
END IF;
-- A schema-only dump has the tables of version 1 and no rows. A restore that is still running has no primary keys yet.
IF to_regclass('relay.routes_pkey') IS NOT NULL AND NOT EXISTS (SELECT FROM relay.migrations) THEN
  INSERT INTO relay.migrations (version) VALUES (1);
` + RevokeOpenGrantsSQL(ownTables) + `
END IF;
END $relay$;
`)
	for i, migration := range migrations {
		fmt.Fprintf(&script, `
DO $relay$ BEGIN
IF EXISTS (SELECT FROM relay.migrations WHERE version = %[1]d) THEN RETURN; END IF;

%[2]s
%[3]s
INSERT INTO relay.migrations (version) VALUES (%[1]d);
END $relay$;
`, i+1, migration, RevokeOpenGrantsSQL(ownTables))
	}
	return script.String()
}

// Prepare checks that the schema is the one this release knows, and creates a
// boot token if a crash has removed it and the transaction may write.
func (db *DB) Prepare(ctx context.Context, timeout time.Duration) error {
	var version int
	var needsToken bool
	err := db.Transact(ctx, timeout, func(batch *pgx.Batch) {
		batch.Queue(`
			SELECT coalesce(max(version), 0), current_setting('synchronous_standby_names'),
				current_setting('transaction_read_only') = 'off' AND NOT EXISTS (SELECT FROM relay.boot) FROM relay.migrations`).
			QueryRow(func(row pgx.Row) error { return row.Scan(&version, &db.standbys, &needsToken) })
	})
	if err == nil && needsToken {
		err = db.Transact(ctx, timeout, func(batch *pgx.Batch) { batch.Queue("INSERT INTO relay.boot DEFAULT VALUES ON CONFLICT DO NOTHING") })
	}
	switch {
	case Code(err) == UndefinedTable:
		return relay.Misconfigured.Wrap(errors.New("this database has no schema relay, or only a part of it; run `relay init`"))
	case err != nil:
		return err
	}
	return checkVersion(version)
}

func checkVersion(version int) error {
	switch latest := len(migrations); {
	case version < latest:
		return relay.Misconfigured.Wrap(fmt.Errorf("schema relay is at version %d and this release needs %d; run `relay init`", version, latest))
	case version > latest:
		return relay.Misconfigured.Wrap(fmt.Errorf("schema relay is at version %d, newer than this release's %d; upgrade relay", version, latest))
	}
	return nil
}

// RouteNameSQL is an expression for the name by which commands know the route that is stored under a key.
// The two differ after a rename, so advice must use this. A key that is a column must have its table's name.
func RouteNameSQL(key string) string {
	return `coalesce((SELECT (named.notes->>'identity')::jsonb->>'name' FROM relay.routes named WHERE named.route = ` + key + `), ` + key + `)`
}

// RouteName reads RouteNameSQL. It returns the placeholder ROUTE if the database does not answer.
func (db *DB) RouteName(ctx context.Context, timeout time.Duration, key string) (name string) {
	err := db.Do(ctx, timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, "SELECT "+RouteNameSQL("$1::text"), key).Scan(&name)
	})
	if err != nil {
		return "ROUTE"
	}
	return name
}

// OpenGranteeSQL is the condition that a row of aclexplode is for a role that outsiders can act as:
// PUBLIC, or a role that Supabase's API gives to whoever has the public key or has signed up.
const OpenGranteeSQL = `(grantee = 0 OR grantee IN (SELECT oid FROM pg_roles WHERE rolname IN ('anon', 'authenticated')))`

// GranteeSQL is the role of a row of aclexplode, as REVOKE takes it.
const GranteeSQL = `CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END`

// RevokeOpenGrantsSQL is a PL/pgSQL block that follows the creation of tables, which the query lists by OID.
// It revokes what default privileges gave to open roles on those tables and their sequences. Other roles keep theirs.
func RevokeOpenGrantsSQL(tables string) string {
	return `-- Default privileges must not open a new table to PUBLIC, anon or authenticated.
DECLARE revocation text; BEGIN
FOR revocation IN
  WITH created (id) AS (` + tables + `)
  SELECT DISTINCT concat('REVOKE ALL ON ', c.oid::regclass, ' FROM ', ` + GranteeSQL + `)
  FROM pg_class c, aclexplode(relacl)
  WHERE (c.oid IN (TABLE created) OR relkind = 'S' AND c.oid IN (SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND refobjid IN (TABLE created)))
    AND grantee <> relowner AND ` + OpenGranteeSQL + `
LOOP
  EXECUTE revocation;
END LOOP;
END;`
}
