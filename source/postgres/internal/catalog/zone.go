package catalog

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"
	_ "time/tzdata" // A container may have no zone files.

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/pgquery"
)

// zone is the time zone of a column's timestamps. The zero value is UTC.
type zone struct {
	location *time.Location
	// sql is the zone as an operand of AT TIME ZONE.
	sql string
}

// IsZone reports whether the name is in the IANA time zone database.
func IsZone(name string) bool {
	_, known := namedZone(name)
	return known
}

func namedZone(name string) (zone, bool) {
	if strings.EqualFold(name, "UTC") || name == "Etc/UTC" {
		return zone{}, true
	}
	location, err := time.LoadLocation(name)
	if err != nil || name == "" || name == "Local" || name == "localtime" { // These would be the zone of relay's host.
		return zone{}, false
	}
	return zone{location, pgquery.Literal(name)}, true
}

func fixedZone(seconds int) zone {
	if seconds == 0 {
		return zone{}
	}
	return zone{time.FixedZone("", seconds), fmt.Sprintf("interval '%d seconds'", seconds)}
}

// These match a column's default as pg_get_expr prints it.
var (
	zoneInDefault  = regexp.MustCompile(`(?:AT TIME ZONE |\btimezone\()\(*'([^']+)'::(text|interval|character varying)`)
	clockInDefault = regexp.MustCompile(`\b(?:now|(?:clock|statement|transaction)_timestamp)\(\)|\b(?:CURRENT_TIMESTAMP|LOCALTIMESTAMP)\b|'now'::`)
)

// FindZone returns the zone for times in the table's created_at that name none, whatever type that column has today. Nil is UTC.
func FindZone(ctx context.Context, db *pgdb.DB, spec Spec, timeout time.Duration) (*time.Location, error) {
	t, err := Describe(ctx, db, spec, timeout)
	if err != nil {
		return nil, err
	}
	found, err := t.findZone(ctx)
	return found.location, err
}

// Zone is that of the times in created_at that name none. Nil is UTC.
func (t Table) Zone() *time.Location { return t.Column(outboxrow.CreatedAt).zone.location }

// loadZone gives the column created_at its zone, if it needs one.
func (t Table) loadZone(ctx context.Context) (err error) {
	at := slices.IndexFunc(t.Columns, func(column Column) bool { return column.Name == t.Layout.Columns[outboxrow.CreatedAt] })
	if at >= 0 && t.Columns[at].kind().needsZone() {
		t.Columns[at].zone, err = t.findZone(ctx)
	}
	return err
}

// findZone goes by the config, or else by the default of created_at. If neither tells, the zone is UTC.
func (t Table) findZone(ctx context.Context) (found zone, err error) {
	column := t.Column(outboxrow.CreatedAt)
	expression := cmp.Or(column.Default, column.DomainDefault)
	if t.mapping.Zone != "" || !clockInDefault.MatchString(expression) {
		found, _ = namedZone(t.mapping.Zone) // The config has been checked.
		return found, nil
	}
	var name string
	var known bool
	err = t.Session.Do(ctx, func(ctx context.Context, conn *pgx.Conn) (err error) {
		if match := zoneInDefault.FindStringSubmatch(expression); match != nil {
			name = match[1]
			// AT TIME ZONE also takes abbreviations and intervals, and prefers the abbreviation CET to the zone of that name.
			if !strings.Contains(name, "/") {
				found, known, err = constantOffset(ctx, conn, pgquery.Literal(name)+"::"+match[2])
			}
		} else {
			name, err = writersZone(ctx, conn, t.oid)
		}
		if err == nil && !known {
			found, known, err = settingZone(ctx, conn, name)
		}
		return err
	})
	if err == nil && !known {
		err = t.Refuse(fmt.Sprintf("keeps its column %s in the time zone %q, whose rules relay does not know; "+
			"set columns.created_at_zone to a name such as America/New_York", column.SQL, name))
	}
	return found, err
}

