package columns

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
)

// PagedTable is a table with the key by which a snapshot pages through it.
type PagedTable struct {
	// Table is the table as it is today. Its Key is the paging key, which has no hidden column if the table has such a key.
	Table changes.Table

	listed config.Table
	stored position.Table
}

// Paged chooses a table's paging key.
func Paged(listed config.Table, today changes.Table, stored position.Table) PagedTable {
	hidden := Hidden(listed, today, stored)
	switch {
	case today.Keyless():
		today = today.ByLocation()
	case !slices.ContainsFunc(today.Key, hidden):
	case len(today.Primary) > 0 && !slices.ContainsFunc(today.Primary, hidden):
		today.SetKey(today.Primary)
	default:
		today.Order += position.HiddenOrder
	}
	return PagedTable{Table: today, listed: listed, stored: stored}
}

// KeyIsHidden reports whether the paging key has a hidden column, so that its values must not be stored.
func (p PagedTable) KeyIsHidden() bool { return strings.HasSuffix(p.Table.Order, position.HiddenOrder) }

// Read reads a chunk, whose rows have the same key as the table's changes.
func (p PagedTable) Read(ctx context.Context, scanner *changes.Scanner, selected changes.Range) (changes.Chunk, error) {
	table := p.Table
	hidden := Hidden(p.listed, table, p.stored)
	chunk, err := scanner.Read(ctx, table, hidden, selected)
	if pgdb.Code(err) == "42501" {
		if missing, _ := p.MissingSelect(ctx, scanner.Catalog); missing != "" { // Otherwise the server's error stands.
			err = relay.Misconfigured.Wrap(errors.New(missing))
		}
	}
	if err != nil {
		return chunk, err
	}
	layout := chunk.Layout
	key := SentKey(layout.Columns, hidden, table.Identity, p.stored.Key, table.Primary)
	if key == nil && !table.Keyless() {
		return chunk, relay.Misconfigured.Wrap(fmt.Errorf("every key of table %s has a column that the config keeps from being sent; "+
			"give it a primary key without one, or correct include_columns or exclude_columns", table.Name))
	}
	Mark(layout.Columns, key, func(column string) bool {
		return hidden(column) || table.IsByLocation() && slices.Contains(table.Key, column)
	})
	layout.Table = p.stored.Name
	layout.Relation = p.stored.Relation
	layout.KeyOrder = key
	layout.Keyless = key == nil
	return chunk, nil
}

// MissingSelect says which of the columns that Read needs the user may not select, and how to grant them. It returns "" if there are none.
func (p PagedTable) MissingSelect(ctx context.Context, catalog *changes.Catalog) (string, error) {
	table := p.Table
	hidden := Hidden(p.listed, table, p.stored)
	var needed []string
	for _, column := range table.Columns {
		if !hidden(column.Name) || slices.Contains(table.Key, column.Name) {
			needed = append(needed, column.Name)
		}
	}
	var user, denied string
	var hasSome bool
	err := pgquery.Session{DB: catalog.DB, Timeout: catalog.Timeout}.QueryRow(ctx, `
		SELECT quote_ident(current_user), has_any_column_privilege($1::oid, 'SELECT'), coalesce(string_agg(quote_ident(name), ', '), '')
		FROM unnest($2::text[]) name WHERE NOT has_column_privilege($1::oid, name, 'SELECT')`, table.OID, needed).
		Scan(&user, &hasSome, &denied)
	if err != nil || denied == "" {
		return "", err
	}
	if !hasSome && !p.listed.LimitsColumns() {
		return fmt.Sprintf("user %[1]s lacks SELECT on %[2]s, which a snapshot needs; run GRANT SELECT ON %[2]s TO %[1]s",
			user, table.Name), nil
	}
	return fmt.Sprintf("user %[1]s lacks SELECT on columns of %[2]s that a snapshot reads; run GRANT SELECT (%[3]s) ON %[2]s TO %[1]s",
		user, table.Name, denied), nil
}
