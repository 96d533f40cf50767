package wal

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/source/postgres/internal/changes"
)

// missingSelect says which of the columns that a snapshot reads the user may not select, and how to grant them.
// It returns "" if there are none. The table is one that pagedBy has returned.
func (t Table) missingSelect(ctx context.Context, catalog *changes.Catalog, table changes.Table, stored storedTable) (string, error) {
	hides := t.hides(table, stored)
	var read []string
	for _, column := range table.Columns {
		if !hides(column.Name) || slices.Contains(table.Key, column.Name) {
			read = append(read, column.Name)
		}
	}
	var user, denied string
	var hasSome bool
	err := catalog.DB.Do(ctx, catalog.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, `
			SELECT quote_ident(current_user), has_any_column_privilege($1::oid, 'SELECT'), coalesce(string_agg(quote_ident(name), ', '), '')
			FROM unnest($2::text[]) name WHERE NOT has_column_privilege($1::oid, name, 'SELECT')`, table.OID, read).Scan(&user, &hasSome, &denied)
	})
	switch {
	case err != nil || denied == "":
		return "", err
	case !hasSome && !t.limitsColumns():
		return fmt.Sprintf("user %[1]s lacks SELECT on %[2]s, which a snapshot needs; run GRANT SELECT ON %[2]s TO %[1]s", user, table.Name), nil
	}
	return fmt.Sprintf("user %[1]s lacks SELECT on columns of %[2]s that a snapshot reads; run GRANT SELECT (%[3]s) ON %[2]s TO %[1]s", user, table.Name, denied), nil
}
