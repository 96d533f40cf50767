package pgdb

import (
	"context"
	"errors"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/relay/relay"
)

// objectsSQL lists the kinds of object that a set-up script can create. The column "written" is true for those that were
// written since this transaction began to write. Indexes and sequences count as parts of their tables.
const objectsSQL = `
	SELECT kind, name, age(xmin) <= 0 AS written FROM (
		SELECT 'schema' AS kind, quote_ident(nspname) AS name, xmin, oid FROM pg_namespace WHERE NOT starts_with(nspname, 'pg_')
		UNION ALL
		SELECT 'table', format('%s.%I', relnamespace::regnamespace, relname), xmin, oid FROM pg_class WHERE relkind IN ('r', 'p') AND relpersistence <> 't'
		UNION ALL
		SELECT 'function', format('%s.%I', pronamespace::regnamespace, proname), xmin, oid FROM pg_proc
		UNION ALL
		SELECT 'trigger', format('%I on %s.%I', tgname, relnamespace::regnamespace, relname), t.xmin, t.oid
		FROM pg_trigger t JOIN pg_class c ON c.oid = tgrelid WHERE NOT tgisinternal
		UNION ALL
		SELECT 'publication', quote_ident(pubname), xmin, oid FROM pg_publication
		UNION ALL
		SELECT 'publication entry', format('%s.%I in %I', relnamespace::regnamespace, relname, pubname), r.xmin, r.oid
		FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid JOIN pg_class c ON c.oid = prrelid
	) objects WHERE oid >= 16384 ORDER BY oid`

// The server compares the objects before and after a script. A list of them all could
// fill the socket's buffer, and a frozen client would then keep the script's locks.
const (
	saveObjectsSQL = `SELECT set_config('relay.objects', coalesce(array_agg(kind || ' ' || name), '{}')::text, true) IS NULL FROM (` + objectsSQL + ") o;\n"
	newObjectsSQL  = `SELECT kind, name FROM (` + objectsSQL + `) o
		WHERE written AND kind || ' ' || name NOT IN (SELECT unnest(current_setting('relay.objects')::text[]));`
)

// runScript runs statements in one transaction and one round trip, one process at a time. They must end the transaction.
func runScript(ctx context.Context, config *Config, statements string) (results []*pgconn.Result, err error) {
	const (
		timeout = time.Minute
		// The lock's key is "relay" in ASCII.
		prologue = Begin + "; SET LOCAL lock_timeout = '20s'; SELECT pg_advisory_xact_lock(491327873401);\n"
		// raised is the code of a script's own RAISE, whose message is written for the operator.
		raised = "P0001"
	)
	db := New(config)
	defer db.Close()
	err = db.Do(ctx, timeout, func(ctx context.Context, conn *pgx.Conn) error {
		results, err = conn.PgConn().Exec(ctx, prologue+statements).ReadAll()
		return err
	})
	if raisedError, ok := errors.AsType[*pgconn.PgError](err); ok && raisedError.Code == raised {
		return nil, relay.Misconfigured.Wrap(errors.New(raisedError.Message))
	}
	if err != nil {
		return nil, err
	}
	return results[3:], nil // Those before are the prologue's.
}

// Migrate runs a set-up script as one transaction, and tells relay.RecordCreated what that made.
func Migrate(ctx context.Context, config *Config, script string) error {
	results, err := runScript(ctx, config, saveObjectsSQL+script+newObjectsSQL+"COMMIT")
	if err != nil {
		return err
	}
	for _, row := range results[len(results)-2].Rows {
		relay.RecordCreated(ctx, string(row[0]), string(row[1]))
	}
	return nil
}

// TryMigration runs a set-up script that includes SchemaSQL, and rolls it back. It returns the error that
// Migrate would, or one if this user or this release could not use the schema "relay" afterwards.
func TryMigration(ctx context.Context, config *Config, script string) error {
	const tryWrites = `
		INSERT INTO relay.boot SELECT * FROM relay.boot WHERE false;
		SELECT max(version) FROM relay.migrations;
		ROLLBACK`
	results, err := runScript(ctx, config, script+tryWrites)
	if err != nil {
		return err
	}
	version, err := strconv.Atoi(string(results[len(results)-2].Rows[0][0]))
	if err != nil {
		return err
	}
	return checkVersion(version)
}
