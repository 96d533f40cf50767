package pgdb

import (
	"context"
	"strconv"
)

// Prepared returns the name under which EXECUTE runs the statement. It is for the work that Do runs, and only
// where no pooler is in between. Its first call for a statement on a connection costs a round trip.
//
// It sends PREPARE as one message. The protocol's Parse message would keep its locks until a Sync arrives.
func (db *DB) Prepared(ctx context.Context, sql string) (string, error) {
	if name, found := db.prepared[sql]; found {
		return name, nil
	}
	name := "relay_" + strconv.Itoa(len(db.prepared))
	if err := db.conn.PgConn().Exec(ctx, "PREPARE "+name+" AS "+sql).Close(); err != nil {
		return "", err
	}
	db.prepared[sql] = name
	return name, nil
}
