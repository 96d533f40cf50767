package pgdb

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/relay/relay"
)

// setting is a server setting that relay depends on.
type setting struct {
	name string
	// value is written as pg_settings shows it.
	value string
	// since is the first major version that has the setting, if that is above 13.
	since int
}

var (
	// outputSettings make Postgres print every value in one form, with nothing lost.
	outputSettings = []setting{
		{name: "DateStyle", value: "ISO, YMD"},
		{name: "TimeZone", value: "UTC"},
		{name: "IntervalStyle", value: "postgres"},
		{name: "extra_float_digits", value: "3"},
		{name: "bytea_output", value: "hex"},
		{name: "quote_all_identifiers", value: "off"},
	}
	// timeoutSettings turn off the server's limits. relay has deadlines of its own, and Limits sets the server's to match.
	timeoutSettings = []setting{
		{name: "statement_timeout", value: "0"},
		{name: "transaction_timeout", value: "0", since: 17},
		{name: "lock_timeout", value: "0"},
		{name: "idle_in_transaction_session_timeout", value: "0"},
	}
	// statementSettings decide what a statement means, and what the server does about an error.
	statementSettings = []setting{
		{name: "array_nulls", value: "on"},
		{name: "transform_null_equals", value: "off"},
		{name: "row_security", value: "on"},
		{name: "xmloption", value: "content"},
		{name: "xmlbinary", value: "base64"},
		{name: "gin_fuzzy_search_limit", value: "0"},
		{name: "exit_on_error", value: "off"},
		{name: "client_min_messages", value: "warning"},
	}
	// textSettings decide how the server reads a message, so SET LOCAL in that message would come too late.
	// They are startup parameters, which PgBouncer keeps for each client.
	textSettings = []setting{
		{name: "client_encoding", value: "UTF8"},
		{name: "standard_conforming_strings", value: "on"},
	}
	// sessionOnlySettings have no effect on a transaction that has begun.
	sessionOnlySettings = []setting{
		{name: "default_transaction_isolation", value: "read committed"},
		{name: "default_transaction_deferrable", value: "off"},
		{name: "idle_session_timeout", value: "0", since: 14},
	}
	// plainMoney is only for a currency with two decimals, as C has. With any other it would move the decimal point.
	plainMoney    = setting{name: "lc_monetary", value: "C"}
	readCommitted = setting{name: "transaction_isolation", value: "read committed"}
)

const senderTimeout = "wal_sender_timeout"

// isSetByRelay reports a setting for which a value in the url would have no effect.
func isSetByRelay(name string) bool {
	others := []setting{plainMoney, {name: senderTimeout}}
	all := slices.Concat(timeoutSettings, outputSettings, statementSettings, textSettings, sessionOnlySettings, others)
	return slices.ContainsFunc(all, func(s setting) bool { return strings.EqualFold(s.name, name) })
}

// commands returns a statement for each setting that the server's version has. The verb is SET or SET LOCAL.
func commands(verb string, version int, settings []setting) (statements []string) {
	for _, s := range settings {
		if s.since <= version {
			statements = append(statements, fmt.Sprintf("%s %s = '%s'", verb, s.name, s.value))
		}
	}
	return statements
}

// askServer runs a query for one row on a connection that still has the server's defaults.
func askServer(ctx context.Context, conn *pgconn.PgConn, query string, columns int) ([]string, error) {
	var version int
	_, _ = fmt.Sscanf(conn.ParameterStatus("server_version"), "%d", &version) // With 0, only what every version has is set.
	statements := append(commands("SET LOCAL", version, append(slices.Clip(timeoutSettings), readCommitted)), query)
	results, err := conn.Exec(ctx, strings.Join(statements, "; ")).ReadAll()
	if err != nil {
		return nil, err
	}
	if len(results) == 0 || len(results[len(results)-1].Rows) != 1 || len(results[len(results)-1].Rows[0]) != columns {
		return nil, errors.New("the server did not answer a query about its settings")
	}
	var row []string
	for _, value := range results[len(results)-1].Rows[0] {
		row = append(row, string(value))
	}
	return row, nil
}

// sessionSQL names every function's schema, since search_path is not yet relay's.
const sessionSQL = `SELECT pg_catalog.pg_backend_pid(), pg_catalog.current_setting('server_version_num'), pg_catalog.current_setting('search_path'),
	pg_catalog.cardinality(pg_catalog.array_remove(pg_catalog.array_remove(pg_catalog.current_schemas(false), 'pg_catalog'), 'relay')),
	pg_catalog.current_setting('default_transaction_read_only'), pg_catalog.scale(1::pg_catalog.money::pg_catalog.numeric)`

