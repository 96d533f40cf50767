package wal

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// label is the table's name as the config gives it, without quotes.
func (t Table) label() string { return strings.Join(t.Name, ".") }

// store checks the config against a table that is new to the route.
func (t Table) store(table changes.Table) (storedTable, error) {
	stored := storedTable{Key: table.Key}
	faults := []error{table.Refusal()}
	for _, column := range t.Include {
		if slices.Contains(table.Unsent, column) {
			return stored, relay.Misconfigured.Wrap(fmt.Errorf("%s; take it out of include_columns", unsentColumn(table, column)))
		}
		if table.Number(column) == 0 {
			faults = append(faults, relay.Misconfigured.Wrap(fmt.Errorf("table %s has no column %q; correct include_columns", table.Name, column)))
		}
	}
	faults = append(faults, t.exclude(table, &stored))
	return stored, errors.Join(faults...)
}

// publicationRow identifies a version of a publication's row in pg_publication. Each ALTER PUBLICATION that sets an option,
// the name or the owner gives the row a new xmin. VACUUM FREEZE, VACUUM FULL and a failover keep it.
type publicationRow struct {
	Xmin  uint32 `json:"xmin"`
	Owner uint32 `json:"owner"`
}

// alteredSince reports whether the row was changed, and a new owner does not explain that.
func (p publicationRow) alteredSince(before publicationRow) bool {
	return p.Owner == before.Owner && p.Xmin != before.Xmin
}

// publication is a route's, as the catalog has it now.
type publication struct {
	oid     uint32
	row     publicationRow
	actions string
	// For each of the source's tables, its OID and that of its plain membership, or 0.
	tables, members []uint32
	relations       [][2]string
}

func (s *Source) readPublication(ctx context.Context, db *pgdb.DB, name string) (found publication, err error) {
	names := make([]string, len(s.Tables))
	for i, table := range s.Tables {
		names[i] = table.Name.SQL()
	}
	err = db.Do(ctx, s.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, `
			SELECT coalesce(p.oid, 0), coalesce(p.xmin::text::bigint, 0), coalesce(pubowner, 0),
				concat_ws(', ', CASE WHEN pubinsert THEN 'insert' END, CASE WHEN pubupdate THEN 'update' END,
					CASE WHEN pubdelete THEN 'delete' END, CASE WHEN pubtruncate THEN 'truncate' END, CASE WHEN NOT pubviaroot THEN 'by partition' END),
				ARRAY(SELECT coalesce(to_regclass(name)::oid, 0) FROM unnest($2::text[]) name),
				ARRAY(SELECT coalesce((SELECT oid FROM pg_publication_rel r WHERE prpubid = p.oid AND prrelid = to_regclass(name)
					AND to_jsonb(r)->>'prqual' IS NULL AND to_jsonb(r)->>'prattrs' IS NULL), 0) FROM unnest($2::text[]) name),
				to_jsonb(ARRAY(SELECT (SELECT jsonb_build_array(nspname, relname) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
					WHERE c.oid = to_regclass(name)) FROM unnest($2::text[]) name))
			FROM (SELECT) always LEFT JOIN pg_publication p ON pubname = $1`, name, names).
			Scan(&found.oid, &found.row.Xmin, &found.row.Owner, &found.actions, &found.tables, &found.members, &found.relations)
	})
	return found, err
}

