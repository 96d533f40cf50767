package capture

import (
	"context"
	"fmt"
	"slices"
	"time"
	"unicode/utf8"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
)

// OutboxLayout makes events of outbox rows that have one list of columns.
type OutboxLayout struct {
	// Each of these is the index of a column, or -1.
	id, aggregateType, aggregateID, eventType, payload, headers, time, seq int
	extra                                                                  []int

	columns    []rowchange.Column
	mapped     *outbox.Layout
	conversion outbox.Conversion
}

func newOutboxLayout(mapped *outbox.Layout, all []rowchange.Column) *OutboxLayout {
	named := func(name string) int {
		return slices.IndexFunc(all, func(column rowchange.Column) bool { return column.Name == name })
	}
	find := func(part outbox.Part) int { return named(mapped.Columns[part]) }
	l := &OutboxLayout{
		id: find(outbox.ID), aggregateType: find(outbox.AggregateType), aggregateID: find(outbox.AggregateID), eventType: find(outbox.EventType),
		payload: find(outbox.Payload), headers: find(outbox.Headers), time: find(outbox.CreatedAt), seq: find(outbox.Seq),
		columns: all, mapped: mapped,
	}
	for _, extra := range mapped.Extra {
		l.extra = append(l.extra, named(extra.Column))
	}
	l.conversion = outbox.NewConversion(mapped, func(name string) (kind outbox.Kind) {
		if i := named(name); i >= 0 {
			kind = outbox.KindOf(all[i].Type.Native, all[i].Type.Delimiter != 0)
		}
		return kind
	})
	return l
}

// ReadOutboxChunk reads outbox rows by their primary key, and returns the layout that makes events of them.
func ReadOutboxChunk(
	ctx context.Context, scanner *changes.Scanner, described outbox.Table, table changes.Table, selected changes.Range,
) (changes.Chunk, *OutboxLayout, error) {
	scanner.Naming = described.Layout.Naming()
	chunk, err := scanner.Read(ctx, table, func(column string) bool { return !described.Layout.Sends(column) }, selected)
	if err != nil {
		return chunk, nil, err
	}
	layout := newOutboxLayout(described.Layout, chunk.Layout.Columns)
	layout.conversion.Zone = described.Zone()
	return chunk, layout, nil
}

// Event calls fallback for the id or the time of a row that has none. It returns a stub if the event would be larger than the limit.
func (l *OutboxLayout) Event(values relay.Row, fallback func() (string, time.Time), sequence []byte, mark relay.Mark, limit int) *relay.Event {
	var omitted int
	var badText bool
	text := func(i int) []byte {
		if i < 0 {
			return nil
		}
		omitted += values[i].Size
		badText = badText || !utf8.Valid(values[i].Text)
		return values[i].Text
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
		id, written := fallback()
		row.Fallback = written
		if len(row.ID) == 0 {
			row.ID = []byte(id)
		}
	}
	extra := make([][]byte, len(l.extra))
	for i, column := range l.extra {
		extra[i] = text(column)
	}
	event, err := l.mapped.Event(&row, extra, sequence, mark)
	switch {
	case badText:
		l.conversion.DropBadText(event)
		err = outbox.ErrNotUTF8
	case l.conversion.Flaw != "":
		err = fmt.Errorf("when it was written, its table %s", l.conversion.Flaw)
	case conversionErr != nil:
		err = conversionErr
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
func (l *OutboxLayout) rowJSON(values relay.Row) []byte {
	texts := map[string]string{}
	for i, value := range values {
		if value.State == pgoutput.Text && l.mapped.Sends(l.columns[i].Name) {
			texts[l.columns[i].Name] = format.Text(string(value.Text))
		}
	}
	return format.JSON(texts)
}
