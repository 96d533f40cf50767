package postgres_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

// hostileDefaults are set for a database, a group at a time. The timeouts are long, so that no test depends on timing.
var hostileDefaults = map[string][]string{
	"output": {
		"TimeZone = 'Asia/Kathmandu'", "DateStyle = 'German'", "IntervalStyle = 'sql_standard'", "bytea_output = 'escape'",
		"extra_float_digits = -5", "xmlbinary = 'hex'", "quote_all_identifiers = on", "client_min_messages = 'debug1'",
	},
	"text": {
		"client_encoding = 'LATIN1'", "standard_conforming_strings = off", "backslash_quote = off",
		"array_nulls = off", "transform_null_equals = on", "xmloption = 'document'", "search_path = ''",
	},
	"transactions": {
		"default_transaction_isolation = 'serializable'", "default_transaction_deferrable = on", "synchronous_commit = off",
		"row_security = off", "session_replication_role = 'replica'", "exit_on_error = on", "search_path = shadow, public, pg_catalog",
	},
}

const defaultsSchema = `
	CREATE SCHEMA shadow;
	CREATE VIEW shadow.pg_class AS SELECT 1 AS wrong;
	CREATE FUNCTION shadow.current_setting(text) RETURNS text LANGUAGE sql AS $$ SELECT 'on' $$;
	CREATE TABLE a (id int PRIMARY KEY, at timestamptz, day date, span interval, bytes bytea, ratio float8, price money, words text[], page xml);`

func defaultsRows(id int) string {
	return fmt.Sprintf(`
		INSERT INTO public.a VALUES (%[1]d, '2024-03-04 05:06:07.8+00', '2024-03-04', '1 year -2 days 03:00', '\x00ff5c', 0.1::float8 + 0.2, 1234.5, ARRAY['é\''', NULL], 'a<b/>');
		INSERT INTO public.outbox (id, aggregate_type, aggregate_id, event_type, payload, headers, created_at)
		VALUES ('00000000-0000-0000-0000-00000000000%[1]d', 'é', 'a\''b', 't', '{"é": 1}', '{"h": "é"}', '2024-03-04 05:06:07.8+00');`, id)
}

// eventsUnder returns what polling, a backfill, a snapshot and the WAL send when the database has the defaults.
func eventsUnder(t *testing.T, server *testbed.Postgres, defaults []string, pollPort, walPort int) string {
	database := testbed.NewDatabase(t, server)
	application := database.Session()
	application.Exec(defaultsSchema)
	for _, setting := range defaults {
		application.Exec("ALTER DATABASE " + database.Name + " SET " + setting)
	}
	o := &outbox{Database: database, t: t, batchBytes: 4 << 20}
	o.configure(postgres.PollConfig{URL: testbed.PostgresURL(pollPort, database.Name)})
	testkit.Must(o.source.Setup(t.Context(), nil))(t)
	application.Exec("DO $$ BEGIN IF to_regclass('shadow.outbox') IS NOT NULL THEN ALTER TABLE shadow.outbox SET SCHEMA public; END IF; END $$")
	application.Exec(defaultsRows(1))

	streamed, changed := newWAL(t, database), newWAL(t, database)
	changed.route = "changes/sink"
	url := testbed.PostgresURL(walPort, database.Name)
	streamed.begin(postgres.WALConfig{URL: url}, relay.Earliest)
	changed.begin(postgres.WALConfig{URL: url, Capture: "changes", Tables: []string{"a"}}, relay.Earliest)
	changes := changed.catchUp()
	application.Exec(defaultsRows(2))

	var sent strings.Builder
	for _, event := range append(o.open(o.locate(relay.Earliest)).catchUp(), streamed.catchUp()...) {
		fmt.Fprintln(&sent, event.ID, event.AggregateType, event.AggregateID, event.Type, event.Time.UTC(), event.Headers, string(event.Payload))
	}
	for _, event := range append(changes, changed.catchUp()...) {
		// The rest of a change's payload has its position and time.
		_, row, _ := strings.Cut(string(event.Payload), `"after":`)
		row, _, _ = strings.Cut(row, "}")
		fmt.Fprintln(&sent, event.AggregateType, event.AggregateID, event.Type, row)
	}
	return sent.String()
}

func TestDefaultsOfTheDatabaseChangeNoEvent(t *testing.T) {
	t.Parallel()
	server := testbed.SharedPostgres(t)
	want := eventsUnder(t, server, nil, server.Port, server.Port)
	if strings.Count(want, "\n") != 6 || strings.Count(want, "0.30000000000000004") != 2 {
		t.Fatal(want)
	}
	pooler, filter := testbed.Own(testbed.StartPooler(server))(t).Port, testbed.StartStartupFilter(t, server)
	for group, defaults := range hostileDefaults {
		for way, ports := range map[string][2]int{"direct": {server.Port, server.Port}, "pooler and proxy": {pooler, filter}} {
			t.Run(group+" "+way, func(t *testing.T) {
				if got := eventsUnder(t, server, defaults, ports[0], ports[1]); got != want {
					t.Errorf("got\n%swant\n%s", got, want)
				}
			})
		}
	}
}

