package setup

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/term"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/checkup"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/slot"
	"github.com/relay/relay/source/postgres/internal/wal/capture"
	"github.com/relay/relay/source/postgres/internal/wal/columns"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/publication"
	"github.com/relay/relay/source/postgres/internal/wal/server"
)

// CheckAll refuses a server or a table that cannot be read as the config asks.
func CheckAll(ctx context.Context, conn *server.Conn) (server.Info, error) {
	info, err := conn.Info(ctx)
	if err != nil {
		return info, err
	}
	if err := info.Check(0); err != nil {
		return info, err
	}
	_, err = checkTables(ctx, conn)
	return info, err
}

// checkTables refuses the tables that cannot be published as the config asks.
func checkTables(ctx context.Context, conn *server.Conn) (advice []string, err error) {
	if conn.Config.Capture == config.Outbox {
		return checkOutbox(ctx, conn)
	}
	catalog := conn.NewCatalog()
	var problems []error
	for _, listed := range conn.Config.Tables {
		today, err := catalog.Table(ctx, listed.Name.SQL())
		if err == nil {
			_, err = columns.Check(listed, today)
		}
		if err != nil && !publication.NeedsRepair(err) {
			return nil, err
		}
		problems = append(problems, err)
		advice = append(advice, columns.GeneratedAdvice(listed, today)...)
	}
	return advice, errors.Join(problems...)
}

func checkOutbox(ctx context.Context, conn *server.Conn) (advice []string, err error) {
	cfg := conn.Config
	var table catalog.Table
	if cfg.Retention > 0 {
		table, err = catalog.Inspect(ctx, conn.DB, cfg.Outbox(), conn.Timeout)
	} else {
		table, err = capture.DescribeMappedOutbox(ctx, conn)
	}
	if table.Name == "" {
		return nil, err
	}
	if err := errors.Join(err, cfg.OutboxTable().CheckAge(table), checkOutboxIsLogged(ctx, conn, table)); err != nil {
		return nil, err
	}
	if !table.Has(outboxrow.Payload) && cfg.Mapping.Foreign() {
		advice = append(advice,
			fmt.Sprintf("table %s has no column payload, so its events have none; name the one that has it in columns.payload", table.Name))
	}
	if !table.Pageable && !cfg.Backfill && cfg.TakeOver == "" {
		advice = append(advice, fmt.Sprintf("table %s has no seq and txid, so rows that are older than the slot are not sent; "+
			"set `backfill: true` before the first run to send them anyway, perhaps repeated and out of order", table.Name))
	}
	return advice, nil
}

// checkOutboxIsLogged refuses a table of which the WAL would carry only a part.
func checkOutboxIsLogged(ctx context.Context, conn *server.Conn, described catalog.Table) error {
	table, err := conn.NewCatalog().Table(ctx, described.Name)
	if err != nil {
		return err
	}
	table.Problem = "" // An outbox needs no replica identity.
	for _, column := range described.Columns {
		if described.Layout.Sends(column.Name) && table.Number(column.Name) == 0 {
			table.Problem = fmt.Sprintf("generates its column %s, which the WAL does not carry; make it a plain column, or use type postgres-poll",
				column.SQL)
		}
	}
	if table.UnloggedPart {
		table.Problem = changes.UnloggedPartProblem
	} else if table.Inherited {
		table.Problem = "has children by INHERITS, whose rows would not be sent; use declarative partitions, or type postgres-poll"
	}
	return table.Refusal()
}

// connectionsPerRoute are the reader's and the store's. The stream counts against max_wal_senders instead.
const connectionsPerRoute = 2

// Check is relay.SourceFeatures'.
func (p Provisioner) Check(ctx context.Context, report *relay.Report, usage relay.Usage) {
	conn := server.New(p.Config)
	defer conn.Close()
	c := &checkup.Checkup{Report: report, Session: conn.Session, Slots: conn.Slots}
	if !c.Server(ctx, connectionsPerRoute*len(usage.Routes)) {
		return
	}
	c.State(ctx, usage)
	reportServer(ctx, conn, c, usage.Routes)
	switch p.Config.Capture {
	case config.Outbox:
		reportOutbox(ctx, conn, c)
	case config.Changes:
		reportTables(ctx, conn, report)
	case config.Messages:
	}
}

func reportServer(ctx context.Context, conn *server.Conn, c *checkup.Checkup, routes []string) {
	report := c.Report
	needed, err := readDemand(ctx, conn, routes)
	if report.Failed("wal_level", err) {
		return
	}
	info := needed.info
	for _, requirement := range info.Requirements(needed.slots, needed.senders) {
		if requirement.Unmet {
			report.Fail(requirement.Check, "%s", requirement.Problem)
		} else if requirement.WhenMet != "" {
			report.Pass(requirement.Check, "%s", requirement.WhenMet)
		}
	}
	if info.MayReplicate && info.FreeSenders > 0 && !report.Failed("replication", conn.TryReplicating(ctx)) {
		report.Pass("replication", "the server accepts a replication connection")
	}
	report.Advise("wal_cap", info.SlotSizeAdvice(), "max_slot_wal_keep_size is set, so a slot cannot fill the disk")
	if info.HasStandby {
		report.Advise("failover", info.FailoverAdvice(conn.Config.Failover),
			"slots follow a failover, and relay cannot get ahead of the standbys")
	}
	timeouts, _ := c.Texts(ctx, "slot_timeout", `SELECT t FROM current_setting('idle_replication_slot_timeout', true) t WHERE t <> '0'`)
	for _, timeout := range timeouts {
		report.Warn("slot_timeout", "idle_replication_slot_timeout is %s, so a longer outage of relay or a sink is a gap; "+
			"set it to 0, and let max_slot_wal_keep_size guard the disk", timeout)
	}
}

