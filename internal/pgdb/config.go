package pgdb

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/relay/relay"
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
	copied.RuntimeParams["replication"] = "database"
	copied.senderTimeout = timeout
	return copied
}

func (c *Config) replicates() bool { return c.RuntimeParams["replication"] != "" }

// ParseURL reads a connection string in any form that docs/reference/connecting.md lists, and the service, password and TLS files
// that the string names. The error never quotes a password.
func ParseURL(url string) (*Config, error) {
	if url == "" {
		return nil, &relay.ConfigError{Key: "url", Problem: "required; give one like " + urlForm}
	}
	p, err := readParameters(url)
	var config *pgx.ConnConfig
	if err == nil {
		config, err = p.connConfig()
	}
	if err != nil {
		return nil, &relay.ConfigError{Key: "url", Problem: err.Error(), MissingFile: errors.Is(err, fs.ErrNotExist)}
	}
	return &Config{ConnConfig: config, url: url, searchPath: p.searchPath}, nil
}

var keywordEscapes = strings.NewReplacer(`\`, `\\`, `'`, `\'`)

// connConfig gives pgx the parameters that it knows, and applies the others.
func (p *parameters) connConfig() (*pgx.ConnConfig, error) {
	addresses, err := p.arrangeHosts()
	if err != nil {
		return nil, err
	}
	var keywords strings.Builder
	for name, value := range p.values {
		if libpq[name].pgx {
			fmt.Fprintf(&keywords, "%s='%s' ", name, keywordEscapes.Replace(value))
		}
	}
	config, err := pgx.ParseConfig(keywords.String())
	if fileErr, ok := errors.AsType[*fs.PathError](err); ok {
		return nil, fmt.Errorf("cannot be used: %w; check the certificate files that its parameters name", fileErr)
	}
	if err != nil {
		parseError, ok := errors.AsType[*pgconn.ParseConfigError](err)
		if !ok {
			return nil, errUnreadable
		}
		parseError.ConnString = ""
		reason := strings.TrimPrefix(parseError.Error(), "cannot parse ``: ")
		return nil, fmt.Errorf("cannot be used: %s; check its parameters and the certificate files they name", reason)
	}
	config.DefaultQueryExecMode = pgx.QueryExecModeExec
	config.RuntimeParams = p.startupParameters()
	if config.ConnectTimeout == 0 {
		config.ConnectTimeout = connectTimeout
	}
	if wanted := p.values["target_session_attrs"]; wanted == "" || wanted == "any" || wanted == "read-write" {
		config.ValidateConnect = requireWritable
	}
	p.applyNetwork(config, addresses)
	return config, p.applyTLS(config)
}

// addressesOf lists each host and port that pgx would try, once for each TLS mode.
func addressesOf(config *pgx.ConnConfig) []*pgconn.FallbackConfig {
	return append([]*pgconn.FallbackConfig{{Host: config.Host, Port: config.Port, TLSConfig: config.TLSConfig}}, config.Fallbacks...)
}
