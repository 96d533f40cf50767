package wal

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
)

// tableHistory is what a checkpoint keeps of a table, because the catalog may have lost it by the time that a change is read.
// Copies of a plan share its slices and maps, so they are replaced and never changed in place.
type tableHistory struct {
	// Keys has the primary key at the position, and then the later ones that relay has seen.
	Keys  []primaryKey        `json:"keys,omitempty"`
	Types changes.StoredTypes `json:"types,omitempty"`
	// Fields has, by outbox.Field.Key, the columns of an outbox that the route has read that field from, latest first.
	Fields map[string][]changes.KnownColumn `json:"fields,omitempty"`
}

// rememberDefinitions adds today's keys, types and outbox columns to the tables' histories.
func (s *Source) rememberDefinitions(ctx context.Context, db *pgdb.DB, tables []storedTable) error {
	if len(tables) == 0 {
		return nil
	}
	catalog, oids := &changes.Catalog{DB: db, Timeout: s.Timeout}, make([]uint32, len(tables))
	for i, table := range tables {
		oids[i] = table.OID
	}
	definitions, err := catalog.Definitions(ctx, oids)
	if err != nil {
		return err
	}
	var types []uint32
	for _, today := range definitions {
		types = append(types, typesOf(today)...)
	}
	if _, err := catalog.Types(ctx, slices.Compact(slices.Sorted(slices.Values(types)))); err != nil {
		return err
	}
	for i := range tables {
		if today, exists := definitions[tables[i].OID]; exists {
			if tables[i].Types = catalog.WithTypes(tables[i].Types, typesOf(today)); s.Capture == Changes {
				tables[i].rememberPrimaryKey(today)
			}
		}
	}
	if s.Capture != Outbox {
		return nil
	}
	table, err := outbox.Describe(ctx, db, s.spec(), s.Timeout)
	if err == nil && table.OID() == tables[0].OID && table.MappingFlaw() == "" {
		tables[0].rememberFields(table)
	}
	return err
}

// keepHistory gives the plan of a reset the histories that the route's checkpoint has, since the slot may keep its older changes.
func (s *Source) keepHistory(ctx context.Context, db *pgdb.DB, route, database string, present plan) error {
	var text string
	err := db.Do(ctx, s.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, "SELECT coalesce((SELECT position::text FROM relay.routes WHERE route = $1), '')", route).Scan(&text)
	})
	earlier, _ := parsePosition(relay.Position(text)) // One that cannot be read has no tables.
	if err != nil || earlier.Database != database {
		return err
	}
	for _, table := range earlier.Tables {
		if at := slices.IndexFunc(present.Tables, func(other storedTable) bool { return other.OID == table.OID }); at >= 0 {
			present.Tables[at].tableHistory = table.tableHistory
		}
	}
	return nil
}

func typesOf(table changes.Definition) (oids []uint32) {
	for _, attribute := range table.Attributes {
		if !attribute.Dropped {
			oids = append(oids, attribute.Type)
		}
	}
	return oids
}

// pastTable is a listed table as a Relation message describes it.
type pastTable struct {
	columns []rowchange.Column
	// today has no attributes if the table has been dropped.
	today changes.Definition
}

// readPastTable resolves the types of a relation's columns, and stores them with the table.
func (r *reader) readPastTable(ctx context.Context, relation *pgoutput.Relation, stored *storedTable) (table pastTable, err error) {
	definitions, err := r.catalog.Definitions(ctx, []uint32{relation.ID})
	if err != nil {
		return table, err
	}
	table.today = definitions[relation.ID]
	oids := make([]uint32, len(relation.Columns))
	for i, column := range relation.Columns {
		oids[i] = column.Type
	}
	present := typesOf(table.today)
	types, err := r.catalog.PastTypes(ctx, slices.Concat(oids, present), stored.Types, r.typeNames)
	if err != nil {
		return table, err
	}
	for i, column := range relation.Columns {
		table.columns = append(table.columns, rowchange.Column{Name: column.Name, Type: types[i], Key: column.Identity && !relation.FullIdentity})
	}
	if r.caughtUp && slices.Equal(oids, present) {
		stored.Types = nil // No change that is yet to be read has another type.
	}
	stored.Types, r.planText = r.catalog.WithTypes(stored.Types, slices.Concat(oids, present)), ""
	return table, nil
}
