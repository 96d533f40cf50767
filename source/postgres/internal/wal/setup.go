package wal

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/slot"
)

func (s *Source) schemaSQL() string {
	if s.Capture == Outbox {
		return s.spec().SetupSQL()
	}
	return pgdb.SchemaSQL()
}

// publishes is the publication's list of actions. An outbox's clean-up stays out of the stream.
func (s *Source) publishes() string {
	if s.Capture == Changes {
		return "insert, update, delete, truncate"
	}
	return "insert"
}

// stillReadSQL continues a list of tables with those that a publication has and the config does not,
// if the route's checkpoint still names them. Before the route's first run, its slot's record names them.
// Every outbox stays until a reset, since the next config may name it, and its events would be lost meanwhile.
const stillReadSQL = `(
  SELECT string_agg(', ONLY ' || prrelid::regclass::text, '') FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid
  WHERE pubname = '%[1]s' AND prrelid <> ALL (ARRAY[%[2]s]::regclass[]) AND (NOT pubupdate OR jsonb_build_array(jsonb_build_object('oid', prrelid::bigint))
    <@ coalesce((SELECT position->'tables' FROM relay.routes WHERE route = %[3]s), (SELECT plan->'tables' FROM relay.slots WHERE route = %[3]s)))
)`

// publicationSQL is safe to repeat. Only a reset may repair the list of actions, since a wrong one is a gap.
// The script sets no option that is right already, because a new version of the publication's row is a gap too.
// Without repair, the route may be running with an earlier config, so the script removes nothing that the route reads.
func (s *Source) publicationSQL(route string, repair bool) string {
	name := s.Name(route)
	settings := fmt.Sprintf("(publish = '%s', publish_via_partition_root = true)", s.publishes())
	script := "DO $relay$ BEGIN\n"
	var tables, literals []string
	for _, table := range s.Tables {
		tables, literals = append(tables, "ONLY "+table.Name.SQL()), append(literals, outbox.Literal(table.Name.SQL()))
	}
	if s.Capture == Changes {
		script += fmt.Sprintf(`IF EXISTS (
  SELECT FROM unnest(ARRAY[%s]::regclass[]) listed LEFT JOIN pg_partition_tree(listed) ON true JOIN pg_class c ON c.oid = coalesce(relid, listed)
  WHERE relkind = 'r' AND relreplident <> 'f' AND pg_get_replica_identity_index(c.oid) IS NULL
) THEN
  RAISE 'a table or partition has no replica identity, so publishing it would fail its updates; give it a primary key';
END IF;
`, strings.Join(literals, ", "))
	}
	script += fmt.Sprintf("IF NOT EXISTS (SELECT FROM pg_publication WHERE pubname = '%[1]s') THEN\n  CREATE PUBLICATION %[1]s WITH %[2]s;\nEND IF;\n", name, settings)
	stillRead := "NULL"
	if repair {
		script += fmt.Sprintf(`IF (SELECT NOT (pubinsert AND pubviaroot AND %[3]t = ALL (ARRAY[pubupdate, pubdelete, pubtruncate])) FROM pg_publication WHERE pubname = '%[1]s') THEN
  ALTER PUBLICATION %[1]s SET %[2]s;
END IF;
`, name, settings, s.Capture == Changes)
	} else {
		// Publishing the deletes of an outbox that has no replica identity would make them fail.
		script += fmt.Sprintf("IF (SELECT pubupdate <> %t FROM pg_publication WHERE pubname = '%s') THEN RETURN; END IF; -- It was made for another capture.\n",
			s.Capture == Changes, name)
		stillRead = fmt.Sprintf(stillReadSQL, name, strings.Join(literals, ", "), outbox.Literal(route))
	}
	if len(tables) > 0 {
		script += fmt.Sprintf(`IF (SELECT to_jsonb(p)->>'pubgencols' <> 's' FROM pg_publication p WHERE pubname = '%[1]s') THEN -- Postgres 18 and later
  EXECUTE 'ALTER PUBLICATION %[1]s SET (publish_generated_columns = stored)';
END IF;
EXECUTE concat(%[2]s, %[3]s);
`, name, outbox.Literal("ALTER PUBLICATION "+name+" SET TABLE "+strings.Join(tables, ", ")), stillRead)
	}
	return script + s.deletesPublicationSQL(route) + "END $relay$;\n"
}