// publicationDrift returns the reason why changes may have gone unpublished, if
// there is one. The plan's tables must be in the source's order.
func (s *Source) publicationDrift(expected *plan, found publication) error {
	switch {
	case found.oid == 0 || found.oid != expected.Publication:
		return relay.Gapf("publication %s was dropped or replaced, so changes went unpublished", expected.Slot)
	case found.actions != s.publishes():
		return relay.StickyGapf("publication %s was altered to publish %q instead of %q", expected.Slot, found.actions, s.publishes())
	case s.Capture != Messages && found.row.alteredSince(expected.PublicationRow): // No option of a publication applies to messages.
		return relay.StickyGapf("publication %s was altered and put back, so changes may have gone unpublished", expected.Slot)
	}
	for i, table := range expected.Tables {
		switch {
		case found.tables[i] == 0:
			return relay.Misconfigured.Wrap(fmt.Errorf("table %s was dropped or renamed; correct the source's config", table.Name))
		case found.tables[i] != table.OID:
			return relay.Gapf("table %s was replaced by another of that name, whose changes went unpublished", table.Name)
		case table.Member == 0:
			return relay.Misconfigured.Wrap(fmt.Errorf("table %s is not in publication %s; run `relay init`", table.Name, expected.Slot))
		case found.members[i] != table.Member:
			return relay.Gapf("table %s left publication %s or was given a filter there, so changes went unpublished", table.Name, expected.Slot)
		}
	}
	return nil
}

// adoptTables brings a position's tables into line with the config, and into its
// order. With oldSlot, a transaction that is open now may have written unpublished.
func (s *Source) adoptTables(ctx context.Context, db *pgdb.DB, at *position, start relay.Point, oldSlot bool) error {
	found, err := s.readPublication(ctx, db, at.Slot)
	if err != nil {
		return err
	}
	if at.Publication == 0 {
		at.Publication = found.oid
	}
	before, joined := at.Tables, false
	at.Tables = make([]storedTable, len(s.Tables))
	for i, listed := range s.Tables {
		known := slices.IndexFunc(before, func(table storedTable) bool { return table.OID == found.tables[i] })
		if known < 0 {
			known = slices.IndexFunc(before, func(table storedTable) bool { return table.Name == listed.label() })
		}
		switch {
		case known >= 0:
			at.Tables[i] = before[known]
		case s.Capture == Outbox && len(before) > 0:
			return relay.Gapf("the checkpoint belongs to table %s, not to %s; %s", before[0].Name, listed.label(), outbox.OldTableAdvice)
		default:
			at.Tables[i], joined = storedTable{OID: found.tables[i], Member: found.members[i], Pending: start == relay.Earliest && s.Capture == Changes}, true
		}
		at.Tables[i].Name, at.Tables[i].Relation = listed.label(), found.relations[i]
	}
	if err := s.publicationDrift(&at.plan, found); err != nil {
		return err
	}
	if err := s.rememberDefinitions(ctx, db, at.Tables); err != nil {
		return err
	}
	if at.PublicationRow = found.row; s.Capture != Changes {
		return nil
	}
	if err := s.resolveColumns(ctx, db, at.Tables); err != nil {
		return err
	}
	if at.firstPending() < 0 {
		at.Scan = nil
		return nil
	}
	if at.Scan == nil {
		at.Scan = &scan{Began: at.LSN}
	}
	if !joined || !oldSlot {
		return nil
	}
	return s.awaitOpenTransactions(ctx, db, at.Scan)
}

// awaitOpenTransactions makes a scan wait for those that are open now.
func (s *Source) awaitOpenTransactions(ctx context.Context, db *pgdb.DB, progress *scan) error {
	return db.Do(ctx, s.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, "SELECT pg_current_xact_id()::text::bigint").Scan(&progress.NotBefore)
	})
}

func (s *Source) resolveColumns(ctx context.Context, db *pgdb.DB, tables []storedTable) error {
	if err := s.refuseOverlap(ctx, db); err != nil {
		return err
	}
	catalog := &changes.Catalog{DB: db, Timeout: s.Timeout}
	for i, listed := range s.Tables {
		stored := &tables[i]
		if stored.Key != nil && !listed.limitsColumns() {
			stored.Excluded, stored.KeyNumbers = nil, nil
			continue
		}
		table, err := catalog.Table(ctx, listed.Name.SQL())
		if err != nil {
			return err
		}
		if stored.Key == nil {
			var checked storedTable
			checked, err = listed.store(table)
			stored.Key = checked.Key
		}
		if err := errors.Join(err, listed.exclude(table, stored)); err != nil {
			return err
		}
		listed.rememberKey(table, stored, stored.Key)
	}
	return nil
}
