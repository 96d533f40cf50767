package pgdb

import (
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/relay/relay"
)

// ParseURL reads a connection URL or keyword string. The error never quotes it.
func ParseURL(url string) (*Config, error) {
	config, err := build(url)
	if err != nil {
		return nil, err
	}
	return &Config{ConnConfig: config, url: url}, nil
}

// build reads the password file and the TLS files.
func build(url string) (*pgx.ConnConfig, error) {
	if url == "" {
		return nil, &relay.ConfigError{Key: "url", Problem: "required; give one like postgres://user:password@host:5432/database"}
	}
	config, err := pgx.ParseConfig(url)
	if err != nil || hasStrayAt(url) || hasLoginInHost(config) {
		return nil, &relay.ConfigError{Key: "url", Problem: "cannot be read; write it as postgres://user:password@host:5432/database, " +
			"percent-encode any punctuation in the password and any other @, and check its options and the certificate files they name"}
	}
	config.DefaultQueryExecMode = pgx.QueryExecModeExec
	config.RuntimeParams["client_encoding"] = "UTF8"
	config.RuntimeParams["standard_conforming_strings"] = "on"
	if config.RuntimeParams["application_name"] == "" {
		config.RuntimeParams["application_name"] = "relay"
	}
	if config.ConnectTimeout == 0 {
		config.ConnectTimeout = connectTimeout
	}
	if wantsWritable(config) {
		config.ValidateConnect = requireWritable
	}
	return config, nil
}

// optionsWithAt are those whose values often have an @ of their own.
var optionsWithAt = []string{"user", "password", "sslpassword", "host", "dbname", "application_name"}

// hasStrayAt reports a URL whose password may not end where libpq's rules end it: at the first @, unless
// a / comes before that. Its pieces would be taken for a host, a port or a database, which errors show.
func hasStrayAt(url string) bool {
	scheme, rest, _ := strings.Cut(url, "://")
	if scheme != "postgres" && scheme != "postgresql" {
		return false
	}
	if login, after, found := strings.Cut(rest, "@"); found && !strings.Contains(login, "/") {
		// With no path, even an @ in an option ends the login, as in postgres://host?password=p@ss.
		if _, options, _ := strings.Cut(login, "?"); strings.Contains(options, "password=") {
			return true
		}
		rest = after
	}
	address, options, _ := strings.Cut(rest, "?")
	return strings.Contains(address, "@") || slices.ContainsFunc(strings.Split(options, "&"), func(option string) bool {
		key, _, _ := strings.Cut(option, "=")
		return strings.Contains(option, "@") && !slices.Contains(optionsWithAt, key)
	})
}

// hasLoginInHost reports a host that is a piece of a password or of the options. A socket's path may hold anything.
func hasLoginInHost(config *pgx.ConnConfig) bool {
	isOdd := func(host string) bool {
		network, _ := pgconn.NetworkAddress(host, 0)
		return network != "unix" && strings.ContainsAny(host, "@&=")
	}
	return isOdd(config.Host) || slices.ContainsFunc(config.Fallbacks, func(other *pgconn.FallbackConfig) bool { return isOdd(other.Host) })
}
