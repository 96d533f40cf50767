// Package publication creates a route's publication, and checks that it has published every change since a position.
// The publication has the same name as the route's slot.
package publication

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/slot"
	"github.com/relay/relay/source/postgres/internal/wal/columns"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/server"
)

// State is a route's publication as the catalog has it now.
type State struct {
	// OID is 0 if there is no such publication.
	OID uint32
	Row position.PublicationRow
	// Tables has the OID of each of the config's tables, or 0 for one that does not exist.
	Tables []uint32

	actions string
	// members has each table's row in pg_publication_rel, or 0 if there is none or it has a row filter or a column list.
	members   []uint32
	relations [][2]string
}

// Read looks a publication up by its name.
func Read(ctx context.Context, conn *server.Conn, name string) (s State, err error) {
	err = conn.QueryRow(ctx, `
		SELECT coalesce(p.oid, 0), coalesce(p.xmin::text::bigint, 0), coalesce(pubowner, 0),
			concat_ws(', ', CASE WHEN pubinsert THEN 'insert' END, CASE WHEN pubupdate THEN 'update' END, CASE WHEN pubdelete THEN 'delete' END,
				CASE WHEN pubtruncate THEN 'truncate' END, CASE WHEN NOT pubviaroot THEN 'by partition' END),
			ARRAY(SELECT coalesce(to_regclass(name)::oid, 0) FROM unnest($2::text[]) name),
			ARRAY(SELECT coalesce((SELECT oid FROM pg_publication_rel r WHERE prpubid = p.oid AND prrelid = to_regclass(name)
				AND to_jsonb(r)->>'prqual' IS NULL AND to_jsonb(r)->>'prattrs' IS NULL), 0) FROM unnest($2::text[]) name),
			to_jsonb(ARRAY(SELECT (SELECT jsonb_build_array(nspname, relname) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
				WHERE c.oid = to_regclass(name)) FROM unnest($2::text[]) name))
		FROM (SELECT) always LEFT JOIN pg_publication p ON pubname = $1`, name, conn.Config.TableNames()).
		Scan(&s.OID, &s.Row.Xmin, &s.Row.Owner, &s.actions, &s.Tables, &s.members, &s.relations)
	return s, err
}

// Drift returns the reason why changes may have gone unpublished, or nil. The plan's tables must be in the config's order.
func (s State) Drift(capture config.Capture, expected *position.Plan) error {
	switch {
	case s.OID == 0 || s.OID != expected.Publication:
		return relay.Gapf("publication %s was dropped or replaced, so changes went unpublished", expected.Slot)
	case s.actions != actions(capture):
		return relay.StickyGapf("publication %s was altered to publish %q instead of %q", expected.Slot, s.actions, actions(capture))
	case capture != config.Messages && s.Row.AlteredSince(expected.PublicationRow): // No option of a publication applies to messages.
		return relay.StickyGapf("publication %s was altered and put back, so changes may have gone unpublished", expected.Slot)
	}
	for i, table := range expected.Tables {
		switch {
		case s.Tables[i] == 0:
			return relay.Misconfigured.Wrap(fmt.Errorf("table %s was dropped or renamed; correct the source's config", table.Name))
		case s.Tables[i] != table.OID:
			return relay.Gapf("table %s was replaced by another of that name, whose changes went unpublished", table.Name)
		case table.Member == 0:
			return relay.Misconfigured.Wrap(fmt.Errorf("table %s is not in publication %s; run `relay init`", table.Name, expected.Slot))
		case s.members[i] != table.Member:
			return relay.Gapf("table %s left publication %s or was given a filter there, so changes went unpublished",
				table.Name, expected.Slot)
		}
	}
	return nil
}

// NeedsRepair reports whether an error is a gap or a misconfiguration, which no retry can end.
func NeedsRepair(err error) bool {
	return errors.Is(err, relay.ErrGap) || err != nil && relay.ResultOf(err).Outcome == relay.Misconfigured
}

// Sync is Adopt for a position whose new tables get no snapshot.
func Sync(ctx context.Context, conn *server.Conn, at *position.Position) error {
	return Adopt(ctx, conn, at, relay.Latest, false)
}

// Adopt gives a position the config's tables, in the config's order, and returns any Drift. With start Earliest, a table that is new
// to the position gets a snapshot. Set oldSlot if such a table may have been published after a transaction that is still open wrote to it.
func Adopt(ctx context.Context, conn *server.Conn, at *position.Position, start relay.Point, oldSlot bool) error {
	cfg := conn.Config
	found, err := Read(ctx, conn, at.Slot)
	if err != nil {
		return err
	}
	at.Publication = cmp.Or(at.Publication, found.OID)
	before := at.Tables
	hasNewTable := false
	at.Tables = make(position.Tables, len(cfg.Tables))
	for i, listed := range cfg.Tables {
		known := before.IndexOfOID(found.Tables[i])
		if known < 0 {
			known = slices.IndexFunc(before, func(table position.Table) bool { return table.Name == listed.Label() })
		}
		switch {
		case known >= 0:
			at.Tables[i] = before[known]
		case cfg.Capture == config.Outbox && len(before) > 0:
			return relay.Gapf("the checkpoint belongs to table %s, not to %s; %s", before[0].Name, listed.Label(), catalog.OldTableAdvice)
		default:
			pending := start == relay.Earliest && cfg.Capture == config.Changes
			at.Tables[i] = position.Table{OID: found.Tables[i], Member: found.members[i], Pending: pending}
			hasNewTable = true
		}
		at.Tables[i].Name = listed.Label()
		at.Tables[i].Relation = found.relations[i]
	}
	if err := found.Drift(cfg.Capture, &at.Plan); err != nil {
		return err
	}
	if err := rememberDefinitions(ctx, conn, at.Tables); err != nil {
		return err
	}
	at.PublicationRow = found.Row
	if cfg.Capture != config.Changes {
		return nil
	}
	if err := rememberColumns(ctx, conn, at.Tables); err != nil {
		return err
	}
	if at.Tables.FirstPending() < 0 {
		at.Scan = nil
		return nil
	}
	if at.Scan == nil {
		at.Scan = &position.Scan{Began: at.LSN}
	}
	if hasNewTable && oldSlot {
		at.Scan.NotBefore, err = conn.NewXID(ctx)
	}
	return err
}

