package publication

import (
	"context"
	"fmt"
	"strings"

	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/slot"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/server"
)

// actions is the publication's option "publish". An outbox publishes only inserts, so that its clean-up stays out of the stream.
func actions(capture config.Capture) string {
	if capture == config.Changes {
		return "insert, update, delete, truncate"
	}
	return "insert"
}

// stillReadSQL continues a list of tables with those that a publication has and the config does not,
// if the route's checkpoint still names them. Before the route's first run, its slot's record names them.
// Every outbox stays until a reset, since the next config may name it, and its events would be lost meanwhile.
// It reads relay.routes itself, because it is part of the script that `relay init --print` prints.
const stillReadSQL = `(
  SELECT string_agg(', ONLY ' || prrelid::regclass::text, '') FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid
  WHERE pubname = '%[1]s' AND prrelid <> ALL (ARRAY[%[2]s]::regclass[]) AND (NOT pubupdate OR jsonb_build_array(jsonb_build_object('oid', prrelid::bigint))
    <@ coalesce((SELECT position->'tables' FROM relay.routes WHERE route = %[3]s), (SELECT plan->'tables' FROM relay.slots WHERE route = %[3]s)))
)`

// CreateSQL creates a route's publication, or adds the config's tables to it. It is safe to repeat.
// The route may be running with an earlier config, so the script removes nothing that the route reads.
func CreateSQL(cfg *config.Config, route string) string { return script(cfg, route, false) }

// RepairSQL is CreateSQL for a reset. It also corrects the publication's actions, which would otherwise hide a gap.
func RepairSQL(cfg *config.Config, route string) string { return script(cfg, route, true) }

// script sets no option that is correct already, because a new version of the publication's row is a gap.
func script(cfg *config.Config, route string, repair bool) string {
	name := server.Slots(cfg).Name(route)
	ofChanges := cfg.Capture == config.Changes
	options := fmt.Sprintf("(publish = '%s', publish_via_partition_root = true)", actions(cfg.Capture))
	var tables, literals []string
	for _, table := range cfg.TableNames() {
		tables = append(tables, "ONLY "+table)
		literals = append(literals, pgquery.Literal(table))
	}
	sql := "DO $relay$ BEGIN\n"
	if ofChanges {
		sql += fmt.Sprintf(`IF EXISTS (
  SELECT FROM unnest(ARRAY[%s]::regclass[]) listed LEFT JOIN pg_partition_tree(listed) ON true JOIN pg_class c ON c.oid = coalesce(relid, listed)
  WHERE relkind = 'r' AND relreplident <> 'f' AND pg_get_replica_identity_index(c.oid) IS NULL
) THEN
  RAISE 'a table or partition has no replica identity, so publishing it would fail its updates; give it a primary key';
END IF;
`, strings.Join(literals, ", "))
	}
	sql += fmt.Sprintf(`IF NOT EXISTS (SELECT FROM pg_publication WHERE pubname = '%[1]s') THEN
  CREATE PUBLICATION %[1]s WITH %[2]s;
END IF;
`, name, options)
	stillRead := "NULL"
	if repair {
		sql += fmt.Sprintf(`IF (SELECT NOT (pubinsert AND pubviaroot AND %[3]t = ALL (ARRAY[pubupdate, pubdelete, pubtruncate]))
    FROM pg_publication WHERE pubname = '%[1]s') THEN
  ALTER PUBLICATION %[1]s SET %[2]s;
END IF;
`, name, options, ofChanges)
	} else {
		// Publishing the deletes of an outbox that has no replica identity would make them fail.
		sql += fmt.Sprintf("IF (SELECT pubupdate <> %t FROM pg_publication WHERE pubname = '%s') THEN RETURN; END IF; "+
			"-- It was made for another capture.\n", ofChanges, name)
		stillRead = fmt.Sprintf(stillReadSQL, name, strings.Join(literals, ", "), pgquery.Literal(route))
	}
	if len(tables) > 0 {
		sql += publishGeneratedSQL(name)
		sql += fmt.Sprintf("EXECUTE concat(%s, %s);\n",
			pgquery.Literal("ALTER PUBLICATION "+name+" SET TABLE "+strings.Join(tables, ", ")), stillRead)
	}
	if cfg.Capture == config.Outbox {
		sql += deletesSQL(cfg, slot.DeletesPublication(name))
	}
	return sql + "END $relay$;\n"
}

func publishGeneratedSQL(name string) string {
	return fmt.Sprintf(`IF (SELECT to_jsonb(p)->>'pubgencols' <> 's' FROM pg_publication p WHERE pubname = '%[1]s') THEN -- Postgres 18 and later
  EXECUTE 'ALTER PUBLICATION %[1]s SET (publish_generated_columns = stored)';
END IF;
`, name)
}

