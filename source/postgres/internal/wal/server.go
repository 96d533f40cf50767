package wal

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/pgname"
	"github.com/relay/relay/source/postgres/internal/slot"
)

const oldestVersion, failoverVersion = 140000, 170000

// server is what a reader needs to know of Postgres, as of one moment.
type server struct {
	database string // see plan.Database
	timeline uint32
	flushed  lsn
	// snapshot sees no transaction whose commit lies beyond inserted.
	snapshot string
	inserted lsn
	// replicated is how far the standbys that must keep pace with the slots have got, if there are any.
	replicated *uint64

	version                          int
	encoding, walLevel, user         string
	application, synchronousNames    string
	mayReplicate, capped, hasStandby bool
	freeSlots, freeSenders           int
}

// The timeline comes from a WAL file's name, as the control file lags a promotion.
// The positions are 0 unless wal_level is logical, because Aurora then refuses the functions that return them.
const serverSQL = `
	SELECT concat_ws('/', (SELECT system_identifier FROM pg_control_system()), (SELECT oid FROM pg_database WHERE datname = current_database())),
		CASE WHEN logical THEN ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::bigint ELSE 0 END,
		CASE WHEN logical THEN pg_current_wal_flush_lsn() - '0/0' ELSE 0 END,
		pg_current_snapshot()::text, CASE WHEN logical THEN pg_current_wal_insert_lsn() - '0/0' ELSE 0 END,
		CASE WHEN paced <> '' THEN coalesce((SELECT min(restart_lsn - '0/0') FROM pg_replication_slots
			WHERE slot_name = ANY (regexp_split_to_array(lower(paced), '[\s,"]+'))), 0) END,
		current_setting('server_version_num')::int, current_setting('server_encoding'), current_setting('wal_level'), quote_ident(current_user),
		current_setting('application_name'), current_setting('synchronous_standby_names'),
		` + slot.MayReplicateSQL + `,
		current_setting('max_slot_wal_keep_size') <> '-1', EXISTS (SELECT FROM pg_replication_slots WHERE slot_type = 'physical'),
		current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots),
		current_setting('max_wal_senders')::int - (SELECT count(*) FROM pg_stat_replication)
	FROM current_setting('synchronized_standby_slots', true) paced, (SELECT current_setting('wal_level') = 'logical') level (logical)`

func (s *Source) describeServer(ctx context.Context, db *pgdb.DB) (found server, err error) {
	err = db.Do(ctx, s.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, serverSQL).Scan(&found.database, &found.timeline, (*uint64)(&found.flushed),
			&found.snapshot, (*uint64)(&found.inserted), &found.replicated,
			&found.version, &found.encoding, &found.walLevel, &found.user, &found.application, &found.synchronousNames,
			&found.mayReplicate, &found.capped, &found.hasStandby, &found.freeSlots, &found.freeSenders)
	})
	return found, err
}

var standbyName = regexp.MustCompile(`"(?:[^"]|"")*"|[^\s,()]+`)

// takesRelayForAStandby reports whether commits could come to wait for relay's
// confirmations, which themselves wait for a commit.
func (s server) takesRelayForAStandby() bool {
	for _, name := range standbyName.FindAllString(s.synchronousNames, -1) {
		name = pgname.Unquote(name)
		if name == "*" || strings.EqualFold(name, s.application) {
			return true
		}
	}
	return false
}

// refusal lists all that keeps the server from being read, or returns nil.
func (s server) refusal() error { return s.refusalOfSlots(0) }

func (s server) refusalOfSlots(wanted int) error {
	var lacks []error
	for _, rule := range s.rules(wanted, min(wanted, 1)) {
		if rule.broken {
			lacks = append(lacks, errors.New(rule.problem))
		}
	}
	if len(lacks) == 0 {
		return nil
	}
	return relay.Misconfigured.Wrap(errors.Join(lacks...))
}

// rule is something that reading the WAL needs of the server, and what to say if it is kept or broken.
type rule struct {
	check         string
	broken        bool
	kept, problem string
}

// rules takes the number of further slots and senders that are needed.
func (s server) rules(slots, senders int) []rule {
	const restart = "(so named on RDS, Cloud SQL and Azure too) and restart Postgres"
	return []rule{
		{"version", s.version < oldestVersion, "", "reading the WAL needs Postgres 14 or later; upgrade, or use type postgres-poll"},
		{"wal_level", s.walLevel != "logical", "wal_level is logical", fmt.Sprintf("wal_level is %s; run ALTER SYSTEM SET wal_level = logical and restart Postgres "+
			"(RDS and Aurora: rds.logical_replication=1; Cloud SQL: cloudsql.logical_decoding=on; Azure: wal_level=logical), or use type postgres-poll", s.walLevel)},
		{"replication", !s.mayReplicate, "", fmt.Sprintf("user %[1]s lacks the replication right; run ALTER ROLE %[1]s REPLICATION, "+
			"also on Cloud SQL and Azure (RDS and Aurora: GRANT rds_replication TO %[1]s)", s.user)},
		{"free_slots", slots > s.freeSlots, "each route has a slot, or room for one",
			fmt.Sprintf("%d more replication slots are needed and %d are free; raise max_replication_slots %s, or look for unused slots with `relay doctor`", slots, s.freeSlots, restart)},
		{"free_senders", senders > 0 && senders > s.freeSenders, "each route has a WAL sender, or room for one",
			fmt.Sprintf("each route needs a WAL sender, so %d more are needed and %d are free; raise max_wal_senders %s", senders, s.freeSenders, restart)},
		{"standby_names", s.takesRelayForAStandby(), "synchronous_standby_names does not take relay for a standby",
			fmt.Sprintf("synchronous_standby_names is %q, which would count relay (application_name %q) as a standby and make "+
				"commits wait for it; list the real standbys by name", s.synchronousNames, s.application)},
	}
}

func (s *Source) advice(found server) []string {
	return append(found.capAdvice(), s.failoverAdvice(found)...)
}

func (s server) capAdvice() []string {
	if s.capped {
		return nil
	}
	return []string{"max_slot_wal_keep_size is unlimited, so a long outage of relay or a sink can fill the database's disk; " +
		"set it to what the disk can spare, and above what any slot holds now, " +
		"as with ALTER SYSTEM SET max_slot_wal_keep_size = '20GB' and then SELECT pg_reload_conf(), and alert on relay_wal_headroom_bytes"}
}

func (s *Source) failoverAdvice(found server) (advice []string) {
	switch {
	case !found.hasStandby:
	case found.version < failoverVersion || !s.Failover:
		advice = append(advice, "the slot will not follow a failover, which will then be a gap; that takes Postgres 17 or later and the source's failover key")
	case found.replicated == nil:
		advice = append(advice, "synchronized_standby_slots is empty, so relay can get ahead of the standbys, and a failover will then be a gap; "+
			"list the standbys' slots there")
	}
	return advice
}
