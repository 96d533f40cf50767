package capture

import (
	"context"
	"fmt"
	"slices"
	"time"
	"unicode/utf8"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/changes"
)

// OutboxLayout makes events of outbox rows that have one list of columns.
type OutboxLayout struct {
	// Each of these is the index of a column, or -1.
	id, aggregateType, aggregateID, eventType, payload, headers, time, seq int
	extra                                                                  []int

	columns    []rowchange.Column
	mapped     *outboxrow.Layout
	conversion catalog.Conversion
}

func newOutboxLayout(mapped *outboxrow.Layout, all []rowchange.Column) *OutboxLayout {
	named := func(name string) int {
		return slices.IndexFunc(all, func(column rowchange.Column) bool { return column.Name == name })
	}
	find := func(part outboxrow.Part) int { return named(mapped.Columns[part]) }
	l := &OutboxLayout{
		id: find(outboxrow.ID), aggregateType: find(outboxrow.AggregateType),
		aggregateID: find(outboxrow.AggregateID), eventType: find(outboxrow.EventType),
		payload: find(outboxrow.Payload), headers: find(outboxrow.Headers), time: find(outboxrow.CreatedAt), seq: find(outboxrow.Seq),
		columns: all, mapped: mapped,
	}
	for _, extra := range mapped.Extra {
		l.extra = append(l.extra, named(extra.Column))
	}
	l.conversion = catalog.NewConversion(mapped, func(name string) (kind catalog.Kind) {
		if i := named(name); i >= 0 {
			kind = catalog.KindOf(all[i].Type.Native, all[i].Type.Delimiter != 0)
		}
		return kind
	})
	return l
}

// ReadOutboxChunk reads outbox rows by their primary key, and returns the layout that makes events of them.
func ReadOutboxChunk(
	ctx context.Context, scanner *changes.Scanner, described catalog.Table, table changes.Table, selected changes.Range,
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
	row := outboxrow.Row{
		ID: text(l.id), AggregateType: text(l.aggregateType), AggregateID: text(l.aggregateID), EventType: text(l.eventType),
		Payload: text(l.payload), Headers: text(l.headers),
	}
	row.HeadersUnread = l.headers >= 0 && values[l.headers].State == relay.ValueOmitted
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
	decoded := l.mapped.Decode(&row, extra, sequence, mark)
	switch {
	case badText:
		l.conversion.DropInvalidText(&decoded)
	case l.conversion.Problem != "":
		decoded.Err = fmt.Errorf("when it was written, its table %s", l.conversion.Problem)
	case conversionErr != nil:
		decoded.Err = conversionErr
	}
	if size := decoded.Event.Size() - relay.SequenceSize + omitted; size > limit || omitted > 0 {
		decoded.Err = outboxrow.TooLarge(size, limit)
		return decoded.Stub()
	}
	if decoded.Err == nil {
		return decoded.Event
	}
	stub := decoded.Stub()
	stub.Payload = l.rowJSON(values)
	return stub
}

// rowJSON has the mapped columns of a row that is no event.
func (l *OutboxLayout) rowJSON(values relay.Row) []byte {
	texts := map[string]string{}
	for i, value := range values {
		if value.State == relay.ValueText && l.mapped.Sends(l.columns[i].Name) {
			texts[l.columns[i].Name] = format.Text(string(value.Text))
		}
	}
	return format.JSON(texts)
}