func TestEveryTransactionHasRelaysSettings(t *testing.T) {
	t.Parallel()
	testbed.OnEachPostgres(t, func(t *testing.T, server *testbed.Postgres) {
		database := testbed.NewDatabase(t, server)
		application := database.Session()
		application.Exec(fmt.Sprintf(`DO $$ DECLARE limited text; BEGIN
			FOR limited IN SELECT name FROM pg_settings WHERE name ~ '^(statement|lock|transaction|idle_in_transaction_session|wal_sender)_timeout$' LOOP
				EXECUTE format('ALTER DATABASE %[1]s SET %%s = ''1h''', limited);
			END LOOP; END $$;
			ALTER DATABASE %[1]s SET TimeZone = 'Asia/Tokyo'; ALTER DATABASE %[1]s SET lc_monetary = 'POSIX';
			ALTER DATABASE %[1]s SET client_encoding = 'LATIN1'; ALTER DATABASE %[1]s SET default_transaction_isolation = 'serializable';
			ALTER ROLE postgres IN DATABASE %[1]s SET default_transaction_read_only = on`, database.Name))
		const settingsSQL = `SELECT concat_ws(' ', current_setting('statement_timeout'), current_setting('lock_timeout'),
			coalesce(current_setting('transaction_timeout', true), '0'), current_setting('idle_in_transaction_session_timeout'),
			current_setting('transaction_isolation'), current_setting('transaction_read_only'), current_setting('lc_monetary'), length('é'), current_setting('wal_sender_timeout'))`
		pooler, filter := testbed.Own(testbed.StartPooler(server))(t).Port, testbed.StartStartupFilter(t, server)
		parse := func(port int) *pgdb.Config {
			return testkit.Must(pgdb.ParseURL(testbed.PostgresURL(port, database.Name) + "&options=-c%20lock_timeout%3D2h"))(t)
		}
		for way, config := range map[string]*pgdb.Config{
			"direct": parse(server.Port), "pooler": parse(pooler), "proxy": parse(filter),
			"replication": parse(server.Port).Replicating(0), "replication by proxy": parse(filter).Replicating(0),
		} {
			db, want := pgdb.New(config), "0 0 0 0 read committed off C 1 1h"
			defer db.Close()
			if strings.HasPrefix(way, "replication") {
				want = strings.Replace(want, "1h", "0", 1)
			}
			testkit.Check(t, db.Do(t.Context(), testkit.Patience, func(ctx context.Context, conn *pgx.Conn) error {
				// An error, even one that keeps the whole message from running, must not disturb the next query.
				for _, failing := range []string{"SELEC", "SELECT 1/0"} {
					var got string
					if _, err := conn.Exec(ctx, failing); pgdb.Code(err) == "" {
						t.Errorf("%s: %s gave %v", way, failing, err)
					}
					if err := conn.QueryRow(ctx, settingsSQL).Scan(&got); err != nil || got != want {
						t.Errorf("%s: %q, %v", way, got, err)
					}
				}
				// A cursor's rows are printed in a second transaction.
				cursor := pgdb.NewCursor("SELECT '2024-03-04 05:06+00'::timestamptz", false)
				results, err := conn.PgConn().Exec(ctx, strings.Join(append(append([]string{pgdb.Begin, cursor.Declare}, cursor.Run...), cursor.Send...), ";")).ReadAll()
				if err == nil && string(results[len(results)-3].Rows[0][0]) != "2024-03-04 05:06:00+00" {
					t.Errorf("%s: a cursor gave %s", way, results[len(results)-3].Rows)
				}
				return err
			}))
		}
	})
}

func TestSettingsDoNotOutliveATransactionBehindAProxy(t *testing.T) {
	t.Parallel()
	database := testbed.NewDatabase(t, testbed.SharedPostgres(t))
	// Unlike testbed's pooler, this proxy does not reset the session, so anything left in it shows.
	db := pgdb.New(testkit.Must(pgdb.ParseURL(testbed.PostgresURL(testbed.StartStartupFilter(t, database.Server), database.Name)))(t))
	defer db.Close()
	testkit.Check(t, db.Do(t.Context(), testkit.Patience, func(ctx context.Context, conn *pgx.Conn) error {
		results, err := conn.PgConn().Exec(ctx, "BEGIN; COMMIT; SELECT name FROM pg_settings WHERE source = 'session' AND setting <> reset_val").ReadAll()
		if err == nil && len(results[2].Rows) > 0 {
			t.Errorf("the session keeps %s", results[2].Rows)
		}
		return err
	}))
}
