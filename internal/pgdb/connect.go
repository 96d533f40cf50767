package pgdb

import (
	"context"
	"errors"
	"maps"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/relay/relay/internal/access"
)

// Connect makes a connection that does not reconnect. Every connection to Postgres is opened here, also one for replication.
func Connect(ctx context.Context, config *Config) (*pgx.Conn, error) {
	attempt, err := config.attempt()
	if err == nil {
		err = config.logIn(ctx, attempt)
	}
	if err != nil {
		return nil, err
	}
	// ConnectTimeout applies to each address, but not to looking them up.
	connecting, cancel := context.WithTimeout(ctx, config.ConnectTimeout*time.Duration(2+len(config.Fallbacks)))
	defer cancel()
	conn, err := connectToPrimary(connecting, attempt)
	if err != nil {
		return nil, config.classifyLogin(describeConnectError(attempt, err))
	}
	return conn, nil
}

// attempt returns the settings for one connection, which the caller may change. It reads the password file and the TLS files again.
func (c *Config) attempt() (*pgx.ConnConfig, error) {
	current, err := ParseURL(c.url)
	if err != nil {
		return nil, err
	}
	attempt := current.ConnConfig
	stream := &prefixingStream{}
	attempt.BuildFrontend = stream.frontend
	attempt.AfterConnect = func(ctx context.Context, conn *pgconn.PgConn) error { return c.setUpSession(ctx, conn, stream) }
	attempt.RuntimeParams = maps.Clone(c.RuntimeParams)
	attempt.DefaultQueryExecMode = c.DefaultQueryExecMode
	// A request of up to 16 KiB is then one TLS record, which the server reads whole.
	for _, address := range addressesOf(attempt) {
		if address.TLSConfig != nil {
			address.TLSConfig.DynamicRecordSizingDisabled = true
		}
	}
	return attempt, nil
}

// readOnlyAdvice says how to make a read-only primary writable.
const readOnlyAdvice = "default_transaction_read_only is on, as managed services set it when the disk is nearly full; " +
	"turn it off for the server and the database. " +
	"Until then `relay status` works, and `relay teardown` and `relay checkpoint drop` can drop a replication slot"

var (
	// ErrReadOnly is for a primary that refuses writes.
	ErrReadOnly = errors.New("the server is read-only: " + readOnlyAdvice)

	errStandby = errors.New("the server is a standby; name the primary in the source's url, or list every host there")
)

// accessLevel says whether a connection may write, and if not, why.
type accessLevel int

const (
	writable accessLevel = iota
	standby
	// readOnlyServer is for default_transaction_read_only on the server or the database. relay obeys that,
	// since it is how a full disk is protected, and a former primary after a switchover.
	readOnlyServer
	// readOnlyRole is for that setting on relay's role alone. relay turns it off for its own connections.
	readOnlyRole
)

const readOnlyRoleSQL = `SET LOCAL search_path = pg_catalog;
	SELECT source IN ('user', 'database user') AND NOT EXISTS (
		SELECT FROM pg_db_role_setting, unnest(setconfig) entry
		WHERE setrole = 0 AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
			AND entry ~* '^default_transaction_read_only=(on|t|y|1)')
	FROM pg_settings WHERE name = 'default_transaction_read_only'`

func readAccess(ctx context.Context, conn *pgconn.PgConn) (accessLevel, error) {
	row, err := askServer(ctx, conn, "SELECT pg_catalog.pg_is_in_recovery(), pg_catalog.current_setting('transaction_read_only')", 2)
	switch {
	case err != nil:
		return 0, err
	case row[0] == "t":
		return standby, nil
	case row[1] != "on":
		return writable, nil
	}
	row, err = askServer(ctx, conn, readOnlyRoleSQL, 1)
	if err == nil && row[0] == "t" {
		return readOnlyRole, nil
	}
	return readOnlyServer, err
}

// requireWritable tells a standby from a primary that is only set to be read-only.
func requireWritable(ctx context.Context, conn *pgconn.PgConn) error {
	found, err := readAccess(ctx, conn)
	switch {
	case err != nil:
		return err
	case found == standby:
		return errStandby
	case found == readOnlyServer:
		return ErrReadOnly
	}
	return nil
}

// connectToPrimary tries every host for a writable server before it accepts a read-only primary.
func connectToPrimary(ctx context.Context, config *pgx.ConnConfig) (*pgx.Conn, error) {
	conn, err := connectPastTimeouts(ctx, config)
	if !errors.Is(err, ErrReadOnly) || !access.AcceptsReadOnly(ctx) {
		return conn, err
	}
	config = config.Copy()
	config.ValidateConnect = pgconn.ValidateConnectTargetSessionAttrsPrimary
	return connectPastTimeouts(ctx, config)
}

// connectPastTimeouts connects again if a very short default timeout ended the session before relay could turn that timeout off.
func connectPastTimeouts(ctx context.Context, config *pgx.ConnConfig) (conn *pgx.Conn, err error) {
	const tries, transactionTimeout, idleSessionTimeout = 5, "25P04", "57P05"
	for range tries {
		conn, err = pgx.ConnectConfig(ctx, config)
		if code := Code(err); !IsSlow(err) && code != transactionTimeout && code != idleSessionTimeout {
			break
		}
	}
	return conn, err
}
