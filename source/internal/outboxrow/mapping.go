// Package outboxrow turns the rows of an outbox table into events, for any SQL database.
//
// A Mapping comes from the config and says which column holds each part of an event. Fit applies it to a
// table's columns and gives a Layout, which decodes a Row. A row that cannot be sent becomes a stub.
package outboxrow

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
)

// Part is what a column can hold: a field of the event, or a value that relay tracks progress by.
type Part int

// The parts. Each is named after the column that holds it in relay's own outbox.
const (
	Seq Part = iota
	ID
	AggregateType
	AggregateID
	EventType
	Payload
	Headers
	CreatedAt
	TxID
	ProcessedAt
	// PartCount is the number of parts.
	PartCount
)

func (p Part) String() string {
	return Names{"seq", "id", "aggregate_type", "aggregate_id", "event_type", "payload", "headers", "created_at", "txid", "processed_at"}[p]
}

// Names has a text, or "", for each part.
type Names [PartCount]string

// textParts may come from a header or a constant instead of a column.
var textParts = []Part{AggregateType, AggregateID, EventType}

// Mapping says where a table keeps each part of an event. The zero value fits relay's own outbox.
// Its JSON form is hashed into stored data; see ID.
type Mapping struct {
	// Columns must exist. A part that is not named has the preset's column, or else the default one if the table has it.
	Columns   Names
	Constants Names
	// Extra columns become headers.
	Extra  []Extra
	Preset Preset
	// Accepted lists the keys under "columns" whose columns may be dropped or replaced. It changes no event, so ID leaves it out.
	Accepted []string `json:"-"`
	// Zone, if set, is the time zone of the times in created_at that name none.
	Zone string `json:",omitempty"`
}

// ID is equal for equal mappings.
func (m Mapping) ID() string {
	text, _ := json.Marshal(m) // It has no type that can fail.
	return fmt.Sprintf("%.8x", sha256.Sum256(text))
}

// Foreign reports whether the table belongs to the application, so that relay does not create it.
func (m Mapping) Foreign() bool {
	return m.Columns != Names{} || m.Extra != nil || m.Preset.Columns != Names{}
}

// EventShape is what the config alone says of the outbox's events.
func (m Mapping) EventShape() relay.Shape {
	shape := relay.Shape{Cause: "the source's `constants`"}
	if constant := m.Constants[AggregateType]; constant != "" {
		shape.AggregateTypes = []string{constant}
	}
	if constant := m.Constants[EventType]; constant != "" {
		shape.EventTypes = []string{constant}
	}
	return shape
}

// Extra is a column that is sent as a header. In a Layout, the preset's TraceColumn is one with no Header.
type Extra struct{ Column, Header string }

// gives reports whether the column sets a header of this name.
func (e Extra) gives(header string) bool {
	if e.Header == "" {
		return slices.Contains(traceHeaders, header)
	}
	return header == e.Header
}

const maxExtraHeaders = 100

// ParseExtraHeaders reads the key columns.extra_headers, whose entries are "column" or "column:header".
func ParseExtraHeaders(entries []string) (extra []Extra, err error) {
	for _, entry := range entries {
		column, header, renamed := strings.Cut(entry, ":")
		if !renamed {
			header = column
		}
		var problem string
		switch {
		case len(extra) == maxExtraHeaders:
			problem = fmt.Sprintf("too many; list at most %d", maxExtraHeaders)
			return nil, errors.Join(err, &relay.ConfigError{Key: "columns.extra_headers", Problem: problem})
		case column == "" || header == "":
			problem = fmt.Sprintf("%q is not a column; write it as tenant_id, or as tenant_id:tenant to rename the header", entry)
		case format.Reserved(header), format.IsChangeHeader(header):
			problem = fmt.Sprintf("%q is one of relay's own headers; rename it, as in %s:row_%s", header, column, header)
		case slices.ContainsFunc(extra, func(earlier Extra) bool { return earlier.Header == header }):
			problem = fmt.Sprintf("header %q is listed twice; remove or rename one", header)
		}
		if problem != "" {
			err = errors.Join(err, &relay.ConfigError{Key: "columns.extra_headers", Problem: problem})
			continue
		}
		extra = append(extra, Extra{Column: column, Header: header})
	}
	return extra, err
}

