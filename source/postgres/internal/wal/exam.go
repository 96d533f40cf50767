package wal

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/term"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/checkup"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/slot"
)

// connectionsPerRoute are the watcher's and the store's. The stream counts against max_wal_senders instead.
const connectionsPerRoute = 2

// Examine is part of the adapter's features.
func (s *Source) Examine(ctx context.Context, report *relay.Report, usage relay.Usage) {
	c := checkup.New(report, s.Registry)
	defer c.DB.Close()
	if !c.Server(ctx, connectionsPerRoute*len(usage.Routes)) {
		return
	}
	c.State(ctx, usage)
	s.examineServer(ctx, c, usage.Routes)
	switch s.Capture {
	case Outbox:
		s.examineOutbox(ctx, c)
	case Changes:
		s.examineTables(ctx, c)
	case Messages:
	}
}

func (s *Source) examineServer(ctx context.Context, c *checkup.Checkup, routes []string) {
	found, err := s.describeServer(ctx, c.DB)
	if c.Failed("wal_level", err) {
		return
	}
	var unmade, unread int
	for _, route := range routes {
		state, err := s.readSlot(ctx, c.DB, s.Name(route))
		if c.Failed("free_slots", err) {
			return
		}
		if !state.Exists {
			unmade++
		}
		if state.Reader == 0 {
			unread++
		}
	}
	for _, rule := range found.rules(unmade, unread) {
		if rule.broken {
			c.Fail(rule.check, "%s", rule.problem)
		} else if rule.kept != "" {
			c.Pass(rule.check, "%s", rule.kept)
		}
	}
	if found.mayReplicate && found.freeSenders > 0 && !c.Failed("replication", s.tryReplicating(ctx)) {
		c.Pass("replication", "the server accepts a replication connection")
	}
	c.Advise("wal_cap", found.capAdvice(), "max_slot_wal_keep_size is set, so a slot cannot fill the disk")
	if found.hasStandby {
		c.Advise("failover", s.failoverAdvice(found), "slots follow a failover, and relay cannot get ahead of the standbys")
	}
	timeouts, _ := c.Texts(ctx, "slot_timeout", `SELECT t FROM current_setting('idle_replication_slot_timeout', true) t WHERE t <> '0'`)
	for _, timeout := range timeouts {
		c.Warn("slot_timeout", "idle_replication_slot_timeout is %s, so a longer outage of relay or a sink is a gap; "+
			"set it to 0, and let max_slot_wal_keep_size guard the disk", timeout)
	}
}

// tryReplicating finds a pooler, or a pg_hba.conf that admits only queries. It reads no slot.
func (s *Source) tryReplicating(ctx context.Context) error {
	db := pgdb.New(s.Replicating(s.Timeout))
	defer db.Close()
	err := db.Do(ctx, s.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.PgConn().Exec(ctx, "IDENTIFY_SYSTEM").Close()
	})
	if err != nil {
		return fmt.Errorf("no replication connection: %w; let the url reach Postgres itself and not a pooler, and check pg_hba.conf", err)
	}
	return nil
}

func (s *Source) examineOutbox(ctx context.Context, c *checkup.Checkup) {
	table, err := outbox.Describe(ctx, c.DB, s.spec(), s.Timeout)
	if c.Failed("table", err) {
		return
	}
	if advice, err := s.checkOutbox(ctx, c.DB); !c.Failed("table", err) {
		c.Advise("table", advice, table.Name+" can be published")
	}
	rights := []checkup.Right{{Privilege: "SELECT", Purpose: "a backfill or a replay", Optional: s.Retention == 0}}
	if s.Retention > 0 {
		rights = append(rights, checkup.Right{Privilege: "DELETE", Purpose: "retention"})
	}
	c.Rights(ctx, []string{table.Name}, rights...)
	c.Outbox(ctx, table.Name)
}

func (s *Source) examineTables(ctx context.Context, c *checkup.Checkup) {
	catalog := &changes.Catalog{DB: c.DB, Timeout: s.Timeout}
	var usable, denied []string
	for _, listed := range s.Tables {
		var stored storedTable
		table, err := catalog.Table(ctx, listed.Name.SQL())
		if err == nil {
			stored, err = listed.store(table)
		}
		if c.Failed("tables", err) {
			if relay.ResultOf(err).Outcome != relay.Misconfigured {
				return
			}
			continue
		}
		usable = append(usable, table.Name)
		for _, advice := range listed.generatedAdvice(table) {
			c.Warn("generated_columns", "%s", advice)
		}
		missing, err := listed.missingSelect(ctx, catalog, listed.pagedBy(table, stored), stored)
		if c.Failed("rights", err) {
			return
		}
		if missing != "" {
			denied = append(denied, missing)
		}
	}
	if len(usable) > 0 {
		c.Pass("tables", "these can be published: %.300s", strings.Join(usable, ", "))
		c.Advise("rights", denied, "the user has SELECT")
	}
}

