// Package checkup is the part of `relay doctor` that polling and the WAL share.
package checkup

import (
	"context"
	"crypto/tls"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/slot"
)

// Checkup examines one database, over one connection.
type Checkup struct {
	*relay.Report
	DB *pgdb.DB
	// Prepared is set once the schema "relay" has been found usable.
	Prepared bool

	slots slot.Registry
	// user is quoted for SQL.
	user string
}

// New does not connect. The caller closes DB.
func New(report *relay.Report, slots slot.Registry) *Checkup {
	return &Checkup{Report: report, DB: pgdb.New(slots.Connection), slots: slots}
}

func (c *Checkup) scan(ctx context.Context, sql string, arguments []any, into ...any) error {
	return c.DB.Do(ctx, c.slots.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, sql, arguments...).Scan(into...)
	})
}

// Texts returns the values of a query with one column, and false if it has failed the check.
func (c *Checkup) Texts(ctx context.Context, check, sql string, arguments ...any) (texts []string, ok bool) {
	ok = !c.Failed(check, c.scan(ctx, "SELECT ARRAY("+sql+")::text[]", arguments, &texts))
	return texts, ok
}

type server struct {
	version, database, standbyNames string
	fsync, commit                   string
	standbys, freeConnections       int
	readOnly                        bool
}

const serverSQL = `
	SELECT split_part(current_setting('server_version'), ' ', 1), current_database(), quote_ident(current_user),
		current_setting('synchronous_standby_names'), current_setting('fsync'), current_setting('synchronous_commit'),
		(SELECT count(*) FROM pg_stat_replication WHERE coalesce(sync_state, 'sync') <> 'async'),
		least(current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int - (SELECT sum(numbackends) FROM pg_stat_database),
			(SELECT nullif(rolconnlimit, -1) FROM pg_roles WHERE rolname = session_user) - (SELECT count(*) FROM pg_stat_activity WHERE usename = session_user)) + 1,
		current_setting('transaction_read_only')::boolean`

// Server reports whether the database answers. The source's routes keep so many connections.
func (c *Checkup) Server(ctx context.Context, connections int) bool {
	var found server
	if c.Failed(relay.CheckConnection, c.scan(ctx, serverSQL, nil, &found.version, &found.database, &c.user,
		&found.standbyNames, &found.fsync, &found.commit, &found.standbys, &found.freeConnections, &found.readOnly)) {
		return false
	}
	c.Pass(relay.CheckConnection, "Postgres %s, database %s, user %s", found.version, found.database, c.user)
	if found.readOnly {
		c.Failed("read_only", pgdb.ErrReadOnly)
	}
	encryption(c.Report, c.slots.Connection)
	if found.freeConnections < connections {
		c.Warn("free_connections", "an instance needs %d connections for this pipeline, and %d are free; "+
			"raise max_connections or the user's CONNECTION LIMIT", connections, max(found.freeConnections, 0))
	} else {
		c.Pass("free_connections", "there is room for the %d that an instance needs", connections)
	}
	c.durability(found)
	c.transactions(ctx, 10*time.Minute)
	return true
}

func (c *Checkup) durability(found server) {
	var advice []string
	if found.fsync == "off" {
		advice = append(advice, "fsync is off, so a power cut can erase events and checkpoints; run ALTER SYSTEM RESET fsync and reload Postgres")
	}
	if found.commit == "off" {
		advice = append(advice, "synchronous_commit is off, so a crash can erase a commit with its event, and each poll that finds events waits for a WAL flush; "+
			"set it to on or local unless that is intended")
	}
	c.Advise("durability", advice, "commits are on disk before they are visible")
	if found.standbyNames != "" && found.standbys == 0 && found.commit != "off" && found.commit != "local" {
		c.Fail("synchronous_standby", "synchronous_standby_names is %q and no such standby is connected, so every checkpoint will hang; "+
			"bring the standby back, or clear the setting", found.standbyNames)
	}
}

// encryption judges the URL and not this connection, since an attacker would get the worst that the URL allows.
func encryption(report *relay.Report, config *pgdb.Config) {
	ways := append([]*pgconn.FallbackConfig{{Host: config.Host, TLSConfig: config.TLSConfig}}, config.Fallbacks...)
	ways = slices.DeleteFunc(ways, func(way *pgconn.FallbackConfig) bool {
		return way.Host == "localhost" || strings.HasPrefix(way.Host, "/") || net.ParseIP(way.Host).IsLoopback()
	})
	switch weak := slices.IndexFunc(ways, func(way *pgconn.FallbackConfig) bool { return !verifies(way.TLSConfig) }); {
	case len(ways) == 0:
		report.Pass("encryption", "the connection stays on this machine")
	case weak < 0:
		report.Pass("encryption", "TLS is required, and the server's certificate is checked")
	default:
		report.Warn("encryption", "the url lets relay reach %s without checking its certificate, or in plain text; "+
			"put sslmode=verify-full in it, unless the network is trusted", ways[weak].Host)
	}
}

func verifies(config *tls.Config) bool {
	return config != nil && (!config.InsecureSkipVerify || config.VerifyPeerCertificate != nil)
}

// transactions sees the age of another user's only with pg_read_all_stats, but that of any prepared one.
func (c *Checkup) transactions(ctx context.Context, long time.Duration) {
	const harm = "holds back pruning, vacuum and the making of slots"
	advice, ok := c.Texts(ctx, "long_transactions", `
		SELECT format('the transaction of process %1$s has been open for %2$s minutes, which %3$s; '
			'have its client end it, or roll its work back with SELECT pg_terminate_backend(%1$s)',
			pid, extract(epoch FROM now() - xact_start)::bigint / 60, $2::text)
		FROM pg_stat_activity WHERE backend_xid IS NOT NULL AND now() - xact_start > $1::bigint * interval '1 ms'
		UNION ALL
		SELECT format('prepared transaction %1$L has waited for %2$s minutes, which %3$s; '
			'have its transaction manager end it, or if that is gone, do as its other participants did with COMMIT PREPARED %1$L or ROLLBACK PREPARED %1$L',
			gid, extract(epoch FROM now() - prepared)::bigint / 60, $2::text)
		FROM pg_prepared_xacts WHERE now() - prepared > $1::bigint * interval '1 ms'
		ORDER BY 1 LIMIT 10`, long.Milliseconds(), harm)
	if ok {
		c.Advise("long_transactions", advice, "no writer that this user can see has been open for long")
	}
}
