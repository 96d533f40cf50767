package pgdb

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// RouteNameSQL is an expression for the name by which commands know the route that is stored under a key.
// The two differ after a rename, so advice must use this. A key that is a column must have its table's name.
func RouteNameSQL(key string) string {
	return `coalesce((SELECT (named.notes->>'identity')::jsonb->>'name' FROM relay.routes named WHERE named.route = ` + key + `), ` + key + `)`
}

// RouteName reads RouteNameSQL. It returns the placeholder ROUTE if the database does not answer.
func (db *DB) RouteName(ctx context.Context, timeout time.Duration, key string) (name string) {
	err := db.Do(ctx, timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, "SELECT "+RouteNameSQL("$1::text"), key).Scan(&name)
	})
	if err != nil {
		return "ROUTE"
	}
	return name
}
