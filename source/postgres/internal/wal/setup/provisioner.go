// Package setup creates what a route needs in the database, and finds a route's first position.
// It serves `relay init`, `relay teardown`, `relay doctor`, a route's first start, and a reset.
package setup

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/provision"
	"github.com/relay/relay/source/postgres/internal/retention"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/publication"
	"github.com/relay/relay/source/postgres/internal/wal/server"
)

// Provisioner implements relay.Provisioner.
type Provisioner struct{ Config *config.Config }

var _ relay.Provisioner = Provisioner{}

func schemaSQL(cfg *config.Config) string {
	if cfg.Capture == config.Outbox {
		return provision.SchemaSQL(cfg.Outbox())
	}
	return pgdb.SchemaSQL()
}

// SetupSQL implements relay.Provisioner.
func (p Provisioner) SetupSQL(routes []string) string {
	cfg := p.Config
	script := "BEGIN;\n" + schemaSQL(cfg)
	if cfg.Capture == config.Outbox {
		script += cfg.Outbox().RecordColumnsSQL()
	}
	for _, route := range routes {
		script += "\n" + publication.CreateSQL(cfg, route)
	}
	script += "COMMIT;\n\n-- Each slot needs a transaction of its own, after the publication's.\n"
	for _, route := range routes {
		script += slotSQL(cfg, route)
	}
	return script
}

// slotSQL creates a slot and its record. Events that are committed between its
// two transactions are sent twice, which Setup avoids by using the replication protocol.
func slotSQL(cfg *config.Config, route string) string {
	var labels, names []string
	for _, table := range cfg.Tables {
		labels = append(labels, pgquery.Literal(table.Label()))
		names = append(names, pgquery.Literal(table.Name.SQL()))
	}
	return fmt.Sprintf(`%[3]s;
DO $relay$ DECLARE made pg_lsn; BEGIN
IF EXISTS (SELECT FROM relay.slots WHERE route = %[1]s) OR EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = '%[2]s') THEN RETURN; END IF;
SET LOCAL lock_timeout = %[4]d;
IF current_setting('server_version_num')::int >= 170000 THEN
  made := (pg_create_logical_replication_slot('%[2]s', 'pgoutput', failover => %[5]t)).lsn;
ELSE
  made := (pg_create_logical_replication_slot('%[2]s', 'pgoutput')).lsn;
END IF;
INSERT INTO relay.slots (route, slot, lsn, publication, plan)
SELECT %[1]s, pubname, made, p.oid, jsonb_build_object(
  'publication_row', jsonb_build_object('xmin', p.xmin::text::bigint, 'owner', pubowner::bigint),
  'tables', (SELECT jsonb_agg(jsonb_build_object('name', label, 'oid', prrelid::bigint, 'member', r.oid::bigint))
    FROM unnest(ARRAY[%[6]s]::text[], ARRAY[%[7]s]::regclass[]) listed (label, id) JOIN pg_publication_rel r ON prpubid = p.oid AND prrelid = id))
FROM pg_publication p WHERE pubname = '%[2]s';
END $relay$;
COMMIT;
%[3]s;
UPDATE relay.slots SET snapshot = pg_current_snapshot() WHERE route = %[1]s AND snapshot IS NULL;
COMMIT;
`, pgquery.Literal(route), server.Slots(cfg).Name(route), pgdb.Begin, cfg.Limits.Timeout.Milliseconds(), cfg.Failover,
		strings.Join(labels, ", "), strings.Join(names, ", "))
}

// demand is what some routes still need of a server.
type demand struct {
	info           server.Info
	slots, senders int
}

func readDemand(ctx context.Context, conn *server.Conn, routes []string) (needed demand, err error) {
	if needed.info, err = conn.Info(ctx); err != nil {
		return needed, err
	}
	for _, route := range routes {
		found, err := conn.Slot(ctx, conn.Slots.Name(route))
		if err != nil {
			return needed, err
		}
		if !found.Exists {
			needed.slots++
		}
		if found.Reader == 0 {
			needed.senders++
		}
	}
	return needed, nil
}

// Setup makes the tables, then each route's publication, then its slot. It never replaces a slot that has gone.
func (p Provisioner) Setup(ctx context.Context, routes []string) ([]string, error) {
	cfg := p.Config
	conn := server.New(cfg)
	defer conn.Close()
	needed, err := readDemand(ctx, conn, routes)
	if err != nil {
		return nil, err
	}
	if err := needed.info.Check(needed.slots); err != nil {
		return nil, err
	}
	if err := pgdb.Migrate(ctx, cfg.Connection, schemaSQL(cfg)); err != nil {
		return nil, err
	}
	if err := conn.DB.Prepare(ctx, conn.Timeout); err != nil {
		return nil, err
	}
	advice, err := checkTables(ctx, conn)
	if err != nil {
		return nil, err
	}
	if cfg.Capture == config.Outbox {
		if err := provision.PrepareForCursor(ctx, conn.Session, cfg.Outbox()); err != nil {
			return nil, err
		}
		if err := cfg.OutboxTable().Register(ctx, retention.Registration{Init: true}, routes); err != nil {
			return nil, err
		}
	}
	for _, route := range routes {
		if err := pgdb.Migrate(ctx, cfg.Connection, publication.CreateSQL(cfg, route)); err != nil {
			return nil, err
		}
		record, err := EnsureSlot(ctx, conn, route, needed.info)
		if err != nil {
			return nil, err
		}
		if _, err := conn.ReadableSlot(ctx, record.Slot); errors.Is(err, relay.ErrGap) {
			advice = append(advice, fmt.Sprintf("%s has a %v. It stays halted until `relay checkpoint reset %[1]s --to earliest`, "+
				"with --yes, accepts that and makes a new slot", conn.RouteName(ctx, route), err))
		} else if err != nil {
			return nil, err
		}
	}
	moves, err := publication.MovedRowsAdvice(ctx, conn)
	return slices.Concat(advice, moves, needed.info.Advice(cfg.Failover)), err
}