// slotSQL is for those who run the script themselves. Events that are committed
// between its two steps are sent twice, which the replication protocol avoids.
func (s *Source) slotSQL(route string) string {
	var labels, names []string
	for _, table := range s.Tables {
		labels, names = append(labels, outbox.Literal(table.label())), append(names, outbox.Literal(table.Name.SQL()))
	}
	create := "pg_create_logical_replication_slot('" + s.Name(route) + "', 'pgoutput'%s)"
	return fmt.Sprintf(`DO $relay$ DECLARE made pg_lsn; BEGIN
IF EXISTS (SELECT FROM relay.slots WHERE route = %[1]s) OR EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = '%[2]s') THEN RETURN; END IF;
SET LOCAL lock_timeout = %[6]d;
IF current_setting('server_version_num')::int >= %[3]d THEN
  made := (%[4]s).lsn;
ELSE
  made := (%[5]s).lsn;
END IF;
INSERT INTO relay.slots (route, slot, lsn, publication, plan)
SELECT %[1]s, pubname, made, p.oid, jsonb_build_object(
  'publication_row', jsonb_build_object('xmin', p.xmin::text::bigint, 'owner', pubowner::bigint),
  'tables', (SELECT jsonb_agg(jsonb_build_object('name', label, 'oid', prrelid::bigint, 'member', r.oid::bigint))
    FROM unnest(ARRAY[%[7]s]::text[], ARRAY[%[8]s]::regclass[]) listed (label, id) JOIN pg_publication_rel r ON prpubid = p.oid AND prrelid = id))
FROM pg_publication p WHERE pubname = '%[2]s';
END $relay$;
`, outbox.Literal(route), s.Name(route), failoverVersion,
		fmt.Sprintf(create, fmt.Sprintf(", failover => %t", s.Failover)), fmt.Sprintf(create, ""), s.Timeout.Milliseconds(),
		strings.Join(labels, ", "), strings.Join(names, ", "))
}

// SetupSQL does what Setup does. It is safe to repeat.
func (s *Source) SetupSQL(routes []string) string {
	script := "BEGIN;\n" + s.schemaSQL()
	if s.Capture == Outbox {
		script += s.spec().RecordColumnsSQL()
	}
	for _, route := range routes {
		script += "\n" + s.publicationSQL(route, false)
	}
	script += "COMMIT;\n\n-- Each slot needs a transaction of its own, after the publication's.\n"
	for _, route := range routes {
		script += fmt.Sprintf("%[1]s;\n%[2]sCOMMIT;\n%[1]s;\nUPDATE relay.slots SET snapshot = pg_current_snapshot() WHERE route = %[3]s AND snapshot IS NULL;\nCOMMIT;\n",
			pgdb.Begin, s.slotSQL(route), outbox.Literal(route))
	}
	return script
}

// Setup makes the tables, then each route's publication, then its slot. It
// never replaces a slot that has gone. It returns advice for the operator.
func (s *Source) Setup(ctx context.Context, routes []string) (advice []string, err error) {
	db := pgdb.New(s.Connection)
	defer db.Close()
	found, err := s.describeServer(ctx, db)
	if err != nil {
		return nil, err
	}
	missing := 0
	for _, route := range routes {
		state, err := s.readSlot(ctx, db, s.Name(route))
		if err != nil {
			return nil, err
		}
		if !state.Exists {
			missing++
		}
	}
	if err := found.refusalOfSlots(missing); err != nil {
		return nil, err
	}
	if err := pgdb.Migrate(ctx, s.Connection, s.schemaSQL()); err != nil {
		return nil, err
	}
	if err := db.Prepare(ctx, s.Timeout); err != nil {
		return nil, err
	}
	if advice, err = s.checkTables(ctx, db); err != nil {
		return nil, err
	}
	if s.Capture == Outbox {
		if err := s.spec().PrepareForCursor(ctx, db, s.Timeout); err != nil {
			return nil, err
		}
	}
	if err := s.register(ctx, outbox.Registration{Init: true}, routes); err != nil {
		return nil, err
	}
	for _, route := range routes {
		if err := pgdb.Migrate(ctx, s.Connection, s.publicationSQL(route, false)); err != nil {
			return nil, err
		}
		made, err := s.ensureSlot(ctx, db, route, found)
		if err != nil {
			return nil, err
		}
		state, err := s.readSlot(ctx, db, made.slot)
		if err != nil {
			return nil, err
		}
		if gap := slotGap(made.slot, state); gap != nil {
			advice = append(advice, fmt.Sprintf("%s has a %v. It stays halted until `relay checkpoint reset %[1]s --to earliest`, with --yes, accepts that and makes a new slot",
				db.RouteName(ctx, s.Timeout, route), gap))
		}
	}
	moves, err := s.movesAdvice(ctx, db)
	return append(append(advice, moves...), s.advice(found)...), err
}

