package postgres

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/wal"
	walconfig "github.com/relay/relay/source/postgres/internal/wal/config"
)

const maxTables = 1000

var slotName = regexp.MustCompile(`^[a-z0-9_]{1,63}$`)

// WALConfig configures the source "postgres-wal". A zero value means the default.
type WALConfig struct {
	// URL is a libpq URL or keyword string, as for polling, but it must not name a pooler. Required.
	URL   string `yaml:"url" relay:"store" example:"postgres://localhost/app"`
	Login `yaml:",inline"`
	// Capture is "outbox", "messages" or "changes"; see docs/reference/wal.md. If you change it, the route halts with a gap. A key
	// that does not apply to the chosen capture is an error. The default is "outbox".
	Capture string `yaml:"capture" choices:"outbox,messages,changes"`

	// Table is the outbox, as "name" or "schema.name", in exact letter case. The default is "outbox", or the preset's.
	Table string `yaml:"table" relay:"table,label"`
	// Preset sets the table and its columns to those of another tool's outbox: "debezium", "aws-sample", "watermill" or "eventuate".
	// The default is none.
	Preset string `yaml:"preset" relay:"content" choices:"debezium,aws-sample,watermill,eventuate"`
	// Columns names the outbox's columns, where they are not the preset's or relay's own.
	Columns Columns `yaml:"columns" relay:"content"`
	// Constants give every event a fixed value, in place of a column that the outbox lacks.
	Constants Constants `yaml:"constants" relay:"content"`
	// Backfill makes a new route send the existing rows even if the outbox has no "seq" and "txid". Those rows may arrive twice or
	// out of order.
	Backfill bool `yaml:"backfill"`
	// Retention is the age at which the outbox's delivered rows are deleted; see docs/reference/postgres.md#retention. The default is
	// to keep them all.
	Retention time.Duration `yaml:"retention"`

	// Prefix marks the logical messages that are events, with `capture: messages`. It has up to 200 bytes, and does not
	// start with "relay.". The default is "outbox".
	Prefix string `yaml:"prefix" relay:"reads"`

	// Tables are the tables whose row changes relay sends: up to 1,000, each as "name" or "schema.name". Required with `capture:
	// changes`.
	Tables []string `yaml:"tables" relay:"table"`
	// IncludeColumns lists the only columns to send beside the key, with `capture: changes`. An entry is like
	// "passengers.email", with the table as it is in "tables". A table with no entry sends every column. The default is
	// none.
	IncludeColumns []string `yaml:"include_columns" relay:"content"`
	// ExcludeColumns lists columns never to send, in the same form. The default is none.
	ExcludeColumns []string `yaml:"exclude_columns" relay:"content"`
	// TopicPrefix is Debezium's topic.prefix, for sinks that send changes in the format "debezium". The default is the pipeline's name.
	TopicPrefix string `yaml:"topic_prefix" relay:"content"`

	// TakeOver names Debezium's replication slot. A route with no checkpoint waits until nothing reads that slot, then
	// begins at its position, with no snapshot or backfill; see docs/guides/replacing-debezium.md#cutting-over. The default is to begin at
	// "start".
	TakeOver string `yaml:"take_over"`

	// Failover makes a new slot a failover slot, on Postgres 17 and later. The default is true.
	Failover *bool `yaml:"failover"`
	// BatchSize is the most rows that one query fetches, at most 100,000. A page is also cut at a quarter of the sink's
	// buffer, and at 4 MiB. The default is 5000.
	BatchSize int `yaml:"batch_size"`
	// MaxEventSize is the size past which an event is rejected, at most "128MiB". A larger row is not even loaded by a
	// query. The default is 8MiB.
	MaxEventSize int `yaml:"max_event_size" unit:"bytes"`
	// Timeout is how long one query may take, and how long the server may be silent. The default is 15s.
	Timeout time.Duration `yaml:"timeout"`
}

// NewWAL returns a source that reads a database through logical replication. It does not connect.
func NewWAL(config WALConfig) (relay.Source, error) {
	source, err := newWAL(config)
	if err != nil {
		return nil, err
	}
	return config.switchable(source)
}

func newWAL(config WALConfig) (*wal.Source, error) {
	capture := cmp.Or(walconfig.Capture(config.Capture), walconfig.Outbox)
	spec, specErr := newSpec(config.Table, config.Preset, config.Columns, config.Constants)
	tables, tablesErr := config.tables(capture, spec.Name)
	limits, limitsErr := newLimits(config.BatchSize, config.MaxEventSize, config.Timeout)
	keysErr := errors.Join(config.checkKeys(capture), specErr, tablesErr, limitsErr)
	connection, err := pgdb.ParseLogin(config.URL, pgdb.Login(config.Login))
	if err := errors.Join(err, keysErr); err != nil {
		return nil, err
	}
	return wal.New(&walconfig.Config{
		Connection: connection,
		Capture:    capture,
		Tables:     tables,
		Mapping:    spec.Mapping,
		Prefix:     cmp.Or(config.Prefix, "outbox"),
		Backfill:   config.Backfill,
		Failover:   config.Failover == nil || *config.Failover,
		Retention:  config.Retention,
		Limits:     limits,

		TopicPrefix: config.TopicPrefix, TakeOver: config.TakeOver,
	}), nil
}

