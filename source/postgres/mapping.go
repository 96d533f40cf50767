package postgres

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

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
	// replaced; see docs/migrations.md#outbox-columns. The default is to halt.
	AcceptChanges []string `yaml:"accept_changes"`
}

// Constants stand in for columns that an outbox lacks.
type Constants struct {
	// AggregateType is that of every event. The default is to read it from its column.
	AggregateType string `yaml:"aggregate_type"`
	// AggregateID is that of every event, which puts them all in one order. The default is to read it from its column.
	AggregateID string `yaml:"aggregate_id"`
	// EventType is that of every event. The default is to read it from its column.
	EventType string `yaml:"event_type"`
}

// preset is the defaults that fit another tool's outbox.
type preset struct {
	outbox.Preset
	table string
	// progress and mark are for polling.
	progress string
	mark     Mark
}

var presets = map[string]preset{
	"debezium": {Preset: outbox.Preset{
		Columns:     outbox.Names{outbox.AggregateType: "aggregatetype", outbox.AggregateID: "aggregateid", outbox.EventType: "type", outbox.CreatedAt: "timestamp"},
		Optional:    []outbox.Part{outbox.EventType},
		TraceColumn: "tracingspancontext",
	}},
	"aws-sample": {table: "flights_outbox", progress: "delete", Preset: outbox.Preset{Columns: outbox.Names{outbox.Seq: "id"}}},
	"eventuate": {table: "eventuate.message", progress: "mark", mark: Mark{Pending: "0", Processed: "1"}, Preset: outbox.Preset{
		Columns: outbox.Names{
			outbox.Seq: "id", outbox.AggregateType: "destination", outbox.AggregateID: "header.PARTITION_ID", outbox.EventType: "header.event-type",
			outbox.CreatedAt: "creation_time", outbox.ProcessedAt: "published",
		},
		Envelope: outbox.Eventuate,
	}},
	"watermill": {table: "watermill_forwarder_topic", Preset: outbox.Preset{
		Columns:        outbox.Names{outbox.Seq: "offset", outbox.ID: "uuid", outbox.EventType: "header.event_type", outbox.TxID: "transaction_id"},
		Optional:       []outbox.Part{outbox.AggregateID},
		WriterSetsTxID: true,
		Envelope:       outbox.Watermill,
	}},
}

const mostExtraHeaders = 100

// newSpec checks the keys that say what the outbox is.
func newSpec(table, presetName string, c Columns, constants Constants) (outbox.Spec, error) {
	chosen, known := presets[presetName]
	var faults []error
	if !known && presetName != "" {
		faults = append(faults, &relay.ConfigError{Key: "preset", Problem: fmt.Sprintf(
			"unknown preset %q; use one of %s, or name the columns in `columns`", presetName, strings.Join(slices.Sorted(maps.Keys(presets)), ", "))})
	}
	name, nameErr := parseTable("table", cmp.Or(table, chosen.table, defaultTable))
	extra, extraErr := parseExtraHeaders(c.ExtraHeaders)
	spec := outbox.Spec{Name: name, Mapping: outbox.Mapping{
		Columns: outbox.Names{
			outbox.Seq: c.Seq, outbox.ID: c.ID, outbox.AggregateType: c.AggregateType, outbox.AggregateID: c.AggregateID, outbox.EventType: c.EventType,
			outbox.Payload: c.Payload, outbox.Headers: c.Headers, outbox.CreatedAt: c.CreatedAt, outbox.TxID: c.TxID, outbox.ProcessedAt: c.ProcessedAt,
		},
		Constants: outbox.Names{outbox.AggregateType: constants.AggregateType, outbox.AggregateID: constants.AggregateID, outbox.EventType: constants.EventType},
		Extra:     extra,
		Accepted:  c.AcceptChanges,
		Preset:    chosen.Preset,
		Zone:      c.CreatedAtZone,
	}}
	if c.CreatedAtZone != "" && !outbox.IsZone(c.CreatedAtZone) {
		return spec, &relay.ConfigError{Key: "columns.created_at_zone", Problem: fmt.Sprintf("unknown time zone %q; write it like America/New_York or UTC", c.CreatedAtZone)}
	}
	for _, key := range c.AcceptChanges {
		if keys := outbox.SentSettings(); !slices.Contains(keys, key) {
			faults = append(faults, &relay.ConfigError{Key: "columns.accept_changes", Problem: fmt.Sprintf("unknown key %q; list any of %s", key, strings.Join(keys, ", "))})
		}
	}
	for part, constant := range spec.Constants {
		if constant != "" && spec.Columns[part] != "" {
			faults = append(faults, &relay.ConfigError{Key: fmt.Sprint("constants.", outbox.Part(part)), Problem: fmt.Sprintf("columns.%s is set too; remove one", outbox.Part(part))})
		}
	}
	return spec, errors.Join(append(faults, nameErr, extraErr)...)
}

func parseExtraHeaders(entries []string) (extra []outbox.Extra, err error) {
	for _, entry := range entries {
		column, header, renamed := strings.Cut(entry, ":")
		if !renamed {
			header = column
		}
		var problem string
		switch {
		case len(extra) == mostExtraHeaders:
			return nil, errors.Join(err, &relay.ConfigError{Key: "columns.extra_headers", Problem: fmt.Sprintf("too many; list at most %d", mostExtraHeaders)})
		case column == "" || header == "":
			problem = fmt.Sprintf("%q is not a column; write it as tenant_id, or as tenant_id:tenant to rename the header", entry)
		case format.Reserved(header), format.IsChangeHeader(header):
			problem = fmt.Sprintf("%q is one of relay's own headers; rename it, as in %s:row_%s", header, column, header)
		case slices.ContainsFunc(extra, func(earlier outbox.Extra) bool { return earlier.Header == header }):
			problem = fmt.Sprintf("header %q is listed twice; remove or rename one", header)
		}
		if problem != "" {
			err = errors.Join(err, &relay.ConfigError{Key: "columns.extra_headers", Problem: problem})
			continue
		}
		extra = append(extra, outbox.Extra{Column: column, Header: header})
	}
	return extra, err
}
