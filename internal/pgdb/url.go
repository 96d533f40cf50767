package pgdb

import (
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/relay/relay"
)

// ParseURL reads a connection string in any form that docs/connecting.md lists. The error never quotes a password.
func ParseURL(url string) (*Config, error) {
	if url == "" {
		return nil, &relay.ConfigError{Key: "url", Problem: "required; give one like " + urlForm}
	}
	return build(url)
}

// build reads the service file, the password file and the TLS files.
func build(url string) (*Config, error) {
	p, err := readParameters(url)
	var config *pgx.ConnConfig
	if err == nil {
		config, err = p.connConfig()
	}
	if err != nil {
		return nil, &relay.ConfigError{Key: "url", Problem: err.Error()}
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
	if err != nil {
		refusal, ok := errors.AsType[*pgconn.ParseConfigError](err)
		if !ok {
			return nil, errUnreadable
		}
		refusal.ConnString = ""
		return nil, fmt.Errorf("cannot be used: %s; check its parameters and the certificate files they name", strings.TrimPrefix(refusal.Error(), "cannot parse ``: "))
	}
	config.DefaultQueryExecMode = pgx.QueryExecModeExec
	config.RuntimeParams = p.startupParameters()
	if config.ConnectTimeout == 0 {
		config.ConnectTimeout = connectTimeout
	}
	if wantsWritable(config) {
		config.ValidateConnect = requireWritable
	}
	p.applyNetwork(config, addresses)
	return config, p.applyTLS(config)
}