// CheckSetup implements relay.Provisioner. It adds the slots and WAL senders that the routes need to the survey.
func (p Provisioner) CheckSetup(ctx context.Context, routes []string, survey *relay.Survey) error {
	cfg := p.Config
	conn := server.New(cfg)
	defer conn.Close()
	needed, err := readDemand(ctx, conn, routes)
	if err != nil {
		return err
	}
	if err := needed.addTo(ctx, conn, survey); err != nil {
		return err
	}
	serverErr := needed.info.Check(0)
	if serverErr == nil && needed.slots > 0 && needed.info.FreeSenders > 0 {
		serverErr = checkReplicating(ctx, conn, needed.info)
	}
	exist, tablesErr := checkTablesForSetup(ctx, conn, routes, survey)
	if !provision.CanContinue(tablesErr) {
		return errors.Join(serverErr, tablesErr)
	}
	script := schemaSQL(cfg) + retention.TryHoldsSQL + "INSERT INTO relay.slots SELECT * FROM relay.slots WHERE false;\n"
	if exist && tablesErr == nil && needed.info.Version >= server.OldestVersion {
		for _, route := range routes {
			script += publication.CreateSQL(cfg, route)
		}
	}
	needs := provision.Needs{CreatesTable: cfg.Capture == config.Outbox && !cfg.Mapping.Foreign(), Publishes: needed.slots > 0}
	for _, table := range cfg.Tables {
		needs.Tables = append(needs.Tables, table.Name)
	}
	return needs.Explain(ctx, conn.Session, serverErr, tablesErr, pgdb.TryMigration(ctx, cfg.Connection, script))
}

// addTo adds the demand to that of the other pipelines. All databases of a server share its slots and senders.
func (d demand) addTo(ctx context.Context, conn *server.Conn, survey *relay.Survey) error {
	// A physical copy has the same system identifier, but slots of its own.
	const clusterSQL = "SELECT concat_ws('/', system_identifier, extract(epoch FROM pg_postmaster_start_time())) FROM pg_control_system()"
	var cluster string
	if err := conn.QueryRow(ctx, clusterSQL).Scan(&cluster); err != nil {
		return err
	}
	shortageOf := func(check string) func(wanted int) error {
		return func(wanted int) error {
			for _, requirement := range d.info.Requirements(wanted, wanted) {
				if requirement.Unmet && requirement.Check == check {
					return errors.New(requirement.Problem)
				}
			}
			return nil
		}
	}
	survey.Add(relay.Demand{Resource: "slots of " + cluster, Wanted: d.slots, Check: shortageOf("free_slots")})
	senders := relay.Demand{Resource: "senders of " + cluster, Wanted: d.senders}
	// An `init` that adds no route must not fail because some command is using a sender just now.
	if d.slots > 0 {
		senders.Check = shortageOf("free_senders")
	}
	survey.Add(senders)
	return nil
}

// checkReplicating gives its own sender a moment to exit, so that the next count of free senders is correct.
func checkReplicating(ctx context.Context, conn *server.Conn, before server.Info) error {
	if err := conn.TryReplicating(ctx); err != nil {
		return err
	}
	deadline := time.Now().Add(time.Second)
	for {
		now, err := conn.Info(ctx)
		if err != nil || now.FreeSenders >= before.FreeSenders || time.Now().After(deadline) || !backoff.Sleep(ctx, 5*time.Millisecond) {
			return err
		}
	}
}

// checkTablesForSetup returns false if a table cannot be published yet, because another pipeline of the config is to create it.
func checkTablesForSetup(ctx context.Context, conn *server.Conn, routes []string, survey *relay.Survey) (exist bool, err error) {
	cfg := conn.Config
	if cfg.Capture == config.Outbox {
		exist = !cfg.Mapping.Foreign()
		err = provision.CheckOutbox(ctx, conn.Session, cfg.Outbox(), provision.Readers{Routes: routes}, survey, func(provision.Location) error {
			exist = true
			_, err := checkOutbox(ctx, conn)
			return err
		})
		return exist, err
	}
	openGrants, err := provision.OpenGrants(ctx, conn.Session, "")
	if err != nil {
		return false, err
	}
	survey.Advise(openGrants...)
	if _, err = checkTables(ctx, conn); err == nil {
		return true, nil
	}
	for _, table := range cfg.Tables {
		found, locateErr := provision.Locate(ctx, conn.Session, table.Name)
		if locateErr != nil {
			break
		}
		if survey.Planned(found.Resource) {
			return false, nil
		}
	}
	return false, err
}

// PlanTeardown implements relay.Provisioner.
func (p Provisioner) PlanTeardown(ctx context.Context, names []string) (relay.TeardownPlan, error) {
	return server.Slots(p.Config).PlanTeardown(ctx, names)
}

// Teardown drops a route's slot and publication and releases its hold on the outbox's rows.
func (p Provisioner) Teardown(ctx context.Context, route string) (bool, error) {
	dropped, err := server.Slots(p.Config).Teardown(ctx, route)
	if err != nil {
		return false, err
	}
	held, err := p.Config.OutboxTable().Release(ctx, route)
	return dropped || held, err
}