// SlotStart returns the first position that a recorded slot can still give, or an error that NeedsRepair.
func SlotStart(ctx context.Context, conn *server.Conn, record server.SlotRecord) (position.Position, slot.State, error) {
	at := record.Position(conn.Config.Capture)
	found, err := conn.ReadableSlot(ctx, record.Slot)
	if err != nil {
		return at, found, err
	}
	if at.Capture != conn.Config.Capture {
		return at, found, relay.Gapf("slot %s was made for capture %s", record.Slot, at.Capture)
	}
	at.LSN = found.Confirmed
	at.Publication = cmp.Or(at.Publication, record.Plan.Publication)
	err = Sync(ctx, conn, &at)
	return at, found, err
}

// rememberDefinitions adds today's keys, types and outbox columns to the tables' histories.
func rememberDefinitions(ctx context.Context, conn *server.Conn, tables position.Tables) error {
	if len(tables) == 0 {
		return nil
	}
	var oids, types []uint32
	for _, table := range tables {
		oids = append(oids, table.OID)
	}
	catalog := conn.NewCatalog()
	definitions, err := catalog.Definitions(ctx, oids)
	if err != nil {
		return err
	}
	for _, today := range definitions {
		types = append(types, columns.Types(today)...)
	}
	slices.Sort(types)
	if _, err := catalog.Types(ctx, slices.Compact(types)); err != nil {
		return err
	}
	for i := range tables {
		today, exists := definitions[tables[i].OID]
		if !exists {
			continue
		}
		tables[i].Types = catalog.WithTypes(tables[i].Types, columns.Types(today))
		if conn.Config.Capture == config.Changes {
			tables[i].RememberPrimaryKey(today)
		}
	}
	if conn.Config.Capture != config.Outbox {
		return nil
	}
	table, err := conn.DescribeOutbox(ctx)
	if err == nil && table.OID() == tables[0].OID && table.MappingProblem() == "" {
		tables[0].RememberFields(table.Fields())
	}
	return err
}

// rememberColumns stores each table's key and excluded columns.
func rememberColumns(ctx context.Context, conn *server.Conn, tables position.Tables) error {
	if err := refuseOverlap(ctx, conn); err != nil {
		return err
	}
	catalog := conn.NewCatalog()
	for i, listed := range conn.Config.Tables {
		stored := &tables[i]
		if stored.Key != nil && !listed.LimitsColumns() {
			stored.Excluded = nil
			stored.KeyNumbers = nil
			continue
		}
		today, err := catalog.Table(ctx, listed.Name.SQL())
		if err != nil {
			return err
		}
		if stored.Key == nil {
			stored.Key = today.Key
			_, err = columns.Check(listed, today)
		}
		if err := errors.Join(err, columns.RememberExcluded(listed, today, stored)); err != nil {
			return err
		}
		columns.RememberKey(listed, today, stored, stored.Key)
	}
	return nil
}

// refuseOverlap refuses two listed tables that share rows, if that would send a column which the config hides for one of them.
func refuseOverlap(ctx context.Context, conn *server.Conn) error {
	cfg := conn.Config
	if len(cfg.Tables) < 2 || !cfg.HidesColumns() {
		return nil
	}
	limited := make([]bool, len(cfg.Tables))
	for i, table := range cfg.Tables {
		limited[i] = table.LimitsColumns()
	}
	overlaps, err := pgquery.Structs[struct{ Part, Whole int }](ctx, conn.Session, `
		WITH listed AS (
			SELECT to_regclass(name) AS id, limited, n::int - 1 AS n FROM unnest($1::text[], $2::bool[]) WITH ORDINALITY t (name, limited, n))
		SELECT part.n, whole.n FROM listed part, LATERAL (SELECT part.id UNION SELECT relid FROM pg_partition_ancestors(part.id)) above (id)
		JOIN listed whole ON whole.id = above.id WHERE part.n <> whole.n AND (part.limited OR whole.limited) LIMIT 1`,
		cfg.TableNames(), limited)
	if err != nil || len(overlaps) == 0 {
		return err
	}
	return relay.Misconfigured.Wrap(fmt.Errorf("the rows of table %s are also those of %s, "+
		"so include_columns and exclude_columns would not hold for them; list only one of the two in tables",
		cfg.Tables[overlaps[0].Part].Label(), cfg.Tables[overlaps[0].Whole].Label()))
}
