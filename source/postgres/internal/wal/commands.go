package wal

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// CheckSetup returns what would make Setup fail, and adds the slots and senders that it needs to the survey. It changes nothing.
func (s *Source) CheckSetup(ctx context.Context, routes []string, survey *relay.Survey) error {
	db := pgdb.New(s.Connection)
	defer db.Close()
	found, err := s.describeServer(ctx, db)
	if err != nil {
		return err
	}
	newSlots, err := s.surveySlots(ctx, db, found, routes, survey)
	if err != nil {
		return err
	}
	serverErr := found.refusal()
	if serverErr == nil && newSlots > 0 && found.freeSenders > 0 {
		serverErr = s.checkReplicating(ctx, db, found)
	}
	script := s.schemaSQL() + outbox.TryHoldsSQL + "INSERT INTO relay.slots SELECT * FROM relay.slots WHERE false;\n"
	publishable, tablesErr := s.checkTablesForSetup(ctx, db, routes, survey)
	if !outbox.CanGoOn(tablesErr) {
		return errors.Join(serverErr, tablesErr)
	}
	if publishable && tablesErr == nil && found.version >= oldestVersion {
		for _, route := range routes {
			script += s.publicationSQL(route, false)
		}
	}
	needs := outbox.SetupNeeds{CreatesTable: s.Capture == Outbox && !s.spec().Foreign(), Publishes: newSlots > 0}
	for _, table := range s.Tables {
		needs.Tables = append(needs.Tables, table.Name)
	}
	return needs.Explain(ctx, db, s.Timeout, serverErr, tablesErr, pgdb.TryMigration(ctx, s.Connection, script))
}

// surveySlots returns how many of the routes have no slot. All databases of a server share its slots and senders.
func (s *Source) surveySlots(ctx context.Context, db *pgdb.DB, found server, routes []string, survey *relay.Survey) (newSlots int, err error) {
	var cluster string
	err = db.Do(ctx, s.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		// A physical copy has the same identifier, but slots of its own.
		return conn.QueryRow(ctx, "SELECT concat_ws('/', system_identifier, extract(epoch FROM pg_postmaster_start_time())) FROM pg_control_system()").Scan(&cluster)
	})
	if err != nil {
		return 0, err
	}
	newSenders := 0
	for _, route := range routes {
		state, err := s.readSlot(ctx, db, s.Name(route))
		if err != nil {
			return 0, err
		}
		if !state.Exists {
			newSlots++
		}
		if state.Reader == 0 {
			newSenders++
		}
	}
	shortage := func(check string, slots, senders int) error {
		for _, rule := range found.rules(slots, senders) {
			if rule.broken && rule.check == check {
				return errors.New(rule.problem)
			}
		}
		return nil
	}
	survey.Add(relay.Demand{Resource: "slots of " + cluster, Wanted: newSlots, Check: func(wanted int) error { return shortage("free_slots", wanted, 0) }})
	senders := relay.Demand{Resource: "senders of " + cluster, Wanted: newSenders}
	// An `init` that adds no route must not fail because some command is using a sender just now.
	if newSlots > 0 {
		senders.Check = func(wanted int) error { return shortage("free_senders", 0, wanted) }
	}
	survey.Add(senders)
	return newSlots, nil
}

// checkReplicating gives its own sender a moment to exit, so that the next count of free senders is right.
func (s *Source) checkReplicating(ctx context.Context, db *pgdb.DB, before server) error {
	if err := s.tryReplicating(ctx); err != nil {
		return err
	}
	for deadline := time.Now().Add(time.Second); ; {
		now, err := s.describeServer(ctx, db)
		if err != nil || now.freeSenders >= before.freeSenders || time.Now().After(deadline) || !backoff.Sleep(ctx, 5*time.Millisecond) {
			return err
		}
	}
}

// checkTablesForSetup returns false if a table cannot be published yet, because another pipeline of the config is to create it.
func (s *Source) checkTablesForSetup(ctx context.Context, db *pgdb.DB, routes []string, survey *relay.Survey) (publishable bool, err error) {
	if s.Capture == Outbox {
		publishable = !s.spec().Foreign()
		err = s.spec().CheckSetup(ctx, db, s.Timeout, outbox.Readers{Routes: routes}, survey, func(outbox.Location) error {
			publishable = true
			_, err := s.checkTables(ctx, db)
			return err
		})
		return publishable, err
	}
	open, err := outbox.OpenGrants(ctx, db, s.Timeout, "")
	if survey.Advise(open...); err != nil {
		return false, err
	}
	if _, err = s.checkTables(ctx, db); err == nil {
		return true, nil
	}
	for _, table := range s.Tables {
		found, locateErr := table.Name.Locate(ctx, db, s.Timeout)
		if locateErr != nil {
			break
		}
		if survey.Planned(found.Resource) {
			return false, nil
		}
	}
	return false, err
}

// CheckRestart returns what would make Restart fail. It changes nothing.
func (s *Source) CheckRestart(ctx context.Context, route string, _ relay.Point) error {
	db := pgdb.New(s.Connection)
	defer db.Close()
	found, err := s.checkAll(ctx, db)
	if err != nil {
		return err
	}
	state, err := s.readSlot(ctx, db, s.Name(route))
	if err != nil {
		return err
	}
	if !state.Exists {
		if err := found.refusalOfSlots(1); err != nil {
			return err
		}
	}
	err = pgdb.TryMigration(ctx, s.Connection, s.publicationSQL(route, true))
	if pgdb.Code(err) == "42501" {
		return fmt.Errorf("a reset needs the user who ran `relay init`: %w", err)
	}
	if err != nil {
		return err
	}
	published, err := s.readPublication(ctx, db, s.Name(route))
	if err != nil {
		return err
	}
	return s.refuseToDropHeld(ctx, db, route, plan{Slot: s.Name(route), Publication: published.oid})
}
