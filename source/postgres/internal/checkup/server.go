// Package checkup is the part of `relay doctor` that polling and the WAL share.
package checkup

import (
	"context"
	"crypto/tls"
	"net"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/slot"
)

// Checkup runs checks on one database, over one connection.
type Checkup struct {
	Report  *relay.Report
	Session pgquery.Session
	Slots   slot.Registry
	// Prepared is set once State has found the schema "relay" usable.
	Prepared bool

	// user is quoted for SQL.
	user string
}

// Texts returns the values of a query with one column. If the query fails, it reports that under the check and returns false.
func (c *Checkup) Texts(ctx context.Context, check, sql string, arguments ...any) ([]string, bool) {
	texts, err := c.Session.Texts(ctx, sql, arguments...)
	return texts, !c.Report.Failed(check, err)
}

// advise reports each value of a query as a warning, or a pass if there is none.
func (c *Checkup) advise(ctx context.Context, check, pass, sql string, arguments ...any) {
	if advice, ok := c.Texts(ctx, check, sql, arguments...); ok {
		c.Report.Advise(check, advice, pass)
	}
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
		least(current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
				- (SELECT sum(numbackends) FROM pg_stat_database),
			(SELECT nullif(rolconnlimit, -1) FROM pg_roles WHERE rolname = session_user)
				- (SELECT count(*) FROM pg_stat_activity WHERE usename = session_user)) + 1,
		current_setting('transaction_read_only')::boolean`

// Server checks the server's settings, and reports whether the database answers. It takes the number of connections that the routes need.
func (c *Checkup) Server(ctx context.Context, connections int) bool {
	var found server
	err := c.Session.QueryRow(ctx, serverSQL).Scan(&found.version, &found.database, &c.user,
		&found.standbyNames, &found.fsync, &found.commit, &found.standbys, &found.freeConnections, &found.readOnly)
	if c.Report.Failed(relay.CheckConnection, err) {
		return false
	}
	c.Report.Pass(relay.CheckConnection, "Postgres %s, database %s, user %s", found.version, found.database, c.user)
	if found.readOnly {
		c.Report.Failed("read_only", pgdb.ErrReadOnly)
	}
	encryption(c.Report, c.Slots.Connection)
	if found.freeConnections < connections {
		c.Report.Warn("free_connections", "an instance needs %d connections for this pipeline, and %d are free; "+
			"raise max_connections or the user's CONNECTION LIMIT", connections, max(found.freeConnections, 0))
	} else {
		c.Report.Pass("free_connections", "there is room for the %d that an instance needs", connections)
	}
	c.durability(found)
	c.transactions(ctx)
	return true
}

func (c *Checkup) durability(found server) {
	var advice []string
	if found.fsync == "off" {
		advice = append(advice,
			"fsync is off, so a power cut can erase events and checkpoints; run ALTER SYSTEM RESET fsync and reload Postgres")
	}
	if found.commit == "off" {
		advice = append(advice, "synchronous_commit is off, so a crash can erase a commit with its event, "+
			"and each poll that finds events waits for a WAL flush; set it to on or local unless that is intended")
	}
	c.Report.Advise("durability", advice, "commits are on disk before they are visible")
	if found.standbyNames != "" && found.standbys == 0 && found.commit != "off" && found.commit != "local" {
		c.Report.Fail("synchronous_standby", "synchronous_standby_names is %q and no such standby is connected, "+
			"so every checkpoint will hang; bring the standby back, or clear the setting", found.standbyNames)
	}
}

// encryption judges the URL and not this connection, since an attacker would get the worst that the URL allows.
func encryption(report *relay.Report, config *pgdb.Config) {
	hosts := append([]*pgconn.FallbackConfig{{Host: config.Host, TLSConfig: config.TLSConfig}}, config.Fallbacks...)
	hosts = slices.DeleteFunc(hosts, func(host *pgconn.FallbackConfig) bool {
		return host.Host == "localhost" || strings.HasPrefix(host.Host, "/") || net.ParseIP(host.Host).IsLoopback()
	})
	switch weak := slices.IndexFunc(hosts, func(host *pgconn.FallbackConfig) bool { return !verifies(host.TLSConfig) }); {
	case len(hosts) == 0:
		report.Pass("encryption", "the connection stays on this machine")
	case weak < 0:
		report.Pass("encryption", "TLS is required, and the server's certificate is checked")
	default:
		report.Warn("encryption", "the url lets relay reach %s without checking its certificate, or in plain text; "+
			"put sslmode=verify-full in it, unless the network is trusted", hosts[weak].Host)
	}
}

func verifies(config *tls.Config) bool {
	return config != nil && (!config.InsecureSkipVerify || config.VerifyPeerCertificate != nil)
}

// transactions names the writers that have been open for ten minutes. It sees another user's only with pg_read_all_stats,
// or if it is prepared.
func (c *Checkup) transactions(ctx context.Context) {
	const effect = "holds back pruning, vacuum and the making of slots"
	c.advise(ctx, "long_transactions", "no writer that this user can see has been open for long", `
		SELECT format('the transaction of process %1$s has been open for %2$s minutes, which %3$s; '
			'have its client end it, or roll its work back with SELECT pg_terminate_backend(%1$s)',
			pid, extract(epoch FROM now() - xact_start)::bigint / 60, $1::text)
		FROM pg_stat_activity WHERE backend_xid IS NOT NULL AND now() - xact_start > interval '10 minutes'
		UNION ALL
		SELECT format('prepared transaction %1$L has waited for %2$s minutes, which %3$s; '
			'have its transaction manager end it, or if that is gone, do as its other participants did '
			'with COMMIT PREPARED %1$L or ROLLBACK PREPARED %1$L',
			gid, extract(epoch FROM now() - prepared)::bigint / 60, $1::text)
		FROM pg_prepared_xacts WHERE now() - prepared > interval '10 minutes'
		ORDER BY 1 LIMIT 10`, effect)
}
