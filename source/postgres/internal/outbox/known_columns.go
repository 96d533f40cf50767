package outbox

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/pgdb"
)

// The config names an outbox's columns, and most of them are optional. So after a migration, a table can still fit the
// config and yet give events without a payload or with the wrong one. To notice that, relay stores the number of each
// column that it reads, in a row of relay.horizons named "@column ORIGIN JSON". The JSON is a Field. The rows belong to
// the table and not to a route, so they are there from `relay init` on, and they outlast a reset or a change of source type.

// ExtraHeaders stands for all extra headers in Mapping.Accepted.
const ExtraHeaders = "extra_headers"

// ErrColumnsChanged means that a statement no longer reads the columns that the config names.
var ErrColumnsChanged = errors.New("the outbox's columns changed while it was being read")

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

// SentSettings lists what Mapping.Accepted may have.
func SentSettings() (settings []string) {
	for part := ID; part < TxID; part++ {
		settings = append(settings, part.String())
	}
	return append(settings, ExtraHeaders)
}

// Fields lists what the mapping reads from columns, with the names that a layout of it has found. It sets no Number.
func (m Mapping) Fields(l *Layout) (fields []Field) {
	for part := range partCount {
		if m.Constants[part] != "" || l.fromHeader[part] != "" {
			continue
		}
		field := Field{Key: part.String(), Configured: m.Columns[part], Name: l.Columns[part], Sent: part >= ID && part < TxID}
		if field.Default = cmp.Or(m.Columns[part], m.Preset.Columns[part], part.String()); field.Configured == "" && m.Preset.Columns[part] != "" {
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

// Fields lists what the config reads from the table's columns today.
func (t Table) Fields() []Field {
	fields := t.mapping.Fields(t.Layout)
	for i := range fields {
		fields[i].Number = t.named(fields[i].Name).Number
	}
	return fields
}

// OID is the table's.
func (t Table) OID() uint32 { return t.oid }

func (t Table) numbered(number int16) Column {
	if at := slices.IndexFunc(t.Columns, func(column Column) bool { return column.Number == number }); at >= 0 {
		return t.Columns[at]
	}
	return Column{}
}

func (t Table) recordPrefix() string { return "@column " + t.Origin + " " }

// loadKnownColumns reads the table's records, latest first, and makes the layout notice when its columns change.
func (t *Table) loadKnownColumns(ctx context.Context, db *pgdb.DB, timeout time.Duration) error {
	if t.Layout.sameColumnsSQL = t.sameColumnsSQL(); !t.HasState {
		return nil
	}
	return db.Do(ctx, timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, `
			SELECT coalesce(jsonb_agg(substr(origin, length($1) + 1)::jsonb ORDER BY txid DESC), '[]') FROM relay.horizons WHERE starts_with(origin, $1)`,
			t.recordPrefix()).Scan(&t.known)
	})
}

// newRecords returns the names of the rows that relay.horizons lacks for today's columns.
func (t Table) newRecords() (names []string) {
	// The index on relay.horizons takes no longer name. Only a very long header can exceed it.
	const longest = 2000
	if t.MappingFlaw() != "" {
		return nil
	}
	for _, field := range t.Fields() {
		record := Field{Key: field.Key, Configured: field.Configured, Number: field.Number, Name: field.Name}
		if text, _ := json.Marshal(record); field.Number != 0 && len(text) < longest && !slices.Contains(t.known, record) { // Strings and numbers always encode.
			names = append(names, t.recordPrefix()+string(text))
		}
	}
	return names
}

func (t Table) queueRecords(batch *pgx.Batch) {
	if names := t.newRecords(); len(names) > 0 {
		batch.Queue("INSERT INTO relay.horizons (origin, txid) SELECT unnest($1::text[]), pg_current_xact_id() ON CONFLICT DO NOTHING", names)
	}
}

// RecordColumns stores the columns that are read today. Registering a route does that too.
func (t Table) RecordColumns(ctx context.Context, db *pgdb.DB, timeout time.Duration) error {
	if len(t.newRecords()) == 0 {
		return nil
	}
	return db.Transact(ctx, timeout, t.queueRecords)
}

// forgetColumnsSQL removes the records of the tables that no route holds.
const forgetColumnsSQL = `
	DELETE FROM relay.horizons WHERE starts_with(origin, '@column ')
		AND NOT EXISTS (SELECT FROM relay.holds h WHERE ` + holdOIDSQL + ` = split_part(split_part(origin, ' ', 2), '/', 3))`

// changedColumn says why the config no longer finds a column that it used to find, or is "".
func (t Table) changedColumn() string {
	var reasons []string
	for _, field := range t.Fields() {
		earlier := slices.DeleteFunc(slices.Clone(t.known), func(known Field) bool { return known.Key != field.Key || known.Configured != field.Configured })
		if !field.Sent || field.Accepted || len(earlier) == 0 || slices.ContainsFunc(earlier, func(known Field) bool { return known.Number == field.Number }) {
			continue
		}
		was := earlier[0]
		switch now := t.numbered(was.Number).Name; {
		case field.Number == 0:
			reasons = append(reasons, MissingColumn(was, now))
		case now != "":
			confirm := fmt.Sprintf("list %s in columns.accept_changes", field.Setting())
			if field.Configured == "" {
				confirm = fmt.Sprintf("set it to %q", field.Name)
			}
			reasons = append(reasons, fmt.Sprintf("has renamed its column %[1]q to %[2]q, and another column is now called %[3]q; "+
				"set columns.%[4]s to %[2]q if the application still writes to the renamed column, and otherwise %[5]s", was.Name, now, field.Name, field.Setting(), confirm))
		}
	}
	return strings.Join(reasons, ". It also ")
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

// IsRenamed reports whether relay has read the column under another name.
func (t Table) IsRenamed(earlier string, column Column) bool {
	return column.Number != 0 && slices.ContainsFunc(t.known, func(known Field) bool { return known.Name == earlier && known.Number == column.Number })
}

// sameColumnsSQL selects whether the mapping would still find the columns that it has found. A statement names its
// columns, so it goes on working when another column takes one of those names, and it misses an optional column that is added.
func (t Table) sameColumnsSQL() string {
	same, added, count := "false", "false", map[int16]bool{}
	for _, field := range t.Fields() {
		switch {
		case !field.Sent:
		case field.Number == 0:
			added += " OR attname = " + Literal(field.Default)
		default:
			count[field.Number] = true
			same += fmt.Sprintf(" OR attnum = %d AND attname = %s", field.Number, Literal(field.Name))
		}
	}
	return fmt.Sprintf("SELECT count(*) FILTER (WHERE %s) = %d AND count(*) FILTER (WHERE %s) = 0 FROM pg_attribute WHERE attrelid = '%d'::oid AND attnum > 0", same, len(count), added, t.oid)
}
