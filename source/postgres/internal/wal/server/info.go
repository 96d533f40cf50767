package server

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgname"
	"github.com/relay/relay/source/postgres/internal/replication"
	"github.com/relay/relay/source/postgres/internal/slot"
	"github.com/relay/relay/source/postgres/internal/wal/position"
)

// The values of server_version_num from which Postgres has what relay needs.
const (
	OldestVersion   = 140000
	failoverVersion = 170000
)

// Info is what the source needs to know of Postgres, as of one moment.
type Info struct {
	// Database is as in position.Plan.
	Database string
	Timeline uint32
	Flushed  position.LSN
	// Snapshot sees no transaction whose commit lies beyond Inserted.
	Snapshot string
	Inserted position.LSN
	// Replicated is how far the standbys in synchronized_standby_slots have got. It is nil if that setting is empty.
	Replicated *uint64

	Version                  int
	Encoding, WALLevel       string
	MayReplicate, HasStandby bool
	FreeSlots, FreeSenders   int

	user, application, synchronousNames string
	hasSlotSizeLimit                    bool
}

// The timeline comes from a WAL file's name, as the control file lags a promotion.
// The positions are 0 unless wal_level is logical, because Aurora then refuses the functions that return them.
const infoSQL = `
	SELECT concat_ws('/', (SELECT system_identifier FROM pg_control_system()),
			(SELECT oid FROM pg_database WHERE datname = current_database())),
		CASE WHEN logical THEN ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::bigint ELSE 0 END,
		CASE WHEN logical THEN pg_current_wal_flush_lsn() - '0/0' ELSE 0 END,
		pg_current_snapshot()::text, CASE WHEN logical THEN pg_current_wal_insert_lsn() - '0/0' ELSE 0 END,
		CASE WHEN paced <> '' THEN coalesce((SELECT min(restart_lsn - '0/0') FROM pg_replication_slots
			WHERE slot_name = ANY (regexp_split_to_array(lower(paced), '[\s,"]+'))), 0) END,
		current_setting('server_version_num')::int, current_setting('server_encoding'), current_setting('wal_level'),
		quote_ident(current_user), current_setting('application_name'), current_setting('synchronous_standby_names'),
		` + slot.MayReplicateSQL + `,
		current_setting('max_slot_wal_keep_size') <> '-1', EXISTS (SELECT FROM pg_replication_slots WHERE slot_type = 'physical'),
		current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots),
		current_setting('max_wal_senders')::int - (SELECT count(*) FROM pg_stat_replication)
	FROM current_setting('synchronized_standby_slots', true) paced, (SELECT current_setting('wal_level') = 'logical') level (logical)`

// Info reads the server's settings and the end of its WAL.
func (c *Conn) Info(ctx context.Context) (i Info, err error) {
	err = c.QueryRow(ctx, infoSQL).Scan(&i.Database, &i.Timeline, (*uint64)(&i.Flushed), &i.Snapshot, (*uint64)(&i.Inserted), &i.Replicated,
		&i.Version, &i.Encoding, &i.WALLevel, &i.user, &i.application, &i.synchronousNames,
		&i.MayReplicate, &i.hasSlotSizeLimit, &i.HasStandby, &i.FreeSlots, &i.FreeSenders)
	return i, err
}

// HasFailoverSlots reports whether a slot can be made to follow a failover.
func (i Info) HasFailoverSlots() bool { return i.Version >= failoverVersion }

// Check returns all that keeps the server from being read, or from giving so many new slots.
func (i Info) Check(newSlots int) error {
	var problems []error
	for _, requirement := range i.Requirements(newSlots, min(newSlots, 1)) {
		if requirement.Unmet {
			problems = append(problems, errors.New(requirement.Problem))
		}
	}
	if len(problems) == 0 {
		return nil
	}
	return relay.Misconfigured.Wrap(errors.Join(problems...))
}

// Requirement is something that reading the WAL needs of the server.
type Requirement struct {
	// Check is its name in `relay doctor`.
	Check string
	Unmet bool
	// WhenMet, which may be empty, is the text for a requirement that is met, and Problem for one that is not.
	WhenMet, Problem string
}

