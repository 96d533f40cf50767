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
	var script strings.Builder
	script.WriteString(`DO $relay$ BEGIN
IF to_regnamespace('relay') IS NULL THEN
  CREATE SCHEMA relay;
END IF;
IF to_regclass('relay.migrations') IS NULL THEN
  CREATE TABLE relay.migrations (version integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now());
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
`, i+1, migration, RevokeOpenGrantsSQL("SELECT oid FROM pg_class WHERE relnamespace = 'relay'::regnamespace AND relkind = 'r' AND pg_has_role(relowner, 'USAGE')"))
	}
	return script.String()
}

// Prepare checks that the schema is the one this release knows, and draws a
// boot token if a crash has removed it and the transaction may write.
func (db *DB) Prepare(ctx context.Context, timeout time.Duration) error {
	var version int
	var drawToken bool
	err := db.Transact(ctx, timeout, func(batch *pgx.Batch) {
		batch.Queue(`
			SELECT coalesce(max(version), 0), current_setting('synchronous_standby_names'),
				current_setting('transaction_read_only') = 'off' AND NOT EXISTS (SELECT FROM relay.boot) FROM relay.migrations`).
			QueryRow(func(row pgx.Row) error { return row.Scan(&version, &db.standbys, &drawToken) })
	})
	if err == nil && drawToken {
		err = db.Transact(ctx, timeout, func(batch *pgx.Batch) { batch.Queue("INSERT INTO relay.boot DEFAULT VALUES ON CONFLICT DO NOTHING") })
	}
	switch {
	case Code(err) == "42P01":
		return relay.Misconfigured.Wrap(errors.New("this database has no schema relay, or only a part of it; run `relay init`"))
	case err != nil:
		return err
	}
	return checkVersion(version)
}

func checkVersion(version int) error {
	switch {
	case version < len(migrations):
		return relay.Misconfigured.Wrap(fmt.Errorf("schema relay is at version %d and this release needs %d; run `relay init`", version, len(migrations)))
	case version > len(migrations):
		return relay.Misconfigured.Wrap(fmt.Errorf("schema relay is at version %d, newer than this release's %d; upgrade relay", version, len(migrations)))
	}
	return nil
}