func (s *Source) readSlot(ctx context.Context, db *pgdb.DB, name string) (state slot.State, err error) {
	err = db.Do(ctx, s.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		state, err = slot.Read(ctx, conn, name)
		return err
	})
	return state, err
}

// checkTables refuses a table that cannot be published as the config asks.
func (s *Source) checkTables(ctx context.Context, db *pgdb.DB) (advice []string, err error) {
	if s.Capture == Outbox {
		return s.checkOutbox(ctx, db)
	}
	catalog := &changes.Catalog{DB: db, Timeout: s.Timeout}
	var faults []error
	for _, listed := range s.Tables {
		table, err := catalog.Table(ctx, listed.Name.SQL())
		if err == nil {
			_, err = listed.store(table)
		}
		if err != nil && relay.ResultOf(err).Outcome != relay.Misconfigured {
			return nil, err
		}
		faults, advice = append(faults, err), append(advice, listed.generatedAdvice(table)...)
	}
	return advice, errors.Join(faults...)
}

func (s *Source) checkOutbox(ctx context.Context, db *pgdb.DB) (advice []string, err error) {
	inspect := outbox.Describe
	if s.Retention > 0 {
		inspect = outbox.Inspect
	}
	table, err := inspect(ctx, db, s.spec(), s.Timeout)
	if table.Name == "" {
		return nil, err
	}
	if s.Retention == 0 {
		err = table.Refuse(table.MappingFlaw())
	}
	if err := errors.Join(err, s.retention().Refusal(table), s.checkOutboxIsPublished(ctx, db, table)); err != nil {
		return nil, err
	}
	if !table.Has(outbox.Payload) && s.Mapping.Foreign() {
		advice = append(advice, fmt.Sprintf("table %s has no column payload, so its events have none; name the one that has it in columns.payload", table.Name))
	}
	if !table.Pageable && !s.Backfill && s.TakeOver == "" {
		advice = append(advice, fmt.Sprintf("table %s has no seq and txid, so rows that are older than the slot are not sent; "+
			"set `backfill: true` before the first run to send them anyway, perhaps repeated and out of order", table.Name))
	}
	return advice, nil
}

// checkOutboxIsPublished refuses a table of which the WAL would carry only a part.
func (s *Source) checkOutboxIsPublished(ctx context.Context, db *pgdb.DB, described outbox.Table) error {
	table, err := (&changes.Catalog{DB: db, Timeout: s.Timeout}).Table(ctx, described.Name)
	if table.Flaw = ""; err != nil {
		return err
	}
	for _, column := range described.Columns {
		if described.Layout.Sends(column.Name) && table.Number(column.Name) == 0 {
			table.Flaw = fmt.Sprintf("generates its column %s, which the WAL does not carry; make it a plain column, or use type postgres-poll", column.SQL)
		}
	}
	if table.UnloggedPart {
		table.Flaw = changes.UnloggedPartFlaw
	} else if table.Inherited {
		table.Flaw = "has children by INHERITS, whose rows would not be sent; use declarative partitions, or type postgres-poll"
	}
	return table.Refusal()
}
