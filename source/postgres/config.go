package postgres

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/catalog"
)

const defaultTable = "outbox"

// Login has the keys with which both sources, and their state store, log in. The zero value uses the url's password.
type Login struct {
	// Auth is "password", or "aws-iam" for a new RDS token on each connection; see docs/guides/secrets.md#aws-iam. The default is
	// "password".
	Auth string `yaml:"auth" choices:"password,aws-iam"`
	// Region is the database's AWS region, for `auth: aws-iam`. The default is the one in the host name, or else the AWS
	// config's.
	Region string `yaml:"region"`
	// RoleARN is a role for `auth: aws-iam` to assume. The default is none.
	RoleARN string `yaml:"role_arn"`
	// CurrentURL, if set, is asked before each connection, from any goroutine. If its value names the same host, port and
	// database as URL, the connection takes its user and password.
	CurrentURL interface{ Value() string } `yaml:"-" json:"-" follows:"url"`
}

// Columns names the columns of an outbox that relay did not make. Letter case
// counts only where two of the table's columns differ in nothing else.
type Columns struct {
	// Seq is the number that puts the rows in order. The default is "seq". Without such a column,
	// `progress: delete` and `mark` take a serial column, or else a numeric key, the time or the key.
	Seq string `yaml:"seq"`
	// ID is the event's id. The default is "id", and without such a column relay derives one.
	ID string `yaml:"id"`
	// AggregateType is a column, or "header.NAME". The default is "aggregate_type", and without such a column the table's name.
	AggregateType string `yaml:"aggregate_type"`
	// AggregateID is a column, or "header.NAME". The default is "aggregate_id".
	AggregateID string `yaml:"aggregate_id"`
	// EventType is a column, or "header.NAME". The default is "event_type".
	EventType string `yaml:"event_type"`
	// Payload is the message's body. The default is "payload".
	Payload string `yaml:"payload"`
	// Headers is a JSON object of headers, a JSON list of names and values, or an hstore. The default is "headers", if there is such a column.
	Headers string `yaml:"headers"`
	// CreatedAt is a timestamp, a number that counts from 1970, or ISO 8601 text. The default is "created_at",
	// and without such a column the time of reading, or on the WAL of the commit.
	CreatedAt string `yaml:"created_at"`
	// CreatedAtZone is the time zone of a `timestamp` in that column, such as "America/New_York" or "UTC".
	// The default is the zone that the column's own default shows, and without one UTC.
	CreatedAtZone string `yaml:"created_at_zone"`
	// TxID is the xid8 of the writer's transaction, which a cursor needs. The default is "txid".
	TxID string `yaml:"txid"`
	// ProcessedAt is the column that `progress: mark` sets: a timestamp, a boolean or a number, or any other
	// type with the values in `mark`. The default is "processed_at".
	ProcessedAt string `yaml:"processed_at"`
	// ExtraHeaders are further columns to send as headers, each as "column" or "column:header". The default is none.
	ExtraHeaders []string `yaml:"extra_headers"`
	// AcceptChanges lists the keys above, such as "headers", for which the route goes on although their column was dropped or
	// replaced; see docs/reference/schema-migrations.md#outbox-columns. The default is to halt.
	AcceptChanges []string `yaml:"accept_changes"`
}

// Constants stand in for columns that an outbox lacks.
type Constants struct {
	// AggregateType is the aggregate type of every event. The default is to read it from its column.
	AggregateType string `yaml:"aggregate_type"`
	// AggregateID is the aggregate id of every event, so all events are sent in one order. The default is to read it from its column.
	AggregateID string `yaml:"aggregate_id"`
	// EventType is the event type of every event. The default is to read it from its column.
	EventType string `yaml:"event_type"`
}

// newSpec checks the keys that say what the outbox is.
func newSpec(table, preset string, c Columns, constants Constants) (catalog.Spec, error) {
	tool, known := outboxrow.Tools[preset]
	var presetErr, zoneErr error
	if !known && preset != "" {
		names := strings.Join(slices.Sorted(maps.Keys(outboxrow.Tools)), ", ")
		presetErr = keyError("preset", "unknown preset %q; use one of %s, or name the columns in `columns`", preset, names)
	}
	if c.CreatedAtZone != "" && !catalog.IsZone(c.CreatedAtZone) {
		zoneErr = keyError("columns.created_at_zone", "unknown time zone %q; write it like America/New_York or UTC", c.CreatedAtZone)
	}
	name, nameErr := parseTable("table", cmp.Or(table, tool.Table, defaultTable))
	extra, extraErr := outboxrow.ParseExtraHeaders(c.ExtraHeaders)
	mapping := outboxrow.Mapping{
		Columns: outboxrow.Names{
			outboxrow.Seq: c.Seq, outboxrow.ID: c.ID, outboxrow.TxID: c.TxID, outboxrow.ProcessedAt: c.ProcessedAt,
			outboxrow.AggregateType: c.AggregateType, outboxrow.AggregateID: c.AggregateID, outboxrow.EventType: c.EventType,
			outboxrow.Payload: c.Payload, outboxrow.Headers: c.Headers, outboxrow.CreatedAt: c.CreatedAt,
		},
		Constants: outboxrow.Names{
			outboxrow.AggregateType: constants.AggregateType,
			outboxrow.AggregateID:   constants.AggregateID,
			outboxrow.EventType:     constants.EventType,
		},
		Extra:    extra,
		Accepted: c.AcceptChanges,
		Preset:   tool.Preset,
		Zone:     c.CreatedAtZone,
	}
	return catalog.Spec{Name: name, Mapping: mapping}, errors.Join(presetErr, zoneErr, mapping.Validate(), nameErr, extraErr)
}

// newLimits checks the limits that both sources have, and fills in their defaults.
func newLimits(batchSize, maxEventSize int, timeout time.Duration) (outboxrow.Limits, error) {
	const largestBatchSize, largestEventSize = 100_000, 128 << 20
	var rowsErr, sizeErr error
	if batchSize > largestBatchSize {
		rowsErr = keyError("batch_size", "too large; use at most %d", largestBatchSize)
	}
	if maxEventSize > largestEventSize {
		sizeErr = keyError("max_event_size", "too large; use at most 128MiB")
	}
	limits := outboxrow.Limits{Rows: cmp.Or(batchSize, 5000), EventSize: cmp.Or(maxEventSize, 8<<20), Timeout: cmp.Or(timeout, 15*time.Second)}
	return limits, errors.Join(rowsErr, sizeErr)
}

func parseTable(key, text string) (catalog.Name, error) {
	name, err := catalog.ParseName(text)
	if err != nil {
		return nil, keyError(key, "%v", err)
	}
	return name, nil
}

func keyError(key, problem string, arguments ...any) error {
	return &relay.ConfigError{Key: key, Problem: fmt.Sprintf(problem, arguments...)}
}