// Validate returns a *relay.ConfigError for each unknown key in Accepted, and for each part that has both a column and a constant.
func (m Mapping) Validate() error {
	var errs []error
	var keys []string
	for part := ID; part < TxID; part++ {
		keys = append(keys, part.String())
	}
	keys = append(keys, ExtraHeaders)
	for _, key := range m.Accepted {
		if !slices.Contains(keys, key) {
			problem := fmt.Sprintf("unknown key %q; list any of %s", key, strings.Join(keys, ", "))
			errs = append(errs, &relay.ConfigError{Key: "columns.accept_changes", Problem: problem})
		}
	}
	for part := range PartCount {
		if m.Constants[part] != "" && m.Columns[part] != "" {
			problem := fmt.Sprintf("columns.%s is set too; remove one", part)
			errs = append(errs, &relay.ConfigError{Key: "constants." + part.String(), Problem: problem})
		}
	}
	return errors.Join(errs...)
}

// ExtraHeaders stands for all extra headers in Mapping.Accepted.
const ExtraHeaders = "extra_headers"

// Field is something that relay reads from a column: a Part, or an extra header.
type Field struct {
	// Key is the part's name, or ExtraHeaders followed by a colon and the header's name.
	Key string `json:"key"`
	// Configured is the column as the config or the preset names it. It is empty for the default.
	Configured string `json:"configured,omitempty"`
	// Number and Name are the column's, or are zero if the table has no column for the field.
	Number int16  `json:"number"`
	Name   string `json:"name"`

	// Default is the name under which a mapping would find the column.
	Default string `json:"-"`
	// Sent is set if the value goes into events, and Accepted if the config accepts changes of the column.
	Sent     bool `json:"-"`
	Accepted bool `json:"-"`
}

// Setting is the config's key under "columns".
func (f Field) Setting() string {
	setting, _, _ := strings.Cut(f.Key, ":")
	return setting
}

// Fields lists what the mapping reads from columns, with the column names that the layout has found. It sets no Number.
func (m Mapping) Fields(l *Layout) (fields []Field) {
	for part := range PartCount {
		if m.Constants[part] != "" || l.fromHeader[part] != "" {
			continue
		}
		field := Field{Key: part.String(), Configured: m.Columns[part], Name: l.Columns[part], Sent: part >= ID && part < TxID}
		field.Default = cmp.Or(m.Columns[part], m.Preset.Columns[part], part.String())
		if field.Configured == "" && m.Preset.Columns[part] != "" {
			field.Configured = "preset:" + m.Preset.Columns[part]
		}
		fields = append(fields, field)
	}
	extras := m.Extra
	if m.Preset.TraceColumn != "" {
		extras = append(slices.Clone(extras), Extra{Column: m.Preset.TraceColumn})
	}
	for _, extra := range extras {
		field := Field{Key: ExtraHeaders + ":" + extra.Header, Configured: extra.Column, Default: extra.Column, Sent: true}
		if at := slices.IndexFunc(l.Extra, func(found Extra) bool { return found.Header == extra.Header }); at >= 0 {
			field.Name = l.Extra[at].Column
		}
		fields = append(fields, field)
	}
	for i := range fields {
		fields[i].Accepted = slices.Contains(m.Accepted, fields[i].Setting())
	}
	return fields
}

// MissingColumn is the refusal of a table that had a column for the field and has none today, worded to follow the table's name.
// The column is now called renamed, or has been dropped if that is empty.
func MissingColumn(was Field, renamed string) string {
	if renamed != "" {
		return fmt.Sprintf("has renamed its column %q to %q; put the new name in columns.%s", was.Name, renamed, was.Setting())
	}
	return fmt.Sprintf("no longer has its column %[1]q; name the column that replaces it in columns.%[2]s, "+
		"or list %[2]s in columns.accept_changes to send events without it", was.Name, was.Setting())
}
