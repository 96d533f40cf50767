package wal

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
)

// outboxLayout says where in a row each part of an event is, or has -1.
type outboxLayout struct {
	id, aggregateType, aggregateID, eventType, payload, headers, time, seq int
	extra                                                                  []int
	columns                                                                []rowchange.Column
	mapped                                                                 *outbox.Layout

	conversion outbox.Conversion
}

func newOutboxLayout(mapped *outbox.Layout, columns []rowchange.Column) *outboxLayout {
	named := func(name string) int {
		return slices.IndexFunc(columns, func(column rowchange.Column) bool { return column.Name == name })
	}
	find := func(part outbox.Part) int { return named(mapped.Columns[part]) }
	l := &outboxLayout{
		id: find(outbox.ID), aggregateType: find(outbox.AggregateType), aggregateID: find(outbox.AggregateID), eventType: find(outbox.EventType),
		payload: find(outbox.Payload), headers: find(outbox.Headers), time: find(outbox.CreatedAt), seq: find(outbox.Seq), columns: columns, mapped: mapped,
	}
	for _, extra := range mapped.Extra {
		l.extra = append(l.extra, named(extra.Column))
	}
	l.conversion = outbox.NewConversion(mapped, func(name string) (kind outbox.Kind) {
		if at := named(name); at >= 0 {
			kind = outbox.KindOf(columns[at].Type.Native, columns[at].Type.Delimiter != 0)
		}
		return kind
	})
	return l
}

// newQueriedLayout is for rows that a query read from the table.
func newQueriedLayout(table outbox.Table, columns []rowchange.Column) *outboxLayout {
	l := newOutboxLayout(table.Layout, columns)
	l.conversion.Zone = table.Zone()
	return l
}

// event takes the id and the time from the fallback's if the row has none.
func (l *outboxLayout) event(values relay.Row, fallback func() (string, time.Time), sequence []byte, mark relay.Mark, limit int) *relay.Event {
	omitted, badText := 0, false
	text := func(at int) []byte {
		if at < 0 {
			return nil
		}
		omitted += values[at].Size
		badText = badText || !utf8.Valid(values[at].Text)
		return values[at].Text
	}
	row := outbox.Row{
		ID: text(l.id), AggregateType: text(l.aggregateType), AggregateID: text(l.aggregateID), EventType: text(l.eventType),
		Payload: text(l.payload), Headers: text(l.headers),
	}
	row.HeadersUnread = l.headers >= 0 && values[l.headers].State == pgoutput.Omitted
	conversionErr := l.conversion.Apply(&row)
	if l.time >= 0 {
		l.conversion.SetTime(&row, values[l.time].Text)
	}
	if !row.HasTime() || len(row.ID) == 0 {
		var id string
		if id, row.Fallback = fallback(); len(row.ID) == 0 {
			row.ID = []byte(id)
		}
	}
	extra := make([][]byte, len(l.extra))
	for i, at := range l.extra {
		extra[i] = text(at)
	}
	event, err := l.mapped.Event(&row, extra, sequence, mark)
	switch err = cmp.Or(conversionErr, err); {
	case badText:
		l.conversion.DropBadText(event)
		err = outbox.ErrNotUTF8
	case l.conversion.Flaw != "":
		err = fmt.Errorf("when it was written, its table %s", l.conversion.Flaw)
	}
	if size := event.Size() - relay.SequenceSize + omitted; size > limit || omitted > 0 {
		return outbox.Stub(event, outbox.TooLarge(size, limit))
	}
	if err != nil {
		event = outbox.Stub(event, err)
		event.Payload = l.rowJSON(values)
	}
	return event
}

// rowJSON has the mapped columns of a row that is no event.
func (l *outboxLayout) rowJSON(values relay.Row) []byte {
	texts := map[string]string{}
	for i, value := range values {
		if value.State == pgoutput.Text && l.mapped.Sends(l.columns[i].Name) {
			texts[l.columns[i].Name] = format.Text(string(value.Text))
		}
	}
	return format.JSON(texts)
}

// outboxCapture takes the inserts into the outbox. Its layouts have nil for any other table.
type outboxCapture struct {
	*reader
	layouts map[uint32]*outboxLayout
	widths  map[uint32]int
	past    map[uint32]pastOutbox
}

func newOutboxCapture(r *reader) *outboxCapture {
	return &outboxCapture{reader: r, layouts: map[uint32]*outboxLayout{}, widths: map[uint32]int{}, past: map[uint32]pastOutbox{}}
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
	var err error
	c.layouts[relation.ID], c.past[relation.ID], err = c.describeOutbox(ctx, relation)
	return err
}

// fit takes a table's bare name.
func (c *outboxCapture) fit(ctx context.Context, table string, columns []rowchange.Column) (*outboxLayout, error) {
	names := make([]string, len(columns))
	for i, column := range columns {
		names[i] = column.Name
	}
	layout := newOutboxLayout(c.source.Mapping.Fit(table, names), columns)
	return layout, c.prepareConversion(ctx, layout)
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
	switch past := c.past[message.Table]; {
	case past.moves.isMove(&c.deleted, message, at):
		return events, nil
	case past.refusal != nil:
		return nil, past.refusal
	case past.usesSecond(message.New):
		layout = past.second
	}
	var sequence [relay.SequenceSize]byte
	at.table = message.Table
	fallback := func() (string, time.Time) { return at.id(), at.time }
	event := at.locateDefect(layout.event(message.New, fallback, c.appendSequence(sequence[:0], message, at), at.mark(), c.source.Limits.EventSize))
	if layout.mapped.Flaw != "" {
		c.leaveInWAL(event) // What the mapping misses may be in a column that it does not name.
	}
	if event.Fault == nil || layout.seq < 0 || c.at.Origin == "" {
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
		event.Fault.Ref = seq
	}
	return append(events, event), err
}

func undescribed(message *pgoutput.Message) error {
	return fmt.Errorf("the server sent a row that does not fit its description of table %d", message.Table)
}
