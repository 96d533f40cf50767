package pgdb

import (
	"context"
	"maps"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// Config says which server to connect to, and how. ParseURL makes it.
type Config struct {
	// ConnConfig is the url as it was first read. Connect takes only RuntimeParams and DefaultQueryExecMode from it.
	*pgx.ConnConfig

	url        string
	searchPath searchPath
	// senderTimeout is wal_sender_timeout, for a replication connection.
	senderTimeout time.Duration
	login         Login
	// iam is nil unless the password is an RDS token.
	iam *iamLogin
}

// Copy returns a Config that can be changed without changing c.
func (c *Config) Copy() *Config {
	copied := *c
	copied.ConnConfig = c.ConnConfig.Copy()
	return &copied
}

// Replicating returns a Config for the replication protocol. The server drops such a connection
// after hearing nothing for the timeout, or never if that is 0.
func (c *Config) Replicating(timeout time.Duration) *Config {
	copied := c.Copy()
	copied.RuntimeParams["replication"], copied.senderTimeout = "database", timeout
	return copied
}

func (c *Config) replicates() bool { return c.RuntimeParams["replication"] != "" }

// Connect makes a connection that does not heal itself. Every connection to Postgres is opened here, also one for replication.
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
	current, err := build(c.url)
	if err != nil {
		return nil, err
	}
	attempt, stream := current.ConnConfig, &prefixingStream{}
	attempt.BuildFrontend = stream.frontend
	attempt.AfterConnect = func(ctx context.Context, conn *pgconn.PgConn) error { return c.setUpSession(ctx, conn, stream) }
	attempt.RuntimeParams, attempt.DefaultQueryExecMode = maps.Clone(c.RuntimeParams), c.DefaultQueryExecMode
	// A request of up to 16 KiB is then one TLS record, which the server reads whole.
	for _, address := range append(attempt.Fallbacks, &pgconn.FallbackConfig{TLSConfig: attempt.TLSConfig}) {
		if address.TLSConfig != nil {
			address.TLSConfig.DynamicRecordSizingDisabled = true
		}
	}
	return attempt, nil
}