// An UPDATE that moves a row to another partition is in the WAL as a delete and an insert. Only the delete tells that
// insert from a new event, so a route of such an outbox has a second publication, for deletes. The route's own
// publication cannot take them: a change of its options is a gap, and it must list partitions that have no replica identity.

// PartitionColumnsSQL selects the names of the columns by which a table or its partitions are partitioned, also within an expression.
func PartitionColumnsSQL(table string) string {
	return `SELECT DISTINCT attname::text FROM pg_partition_tree(` + table + `) JOIN pg_depend ON classid = 'pg_class'::regclass AND objid = relid
      AND refobjid = relid AND deptype = 'i' JOIN pg_attribute ON attrelid = relid AND attnum = objsubid AND objsubid > 0`
}

// movesRowsSQL is the condition that the outbox is partitioned by a column that an application may update.
func movesRowsSQL(cfg *config.Config) string {
	var fixed []string
	for _, part := range []outboxrow.Part{outboxrow.Seq, outboxrow.ID, outboxrow.TxID, outboxrow.CreatedAt} {
		for _, name := range []string{cfg.Mapping.Columns[part], cfg.Mapping.Preset.Columns[part], part.String()} {
			if name != "" {
				fixed = append(fixed, pgquery.Literal(strings.ToLower(name)))
			}
		}
	}
	return fmt.Sprintf("EXISTS (SELECT FROM (%s) partitioned\n    WHERE lower(attname) NOT IN (%s))",
		PartitionColumnsSQL(pgquery.Literal(cfg.Tables[0].Name.SQL())), strings.Join(fixed, ", "))
}

// hasIdentitySQL is the condition that the table c can have its deletes published. Postgres would otherwise refuse them.
const hasIdentitySQL = `CASE WHEN c.relkind <> 'r' THEN false
    WHEN c.relreplident = 'f' THEN NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v' AND NOT attisdropped)
    ELSE pg_get_replica_identity_index(c.oid) IS NOT NULL END`

// deletesSQL maintains the publication of deletes. It lists the outbox itself only if each later partition will inherit a primary key.
// Postgres 18 streams a table with generated columns only if both publications have the same publish_generated_columns.
func deletesSQL(cfg *config.Config, name string) string {
	return fmt.Sprintf(`DECLARE listed text; BEGIN
IF %[3]s THEN
  -- The deletes show which inserts only move a row to another partition.
  SELECT CASE WHEN bool_and(%[4]s) IS NOT FALSE AND EXISTS (SELECT FROM pg_index WHERE indrelid = %[2]s::regclass AND indisprimary AND indimmediate)
    THEN %[2]s ELSE string_agg(relid::text, ', ') FILTER (WHERE %[4]s) END
  INTO listed FROM pg_partition_tree(%[2]s) JOIN pg_class c ON c.oid = relid WHERE isleaf;
END IF;
IF NOT EXISTS (SELECT FROM pg_publication WHERE pubname = '%[1]s') THEN
  IF listed IS NOT NULL THEN
    EXECUTE 'CREATE PUBLICATION %[1]s FOR TABLE ' || listed || ' WITH (publish = ''delete'', publish_via_partition_root = true)';
  END IF;
ELSIF listed IS NULL THEN
  DROP PUBLICATION %[1]s;
ELSE
  EXECUTE 'ALTER PUBLICATION %[1]s SET TABLE ' || listed;
END IF;
%[5]sEND;
`, name, pgquery.Literal(cfg.Tables[0].Name.SQL()), movesRowsSQL(cfg), hasIdentitySQL, publishGeneratedSQL(name))
}

// MovedRowsAdvice warns of an outbox in which relay cannot tell a moved row from a new one.
func MovedRowsAdvice(ctx context.Context, conn *server.Conn) ([]string, error) {
	if conn.Config.Capture != config.Outbox {
		return nil, nil
	}
	name := conn.Config.Tables[0].Name.SQL()
	sql := fmt.Sprintf("SELECT %s AND EXISTS (SELECT FROM pg_partition_tree(%s) JOIN pg_class c ON c.oid = relid WHERE isleaf AND NOT %s)",
		movesRowsSQL(conn.Config), pgquery.Literal(name), hasIdentitySQL)
	var lacksIdentity bool
	if err := conn.QueryRow(ctx, sql).Scan(&lacksIdentity); err != nil || !lacksIdentity {
		return nil, err
	}
	return []string{fmt.Sprintf("table %s has a partition with no replica identity, or with REPLICA IDENTITY FULL and a virtual column, "+
		"so an event is sent again if an UPDATE moves its row out of that partition; "+
		"if the application updates a column of the partition key, "+
		"give the table a primary key that includes the event's id, "+
		"give the partition REPLICA IDENTITY DEFAULT, and run `relay init` again", name)}, nil
}