// constantOffset reports false for a zone that has daylight saving time.
func constantOffset(ctx context.Context, conn *pgx.Conn, zoneSQL string) (zone, bool, error) {
	var least, most int
	err := conn.QueryRow(ctx, `
		SELECT min(seconds), max(seconds) FROM generate_series(now(), now() + interval '1 year', interval '1 month') moment,
			LATERAL (SELECT extract(epoch FROM (moment AT TIME ZONE `+zoneSQL+`) - (moment AT TIME ZONE 'UTC'))::int AS seconds) offsets`).
		Scan(&least, &most)
	return fixedZone(least), least == most, err
}

// settingZone takes any value of the setting TimeZone.
func settingZone(ctx context.Context, conn *pgx.Conn, name string) (zone, bool, error) {
	if found, known := namedZone(name); known {
		return found, true, nil
	}
	// set_config returns the zone's proper spelling. The setting ends with the statement's transaction.
	if err := conn.QueryRow(ctx, "SELECT set_config('TimeZone', $1, true)", name).Scan(&name); err != nil {
		return zone{}, false, err
	}
	if found, known := namedZone(name); known {
		return found, true, nil
	}
	return constantOffset(ctx, conn, pgquery.Literal(name))
}

// writersZoneSQL selects three things about table $1.
//
// The first is the zone that ALTER ROLE gives all the roles that write to it, or else the one that ALTER DATABASE gives, or "".
// A superuser counts as a writer only if it owns the table, and relay's own role only if there is no other writer.
// The second is whether relay's role has a zone of its own, and the third whether that role may read the server's config files.
const writersZoneSQL = `
	WITH zones AS (
		SELECT setrole, setdatabase, substr(setting, length('timezone=') + 1) AS name FROM pg_db_role_setting, unnest(setconfig) setting
		WHERE lower(setting) LIKE 'timezone=%' AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
	), writers AS (
		SELECT rolname = session_user AS is_relay, (SELECT name FROM zones WHERE setrole = r.oid ORDER BY setdatabase DESC LIMIT 1) AS name
		FROM pg_roles r WHERE rolcanlogin AND has_any_column_privilege(r.oid, $1::oid, 'INSERT')
			AND (NOT rolsuper OR r.oid = (SELECT relowner FROM pg_class WHERE oid = $1::oid))
	)
	SELECT coalesce(
			(SELECT min(name) FROM writers WHERE is_relay = (SELECT bool_and(is_relay) FROM writers)
				HAVING count(name) = count(*) AND count(DISTINCT name) = 1),
			(SELECT name FROM zones WHERE setrole = 0 ORDER BY setdatabase DESC LIMIT 1), ''),
		EXISTS (SELECT FROM zones JOIN pg_roles r ON r.oid = setrole WHERE rolname = session_user),
		has_table_privilege('pg_file_settings', 'SELECT') AND has_function_privilege('pg_show_all_file_settings()', 'EXECUTE')`

// writersZone is the TimeZone of a writer's session that sets none itself.
func writersZone(ctx context.Context, conn *pgx.Conn, table uint32) (name string, err error) {
	var roleHasZone, readsFiles bool
	if err := conn.QueryRow(ctx, writersZoneSQL, table).Scan(&name, &roleHasZone, &readsFiles); err != nil || name != "" {
		return name, err
	}
	sql := "SELECT reset_val FROM pg_settings WHERE name = 'TimeZone'"
	switch {
	// The role's zone hides the server's. initdb gives log_timezone the same value as TimeZone.
	case roleHasZone && readsFiles:
		sql = "SELECT coalesce((SELECT setting FROM pg_file_settings WHERE lower(name) = 'timezone' AND applied " +
			"ORDER BY seqno DESC LIMIT 1), current_setting('log_timezone'))"
	case roleHasZone:
		sql = "SELECT current_setting('log_timezone')"
	}
	err = conn.QueryRow(ctx, sql).Scan(&name)
	return name, err
}