func reportOutbox(ctx context.Context, conn *server.Conn, c *checkup.Checkup) {
	if c.Locked(ctx, conn.Config.Outbox().Name.SQL()) {
		return
	}
	table, err := conn.DescribeOutbox(ctx)
	if c.Report.Failed("table", err) {
		return
	}
	if advice, err := checkOutbox(ctx, conn); !c.Report.Failed("table", err) {
		c.Report.Advise("table", advice, table.Name+" can be published")
	}
	privileges := []checkup.Privilege{{Name: "SELECT", Purpose: "a backfill or a replay", Optional: conn.Config.Retention == 0}}
	if conn.Config.Retention > 0 {
		privileges = append(privileges, checkup.Privilege{Name: "DELETE", Purpose: "retention"})
	}
	c.Privileges(ctx, table.Name, privileges...)
	c.Outbox(ctx, table.Name)
}

func reportTables(ctx context.Context, conn *server.Conn, report *relay.Report) {
	catalog := conn.NewCatalog()
	var usable, denied []string
	for _, listed := range conn.Config.Tables {
		var stored position.Table
		today, err := catalog.Table(ctx, listed.Name.SQL())
		if err == nil {
			stored, err = columns.Check(listed, today)
		}
		if report.Failed("tables", err) {
			if publication.NeedsRepair(err) {
				continue
			}
			return
		}
		usable = append(usable, today.Name)
		for _, advice := range columns.GeneratedAdvice(listed, today) {
			report.Warn("generated_columns", "%s", advice)
		}
		missing, err := columns.Paged(listed, today, stored).MissingSelect(ctx, catalog)
		if report.Failed("rights", err) {
			return
		}
		if missing != "" {
			denied = append(denied, missing)
		}
	}
	if len(usable) > 0 {
		report.Pass("tables", "these can be published: %.300s", strings.Join(usable, ", "))
		report.Advise("rights", denied, "the user has SELECT")
	}
}

// CheckRoute is relay.SourceFeatures'.
func (p Provisioner) CheckRoute(ctx context.Context, report *relay.Report, route string, at relay.Position) {
	conn := server.New(p.Config)
	defer conn.Close()
	record, err := conn.Record(ctx, route)
	if report.Failed("slot", err) {
		return
	}
	if record.Slot == "" {
		report.Warn("slot", "it has no slot yet, so the WAL is not being kept for it; run `relay init`")
		return
	}
	found, err := conn.Slot(ctx, record.Slot)
	if report.Failed("slot", err) {
		return
	}
	err = found.Gap()
	if err == nil && at == "" {
		// With no checkpoint to open, the slot's record shows what has changed since `init`.
		err = publication.Sync(ctx, conn, new(record.Position(p.Config.Capture)))
	}
	switch {
	case errors.Is(err, relay.ErrGap):
		report.Gap(conn.RouteName(ctx, route), relay.SourceFeatures{}, err)
	case err != nil:
		report.Failed("slot", err)
	case found.Headroom != nil && *found.Headroom < found.Retained:
		report.Warn("slot", "slot %s holds %s of WAL, and is lost after %s more; "+
			"get the route delivering, release its parked events, or raise max_slot_wal_keep_size",
			record.Slot, term.Size(found.Retained), term.Size(max(*found.Headroom, 0)))
	default:
		report.Pass("slot", "%s holds %s of WAL", record.Slot, term.Size(found.Retained))
	}
	reportIdentities(ctx, conn, report, record.Slot)
	reportPins(ctx, conn, report, route)
	if p.Config.TakeOver != "" {
		reportTakeOver(ctx, conn, report, record, at != "")
	}
}

// reportIdentities finds the tables on which the route's publication makes writes fail, now or after an upgrade.
func reportIdentities(ctx context.Context, conn *server.Conn, report *relay.Report, slotName string) {
	const check = "replica_identity"
	problems, err := publication.IdentityProblems(ctx, conn, slotName)
	report.Failed(check, err)
	for _, problem := range problems {
		if problem.BlocksWrites() {
			report.Fail(check, "%s", problem)
		} else {
			report.Warn(check, "%s", problem)
		}
	}
}

func reportPins(ctx context.Context, conn *server.Conn, report *relay.Report, route string) {
	unsynced, err := pgquery.Structs[slot.UnsyncedPin](ctx, conn.Session, slot.UnsyncedPinsSQL, route)
	report.Failed("failover", err)
	for _, pin := range unsynced {
		report.Warn("failover", "the standby that uses slot %s cannot synchronize slot %s, which keeps the WAL for %s, "+
			"so a failover to it loses that WAL; finish any replay from there before a failover, and save a new checkpoint",
			pin.Standby, pin.Slot, strings.TrimPrefix(pin.Holder, route+"@"))
	}
}

// reportTakeOver only warns, since each thing that it finds is a step of a cut-over.
func reportTakeOver(ctx context.Context, conn *server.Conn, report *relay.Report, own server.SlotRecord, hasCheckpoint bool) {
	const check = "take_over"
	other := conn.Config.TakeOver
	if hasCheckpoint {
		report.Warn(check, "the route has a checkpoint, so take_over no longer applies; "+
			"once every route has one, remove the key and drop slot %s", other)
	} else if _, err := takeOver(ctx, conn, own); err != nil {
		report.Warn(check, "%v", err)
	} else {
		report.Pass(check, "the route can begin where slot %s stands", other)
	}
}
