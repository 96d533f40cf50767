// Package config holds the checked settings of one WAL source. Every part of the source reads them, and none changes them.
package config

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay/dedupe"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/retention"
)

// Capture is what counts as an event.
type Capture string

// The values of the key "capture".
const (
	Outbox   Capture = "outbox"
	Messages Capture = "messages"
	Changes  Capture = "changes"
)

// Table is a table to publish: the outbox, or one whose changes are captured.
type Table struct {
	Name catalog.Name
	// Include, unless it is empty, lists the only columns to send beside the key.
	Include, Exclude []string
}

// Label is the table's name as the config gives it, without quotes.
func (t Table) Label() string { return strings.Join(t.Name, ".") }

// LimitsColumns reports whether the config keeps any of the table's columns from being sent.
func (t Table) LimitsColumns() bool { return len(t.Include) > 0 || len(t.Exclude) > 0 }

// Config is postgres.WALConfig with its defaults filled in.
type Config struct {
	Connection *pgdb.Config
	Capture    Capture
	Tables     []Table
	// Mapping is the outbox's.
	Mapping outboxrow.Mapping
	// Prefix marks the logical messages that are events.
	Prefix string
	// TopicPrefix names the source in Debezium's change envelope.
	TopicPrefix string
	// TakeOver is another program's slot, at whose position a new route begins.
	TakeOver string
	// Backfill allows a backfill of an outbox that can only be paged through by its primary key.
	Backfill  bool
	Failover  bool
	Retention time.Duration
	Limits    outboxrow.Limits
}

// Outbox describes the table of the capture Outbox.
func (c *Config) Outbox() catalog.Spec {
	return catalog.Spec{Name: c.Tables[0].Name, Mapping: c.Mapping}
}

// OutboxTable returns the features that all sources of an outbox share. With another capture it has no table.
func (c *Config) OutboxTable() *outbox.Outbox {
	table := &outbox.Outbox{Connection: c.Connection, Limits: c.Limits, Retention: c.Retention}
	if c.Capture == Outbox {
		table.Spec = c.Outbox()
	}
	return table
}

// HoldRows keeps pruning from deleting the outbox rows that the routes have not checkpointed.
func (c *Config) HoldRows(ctx context.Context, routes ...string) error {
	if c.Capture != Outbox {
		return nil
	}
	return c.OutboxTable().Register(ctx, retention.Registration{}, routes)
}

// TableNames returns the tables' names, quoted for SQL.
func (c *Config) TableNames() []string {
	names := make([]string, len(c.Tables))
	for i, table := range c.Tables {
		names[i] = table.Name.SQL()
	}
	return names
}

// HidesColumns reports whether any table has include_columns or exclude_columns.
func (c *Config) HidesColumns() bool { return slices.ContainsFunc(c.Tables, Table.LimitsColumns) }

// Fingerprint changes with every setting that can turn a stub into a whole event. It is stored in a stub's Ref.
func (c *Config) Fingerprint() string {
	return dedupe.EventID(fmt.Sprint(c.Limits.EventSize, c.Tables, c.Mapping))[:8]
}