// checkKeys refuses a key that the capture would ignore.
func (c WALConfig) checkKeys(capture walconfig.Capture) error {
	var errs []error
	refuse := func(key, problem string) { errs = append(errs, &relay.ConfigError{Key: key, Problem: problem}) }
	known := capture == walconfig.Outbox || capture == walconfig.Messages || capture == walconfig.Changes
	if !known {
		refuse("capture", fmt.Sprintf("unknown capture %q; use outbox, messages or changes", capture))
	}
	for _, key := range []struct {
		name    string
		set     bool
		capture walconfig.Capture
	}{
		// The default table is let through, so that switching the capture is one edit.
		{"table", c.Table != "" && c.Table != defaultTable, walconfig.Outbox},
		{"backfill", c.Backfill, walconfig.Outbox},
		{"retention", c.Retention != 0, walconfig.Outbox},
		// Debezium's preset also picks the format of changes.
		{"preset", c.Preset != "" && (c.Preset != "debezium" || capture != walconfig.Changes), walconfig.Outbox},
		{"columns", !reflect.ValueOf(c.Columns).IsZero(), walconfig.Outbox},
		{"constants", c.Constants != Constants{}, walconfig.Outbox},
		{"prefix", c.Prefix != "", walconfig.Messages},
		{"topic_prefix", c.TopicPrefix != "", walconfig.Changes},
		{"tables", c.Tables != nil, walconfig.Changes},
		{"include_columns", c.IncludeColumns != nil, walconfig.Changes},
		{"exclude_columns", c.ExcludeColumns != nil, walconfig.Changes},
	} {
		if known && key.set && key.capture != capture {
			fix := "remove it"
			if key.name == "table" && capture == walconfig.Changes {
				fix = "list it in `tables`"
			}
			refuse(key.name, fmt.Sprintf("has no use with capture %s; %s, or set `capture: %s`", capture, fix, key.capture))
		}
	}
	if c.Columns.ProcessedAt != "" {
		refuse("columns.processed_at", "has no use on the WAL, which sends every row and marks none; "+
			"remove it, or use type postgres-poll with `progress: mark`")
	}
	if len(c.TopicPrefix) > 200 || strings.ContainsFunc(c.TopicPrefix, func(char rune) bool { return !format.IsNameChar(char) }) {
		refuse("topic_prefix", "use up to 200 of A-Z a-z 0-9 . _ -, as in Debezium's topic.prefix")
	}
	if c.TakeOver != "" && !slotName.MatchString(c.TakeOver) {
		refuse("take_over", "not a slot's name, which has up to 63 of a-z 0-9 _; give Debezium's slot.name, by default debezium")
	}
	if strings.HasPrefix(c.Prefix, "relay.") || len(c.Prefix) > 200 {
		refuse("prefix", `use up to 200 bytes that do not start with "relay.", which is relay's own`)
	}
	return errors.Join(errs...)
}

func (c WALConfig) tables(capture walconfig.Capture, table catalog.Name) ([]walconfig.Table, error) {
	switch {
	case capture == walconfig.Outbox:
		return []walconfig.Table{{Name: table}}, nil
	case capture != walconfig.Changes:
		return nil, nil
	case len(c.Tables) == 0 || len(c.Tables) > maxTables:
		return nil, keyError("tables", "required; list 1 to %d tables, like [flights, billing.invoices]", maxTables)
	}
	tables := make([]walconfig.Table, len(c.Tables))
	var errs []error
	for i, text := range c.Tables {
		name, err := parseTable("tables", text)
		if err != nil {
			errs = append(errs, err)
		} else if slices.ContainsFunc(tables, func(table walconfig.Table) bool { return slices.Equal(table.Name, name) }) {
			errs = append(errs, keyError("tables", "%q is listed twice; remove one", text))
		}
		tables[i].Name = name
	}
	includeErr := c.assign("include_columns", c.IncludeColumns, func(table int, column string) {
		tables[table].Include = append(tables[table].Include, column)
	})
	excludeErr := c.assign("exclude_columns", c.ExcludeColumns, func(table int, column string) {
		tables[table].Exclude = append(tables[table].Exclude, column)
	})
	return tables, errors.Join(append(errs, includeErr, excludeErr)...)
}

// assign gives each entry to the listed table with the longest name that begins it.
func (c WALConfig) assign(key string, entries []string, add func(table int, column string)) error {
	var errs []error
	for _, entry := range entries {
		best := -1
		for i, table := range c.Tables {
			if strings.HasPrefix(entry, table+".") && (best < 0 || len(table) > len(c.Tables[best])) {
				best = i
			}
		}
		if best < 0 {
			errs = append(errs, keyError(key, "%q names no table that is in tables; write it like %s.column", entry, c.Tables[0]))
			continue
		}
		add(best, entry[len(c.Tables[best])+1:])
	}
	return errors.Join(errs...)
}
