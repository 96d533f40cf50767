package pgdb

import (
	"context"
	"errors"
	"reflect"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// readOnlyAdvice says how to make a read-only primary writable.
const readOnlyAdvice = "default_transaction_read_only is on, as managed services set it when the disk is nearly full; " +
	"turn it off for the server, database or role. Until then `relay status` works, and `relay teardown` and `relay checkpoint drop` can drop a replication slot"

var (
	// ErrReadOnly is for a primary that refuses writes.
	ErrReadOnly = errors.New("the server is read-only: " + readOnlyAdvice)

	errStandby = errors.New("the server is a standby; name the primary in the source's url, or list every host there")
)

// wantsWritable reports whether a URL has no target_session_attrs, or has read-write.
func wantsWritable(config *pgx.ConnConfig) bool {
	return config.ValidateConnect == nil ||
		reflect.ValueOf(config.ValidateConnect).Pointer() == reflect.ValueOf(pgconn.ValidateConnectTargetSessionAttrsReadWrite).Pointer()
}

// requireWritable tells a standby from a primary that is only set to be read-only.
func requireWritable(ctx context.Context, conn *pgconn.PgConn) error {
	results, err := conn.Exec(ctx, "SELECT pg_is_in_recovery(), current_setting('transaction_read_only')").ReadAll()
	switch {
	case err != nil:
		return err
	case len(results) != 1 || len(results[0].Rows) != 1 || len(results[0].Rows[0]) != 2:
		return errors.New("the server did not say whether it is a primary")
	case string(results[0].Rows[0][0]) == "t":
		return errStandby
	case string(results[0].Rows[0][1]) == "on":
		return ErrReadOnly
	}
	return nil
}

// connectToPrimary tries every host for a writable server before it accepts a read-only primary.
func connectToPrimary(ctx context.Context, config *pgx.ConnConfig) (*pgx.Conn, error) {
	conn, err := pgx.ConnectConfig(ctx, config)
	if !errors.Is(err, ErrReadOnly) || ctx.Value(acceptReadOnlyKey{}) == nil {
		return conn, err
	}
	config = config.Copy()
	config.ValidateConnect = pgconn.ValidateConnectTargetSessionAttrsPrimary
	return pgx.ConnectConfig(ctx, config)
}
