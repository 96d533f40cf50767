package wal

import (
	"bytes"
	"context"
	"encoding/hex"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/wire"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
)

// outboxLayout says where in a row each part of an event is, or has -1.
type outboxLayout struct {
	id, aggregateType, aggregateID, eventType, payload, headers, time, seq int
	extra                                                                  []int
	columns                                                                []changes.Column
	mapped                                                                 *outbox.Layout

	binaryPayload bool
	// timeFormat is empty unless created_at is a time.
	timeFormat string
}

func newOutboxLayout(mapped *outbox.Layout, columns []changes.Column) *outboxLayout {
	named := func(name string) int {
		return slices.IndexFunc(columns, func(column changes.Column) bool { return column.Name == name })
	}
	find := func(part outbox.Part) int { return named(mapped.Columns[part]) }
	is := func(at int, oid uint32) bool { return at >= 0 && columns[at].Type == changes.Type{Base: oid} }
	l := &outboxLayout{
		id: find(outbox.ID), aggregateType: find(outbox.AggregateType), aggregateID: find(outbox.AggregateID), eventType: find(outbox.EventType),
		payload: find(outbox.Payload), headers: find(outbox.Headers), time: find(outbox.CreatedAt), seq: find(outbox.Seq), columns: columns, mapped: mapped,
	}
	for _, extra := range mapped.Extra {
		l.extra = append(l.extra, named(extra.Column))
	}
	l.binaryPayload = is(l.payload, pgtype.ByteaOID)
	switch {
	case is(l.time, pgtype.TimestamptzOID), is(l.time, pgtype.TimestampOID):
		l.timeFormat = timestamp
	case is(l.time, pgtype.Int8OID):
		l.timeFormat = milliseconds
	}
	return l
}

// The values of timeFormat: a timestamp in UTC, and a number that counts from 1970.
const timestamp, milliseconds = "timestamp", "ms"

// parseTime gives the zero time, which is a defect, for one out of range.
func (l *outboxLayout) parseTime(text []byte) (parsed time.Time) {
	if l.timeFormat != milliseconds {
		parsed = parseTimestamp(text)
	} else if count, err := strconv.ParseInt(string(text), 10, 64); err == nil {
		parsed = time.UnixMilli(count).UTC()
	}
	return parsed
}

// parseTimestamp respells the text in RFC 3339, for which Go has a much faster parser.
func parseTimestamp(text []byte) (parsed time.Time) {
	date, clock, _ := bytes.Cut(bytes.TrimSuffix(text, []byte("+00")), []byte(" "))
	var buffer [len(time.RFC3339Nano)]byte
	if parsed.UnmarshalText(append(append(append(append(buffer[:0], date...), 'T'), clock...), 'Z')) != nil {
		return time.Time{}
	}
	return parsed
}

// event takes the id and the time from the fallback's if the row has none.
func (l *outboxLayout) event(values changes.Row, fallback func() (string, time.Time), sequence []byte, mark relay.Mark, limit int) *relay.Event {
	omitted := 0
	text := func(at int) []byte {
		if at < 0 {
			return nil
		}
		omitted += values[at].Size
		return values[at].Text
	}
	row := outbox.Row{
		ID: text(l.id), AggregateType: text(l.aggregateType), AggregateID: text(l.aggregateID), EventType: text(l.eventType),
		Payload: text(l.payload), Headers: text(l.headers),
	}
	if l.headers >= 0 && values[l.headers].State == pgoutput.Omitted {
		row.Headers = []byte(outbox.UnreadHeaders)
	}
	if l.binaryPayload && len(row.Payload) >= 2 {
		row.Payload, _ = hex.AppendDecode([]byte{}, row.Payload[2:]) // Postgres wrote it, after `\x`.
	}
	hasTime := l.timeFormat != "" && text(l.time) != nil
	if hasTime {
		row.Time = l.parseTime(text(l.time))
	}
	if !hasTime || len(row.ID) == 0 {
		id, written := fallback()
		if len(row.ID) == 0 {
			row.ID = []byte(id)
		}
		if !hasTime {
			row.Time = written
		}
	}
	extra := make([][]byte, len(l.extra))
	for i, at := range l.extra {
		extra[i] = text(at)
	}
	event, err := l.mapped.Event(&row, extra, sequence, mark)
	if size := event.Size() - wire.SequenceSize + omitted; size > limit || omitted > 0 {
		return outbox.Stub(event, outbox.TooLarge(size, limit))
	}
	if err != nil {
		event = outbox.Stub(event, err)
		event.Payload = l.rowJSON(values)
	}
	return event
}