// examineIdentities finds the tables on which the route's publication makes writes fail, now or after an upgrade.
func (s *Source) examineIdentities(ctx context.Context, report *relay.Report, db *pgdb.DB, publication string) {
	const check = "replica_identity"
	faults, err := s.identityFaults(ctx, db, publication)
	if report.Failed(check, err) {
		return
	}
	for _, fault := range faults {
		if fault.blocksWrites() {
			report.Fail(check, "%s", fault.describe(publication))
		} else {
			report.Warn(check, "%s", fault.describe(publication))
		}
	}
}

// ExamineRoute is part of the adapter's features.
func (s *Source) ExamineRoute(ctx context.Context, report *relay.Report, route string, at relay.Position) {
	db := pgdb.New(s.Connection)
	defer db.Close()
	made, err := s.recordedBirth(ctx, db, route)
	if report.Failed("slot", err) {
		return
	}
	if made.slot == "" {
		report.Warn("slot", "it has no slot yet, so the WAL is not being kept for it; run `relay init`")
		return
	}
	state, err := s.readSlot(ctx, db, made.slot)
	if report.Failed("slot", err) {
		return
	}
	if err = slotGap(made.slot, state); err == nil && at == "" {
		// With no checkpoint to open, the slot's birth shows what has drifted since `init`.
		first := position{plan: plan{Slot: made.slot, Capture: s.Capture, Publication: made.publication, PublicationRow: made.plan.PublicationRow, Tables: made.plan.Tables}}
		err = s.adoptTables(ctx, db, &first, relay.Latest, false)
	}
	switch {
	case errors.Is(err, relay.ErrGap):
		report.Gap(db.RouteName(ctx, s.Timeout, route), relay.SourceFeatures{}, err)
	case report.Failed("slot", err):
	case state.Headroom != nil && *state.Headroom < state.Retained:
		report.Warn("slot", "slot %s holds %s of WAL, and is lost after %s more; get the route delivering, release its parked events, or raise max_slot_wal_keep_size",
			made.slot, term.Size(state.Retained), term.Size(max(*state.Headroom, 0)))
	default:
		report.Pass("slot", "%s holds %s of WAL", made.slot, term.Size(state.Retained))
	}
	s.examineIdentities(ctx, report, db, s.publicationOfDeletes(made.slot))
	s.examinePins(ctx, report, db, route)
	if s.TakeOver != "" {
		s.examineTakeOver(ctx, report, db, made, at != "")
	}
}

func (s *Source) examinePins(ctx context.Context, report *relay.Report, db *pgdb.DB, route string) {
	var unsynced []slot.UnsyncedPin
	err := db.Do(ctx, s.Timeout, func(ctx context.Context, conn *pgx.Conn) (err error) {
		unsynced, err = slot.UnsyncedPins(ctx, conn, route)
		return err
	})
	if report.Failed("failover", err) {
		return
	}
	for _, pin := range unsynced {
		report.Warn("failover", "the standby that uses slot %s cannot synchronize slot %s, which keeps the WAL for %s, so a failover to it loses that WAL; "+
			"finish any replay from there before a failover, and save a new checkpoint", pin.Standby, pin.Slot, strings.TrimPrefix(pin.Holder, route+"@"))
	}
}

// examineTakeOver only warns, since each thing that it finds is a step of a cut-over.
func (s *Source) examineTakeOver(ctx context.Context, report *relay.Report, db *pgdb.DB, own birth, begun bool) {
	const check = "take_over"
	if begun {
		report.Warn(check, "the route has a checkpoint, so take_over no longer applies; once every route has one, remove the key and drop slot %s", s.TakeOver)
	} else if _, err := s.takeOver(ctx, db, own); err != nil {
		report.Warn(check, "%v", err)
	} else {
		report.Pass(check, "the route can begin where slot %s stands", s.TakeOver)
	}
}