// Requirements takes the number of further slots and WAL senders that are needed.
func (i Info) Requirements(slots, senders int) []Requirement {
	const restart = "(so named on RDS, Cloud SQL and Azure too) and restart Postgres"
	return []Requirement{{
		Check: "version", Unmet: i.Version < OldestVersion,
		Problem: "reading the WAL needs Postgres 14 or later; upgrade, or use type postgres-poll",
	}, {
		Check: "wal_level", Unmet: i.WALLevel != "logical", WhenMet: "wal_level is logical",
		Problem: fmt.Sprintf("wal_level is %s; run ALTER SYSTEM SET wal_level = logical and restart Postgres "+
			"(RDS and Aurora: rds.logical_replication=1; Cloud SQL: cloudsql.logical_decoding=on; Azure: wal_level=logical), "+
			"or use type postgres-poll", i.WALLevel),
	}, {
		Check: "replication", Unmet: !i.MayReplicate,
		Problem: fmt.Sprintf("user %[1]s lacks the replication privilege; run ALTER ROLE %[1]s REPLICATION, "+
			"also on Cloud SQL and Azure (RDS and Aurora: GRANT rds_replication TO %[1]s)", i.user),
	}, {
		Check: "free_slots", Unmet: slots > i.FreeSlots, WhenMet: "each route has a slot, or room for one",
		Problem: fmt.Sprintf("%d more replication slots are needed and %d are free; raise max_replication_slots %s, "+
			"or look for unused slots with `relay doctor`", slots, i.FreeSlots, restart),
	}, {
		Check: "free_senders", Unmet: senders > 0 && senders > i.FreeSenders, WhenMet: "each route has a WAL sender, or room for one",
		Problem: fmt.Sprintf("each route needs a WAL sender, so %d more are needed and %d are free; raise max_wal_senders %s",
			senders, i.FreeSenders, restart),
	}, {
		Check: "standby_names", Unmet: i.takesRelayForAStandby(), WhenMet: "synchronous_standby_names does not take relay for a standby",
		Problem: fmt.Sprintf("synchronous_standby_names is %q, which would count relay (application_name %q) as a standby and make "+
			"commits wait for it; list the real standbys by name", i.synchronousNames, i.application),
	}}
}

var standbyName = regexp.MustCompile(`"(?:[^"]|"")*"|[^\s,()]+`)

// takesRelayForAStandby reports whether commits could come to wait for relay's confirmations, which themselves wait for a commit.
func (i Info) takesRelayForAStandby() bool {
	return slices.ContainsFunc(standbyName.FindAllString(i.synchronousNames, -1), func(quoted string) bool {
		name := pgname.Unquote(quoted)
		return name == "*" || strings.EqualFold(name, i.application)
	})
}

// Advice is SlotSizeAdvice and FailoverAdvice.
func (i Info) Advice(failover bool) []string {
	return append(i.SlotSizeAdvice(), i.FailoverAdvice(failover)...)
}

// SlotSizeAdvice warns if a slot can fill the disk.
func (i Info) SlotSizeAdvice() []string {
	if i.hasSlotSizeLimit {
		return nil
	}
	return []string{"max_slot_wal_keep_size is unlimited, so a long outage of relay or a sink can fill the database's disk; " +
		"set it to what the disk can spare, and above what any slot holds now, " +
		"as with ALTER SYSTEM SET max_slot_wal_keep_size = '20GB' and then SELECT pg_reload_conf(), and alert on relay_wal_headroom_bytes"}
}

// FailoverAdvice warns if a failover would be a gap. It takes the config's key "failover".
func (i Info) FailoverAdvice(failover bool) []string {
	switch {
	case !i.HasStandby:
	case !i.HasFailoverSlots() || !failover:
		return []string{"the slot will not follow a failover, which will then be a gap; " +
			"that takes Postgres 17 or later and the source's failover key"}
	case i.Replicated == nil:
		return []string{"synchronized_standby_slots is empty, so relay can get ahead of the standbys, and a failover will then be a gap; " +
			"list the standbys' slots there"}
	}
	return nil
}

// CheckTimeline returns a gap unless the server's WAL has all that a timeline had up to an LSN. The subject begins the gap's text.
func (c *Conn) CheckTimeline(ctx context.Context, info Info, timeline uint32, at position.LSN, subject string) error {
	if timeline == info.Timeline {
		if at > info.Flushed {
			return relay.StickyGapf("%s %s, but the WAL ends at %s: the database was restored to an earlier time", subject, at, info.Flushed)
		}
		return nil
	}
	var forks map[uint32]uint64
	err := c.Slots.WithReplication(ctx, func(ctx context.Context, conn *pgconn.PgConn) (err error) {
		forks, err = replication.Forks(ctx, conn, info.Timeline)
		return err
	})
	if err != nil {
		return err
	}
	fork, descends := forks[timeline]
	if !descends {
		return relay.Gapf("%s %s on timeline %d, from which the server's timeline %d does not descend", subject, at, timeline, info.Timeline)
	}
	if position.LSN(fork) < at {
		return relay.StickyGapf("%s %s on timeline %d, but the server's timeline %d forked from it at %s: "+
			"a failover lost commits that consumers have seen", subject, at, timeline, info.Timeline, position.LSN(fork))
	}
	return nil
}