// setUpSession applies relay's settings to a new connection, and reads them back.
//
// A connection that has a backend to itself gets them once. Any other may lead through a transaction pooler, where SET
// would change the sessions of other clients and would not follow this one. There each transaction gets them.
func (c *Config) setUpSession(ctx context.Context, conn *pgconn.PgConn, stream *prefixingStream) error {
	for _, s := range textSettings {
		// A proxy may have dropped the startup parameter.
		if conn.ParameterStatus(s.name) != s.value {
			if err := conn.Exec(ctx, commands("SET", 0, []setting{s})[0]).Close(); err != nil {
				return err
			}
		}
	}
	row, err := askServer(ctx, conn, sessionSQL, 6)
	if err != nil {
		return err
	}
	backend, versionNumber, defaultPath, schemaCount, defaultReadOnly, currencyDecimals := row[0], row[1], row[2], row[3], row[4], row[5]
	version, _ := strconv.Atoi(versionNumber) // With 0, only what every version has is set.
	version /= 10000
	level := writable
	if defaultReadOnly == "on" {
		if level, err = readAccess(ctx, conn); err != nil {
			return err
		}
	}

	// A pooler makes up the process id that it gives its client. It gives a replication connection a backend of its own.
	exclusive := c.replicates() || backend == strconv.FormatUint(uint64(conn.PID()), 10)
	settings := slices.Concat(timeoutSettings, outputSettings, statementSettings)
	if currencyDecimals == "2" {
		settings = append(settings, plainMoney)
	}
	verb := "SET LOCAL"
	readWrite := setting{name: "transaction_read_only", value: "off"}
	if exclusive {
		verb = "SET"
		readWrite.name = "default_transaction_read_only"
		settings = append(settings, sessionOnlySettings...)
	} else {
		settings = append(settings, readCommitted)
	}
	if level == readOnlyRole {
		settings = append(settings, readWrite)
	}
	if c.replicates() {
		settings = append(settings, setting{name: senderTimeout, value: strconv.FormatInt(c.senderTimeout.Milliseconds(), 10)})
	}
	statements := append(commands(verb, version, settings), verb+" search_path = "+c.searchPath.choose(defaultPath, schemaCount != "0"))
	if !exclusive {
		stream.begin(conn, statements)
		statements = nil
	}
	settings = slices.DeleteFunc(append(settings, textSettings...), func(s setting) bool { return s.since > version })
	return checkSettings(ctx, conn, statements, settings)
}

// checkSettings runs the statements, and then requires that each setting has its value.
func checkSettings(ctx context.Context, conn *pgconn.PgConn, statements []string, settings []setting) error {
	names := make([]string, len(settings))
	for i, s := range settings {
		names[i] = s.name
	}
	query := "SELECT name, setting FROM pg_catalog.pg_settings WHERE name = ANY ('{" + strings.Join(names, ",") + "}')"
	results, err := conn.Exec(ctx, strings.Join(append(statements, query), "; ")).ReadAll()
	if err != nil {
		return err
	}
	found := map[string]string{}
	for _, result := range results {
		for _, row := range result.Rows {
			if len(row) == 2 {
				found[string(row[0])] = string(row[1])
			}
		}
	}
	for _, s := range settings {
		if found[s.name] != s.value {
			return relay.Misconfigured.Wrap(fmt.Errorf("relay set %s to %q, and the server then reported %q; "+
				"connect to the server itself, or through a proxy that passes SET on", s.name, s.value, found[s.name]))
		}
	}
	return nil
}

// searchPath is the search_path that a url asks for, if any.
type searchPath struct {
	list string
	// exact is set for the url's own parameter search_path, which relay uses as it is written.
	exact bool
}

// choose returns the value for SET search_path. It keeps the user's schemas, in which a table named without a schema is found.
// It leaves out pg_catalog, which Postgres then searches first. It adds public if no schema is left.
func (p searchPath) choose(defaultPath string, defaultHasSchema bool) string {
	schemas := splitIdentifiers(cmp.Or(p.list, defaultPath))
	if !p.exact {
		schemas = slices.DeleteFunc(schemas, func(schema string) bool { return schema == "pg_catalog" || schema == "pg_temp" })
	}
	if len(schemas) == 0 || p.list == "" && !defaultHasSchema {
		schemas = append(schemas, "public")
	}
	for i, schema := range schemas {
		schemas[i] = pgx.Identifier{schema}.Sanitize()
	}
	return strings.Join(schemas, ", ")
}

// splitIdentifiers reads a list as Postgres reads search_path. It leaves out empty names.
func splitIdentifiers(list string) (names []string) {
	for _, entry := range listEntry.FindAllString(list, -1) {
		if name := identifierPart.ReplaceAllStringFunc(entry, readIdentifierPart); name != "" {
			names = append(names, name)
		}
	}
	return names
}

func readIdentifierPart(part string) string {
	if part[0] == '"' {
		return strings.ReplaceAll(identifierPart.FindStringSubmatch(part)[1], `""`, `"`)
	}
	return strings.ToLower(strings.Trim(part, spaces))
}

var (
	listEntry = regexp.MustCompile(`(?:"[^"]*"?|[^",])+`)
	// identifierPart matches what Postgres changes in a name: a quotation, or a capital letter or a space outside one.
	identifierPart = regexp.MustCompile(`"((?:[^"]|"")*)"?|[A-Z` + spaces + `]`)
)

const spaces = " \t\n\r\v\f"