// rowJSON has the mapped columns of a row that is no event.
func (l *outboxLayout) rowJSON(values changes.Row) []byte {
	texts := map[string]string{}
	for i, value := range values {
		if value.State == pgoutput.Text && l.mapped.Sends(l.columns[i].Name) {
			texts[l.columns[i].Name] = string(value.Text)
		}
	}
	return wire.JSON(texts)
}

// outboxCapture takes the inserts into the outbox. Its layouts have nil for any other table.
type outboxCapture struct {
	*reader
	layouts map[uint32]*outboxLayout
	widths  map[uint32]int
}

func newOutboxCapture(r *reader) *outboxCapture {
	return &outboxCapture{reader: r, layouts: map[uint32]*outboxLayout{}, widths: map[uint32]int{}}
}

// listed returns the index of the source's table that a relation is, or -1. After
// a reset the slot may still have changes of an earlier table of the same name.
func (r *reader) listed(relation *pgoutput.Relation) int { return r.at.listed(relation) }

func (p *plan) listed(relation *pgoutput.Relation) int {
	if at := slices.IndexFunc(p.Tables, func(table storedTable) bool { return table.OID == relation.ID }); at >= 0 {
		return at
	}
	return slices.IndexFunc(p.Tables, func(table storedTable) bool { return table.Relation == [2]string{relation.Schema, relation.Name} })
}

func (c *outboxCapture) describe(ctx context.Context, relation *pgoutput.Relation) error {
	if c.layouts[relation.ID], c.widths[relation.ID] = nil, len(relation.Columns); c.listed(relation) < 0 {
		return nil
	}
	past, err := c.readPastTable(ctx, relation, &c.at.Tables[0])
	if err != nil {
		return err
	}
	c.layouts[relation.ID] = c.fit(relation.Name, past.columns)
	return nil
}

// fit takes a table's bare name.
func (c *outboxCapture) fit(table string, columns []changes.Column) *outboxLayout {
	names := make([]string, len(columns))
	for i, column := range columns {
		names[i] = column.Name
	}
	return newOutboxLayout(c.source.Mapping.Fit(table, names), columns)
}

func (c *outboxCapture) decode(ctx context.Context, events []*relay.Event, message *pgoutput.Message, at place) ([]*relay.Event, error) {
	if message.Kind != pgoutput.Insert {
		return events, nil
	}
	if width, described := c.widths[message.Table]; !described || width != len(message.New) {
		return nil, undescribed(message)
	}
	layout := c.layouts[message.Table]
	if layout == nil {
		return events, nil
	}
	var sequence [wire.SequenceSize]byte
	at.table = message.Table
	fallback := func() (string, time.Time) { return at.id(), at.time }
	event := at.locateDefect(layout.event(message.New, fallback, c.appendSequence(sequence[:0], message, at), at.mark(), c.source.Limits.EventSize))
	if layout.mapped.Flaw != "" {
		c.leaveInWAL(event) // What the mapping misses may be in a column that it does not name.
	}
	if event.Defect == nil || layout.seq < 0 || c.at.Origin == "" {
		return append(events, event), nil
	}
	// While the table has the row, the stub can point at it, and an UPDATE can repair it.
	var exists bool
	seq := string(message.New[layout.seq].Text)
	err := c.db.Do(ctx, c.source.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		// The commit may not be visible yet, and then the row is given the benefit of the doubt.
		return conn.QueryRow(ctx, fmt.Sprintf(`
			SELECT EXISTS (SELECT FROM %s WHERE %s = $1::bigint) OR EXISTS (SELECT FROM pg_locks WHERE transactionid::text = $2::bigint::text)`,
			c.source.Tables[0].Name.SQL(), pgx.Identifier{layout.columns[layout.seq].Name}.Sanitize()), seq, at.xid).Scan(&exists)
	})
	if exists {
		event.Ref = seq
	}
	return append(events, event), err
}

func undescribed(message *pgoutput.Message) error {
	return fmt.Errorf("the server sent a row that does not fit its description of table %d", message.Table)
}
