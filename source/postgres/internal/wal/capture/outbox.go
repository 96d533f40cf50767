package capture

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/publication"
	"github.com/relay/relay/source/postgres/internal/wal/server"
)

// OutboxOptions are what the decoder of an outbox needs beside its Options.
type OutboxOptions struct {
	// RecordColumns lets the decoder store the outbox's columns in the database. Only a route's own reader may.
	RecordColumns bool
	// HasSeq is set if a stub can refer to its row by seq.
	HasSeq bool
	// HasDeletes reports whether the stream has the outbox's publication of deletes.
	HasDeletes func() bool
}

// Outbox decodes the inserts into the outbox.
type Outbox struct {
	options       Options
	outboxOptions OutboxOptions
	conn          *server.Conn
	relations     map[uint32]*outboxRelation
	lastDelete    deletedRow
}

// outboxRelation says how to read the rows that follow one Relation message.
type outboxRelation struct {
	width int
	// layout is nil for a table that is not the outbox.
	layout *OutboxLayout
	// replacing lists pairs of columns that held one field during a migration. The second
	// layout reads the second of each pair, for a row that the application wrote only to those.
	replacing [][2]int
	second    *OutboxLayout
	// refusal is why the rows cannot be sent under this config.
	refusal error
	moves   moveColumns
}

// NewOutbox returns the decoder of the capture "outbox".
func NewOutbox(options Options, outboxOptions OutboxOptions) *Outbox {
	return &Outbox{options: options, outboxOptions: outboxOptions, conn: options.Conn, relations: map[uint32]*outboxRelation{}}
}

// DescribeMappedOutbox is Conn.DescribeOutbox, but refuses a table that does not fit the config.
// A mistake in the config must halt the route, and not turn each row into a stub.
func DescribeMappedOutbox(ctx context.Context, conn *server.Conn) (catalog.Table, error) {
	table, err := conn.DescribeOutbox(ctx)
	if err != nil {
		return table, err
	}
	return table, table.Refuse(table.MappingProblem())
}

// Describe implements Decoder. It finds the columns of an event in a relation of the outbox.
func (o *Outbox) Describe(ctx context.Context, relation *pgoutput.Relation, _ position.Place) error {
	described := &outboxRelation{width: len(relation.Columns)}
	o.relations[relation.ID] = described
	if o.options.Tables.All.IndexOfRelation(relation) < 0 {
		return nil
	}
	stored := o.options.Tables.Edit(0)
	past, definition, err := o.options.resolveRelation(ctx, relation, stored)
	if err != nil {
		return err
	}
	today, err := DescribeMappedOutbox(ctx, o.conn)
	if err != nil {
		return err
	}
	if relation.ID != today.OID() {
		described.layout, err = o.fit(ctx, relation.Name, past) // It is an earlier table of the same name.
		return err
	}
	stored.RememberFields(today.Fields())
	if o.outboxOptions.RecordColumns {
		if err := today.RecordColumns(ctx); err != nil {
			return err
		}
	}
	match := newFieldMatch(o.conn.Config.Mapping, relation, definition, today.Fields(), stored.Fields)
	if o.outboxOptions.HasDeletes() {
		if described.moves, err = findMoveColumns(ctx, o.conn, today, match.numbers); err != nil {
			return err
		}
	}
	var firsts, seconds []int
	for i := range match.fields {
		indexes, problem := match.indexes(i)
		described.refusal = cmp.Or(described.refusal, today.Refuse(problem))
		pair := [2]int{-1, -1}
		if len(indexes) > 0 {
			pair = [2]int{indexes[0], indexes[min(1, len(indexes)-1)]}
		}
		if pair[0] != pair[1] {
			described.replacing = append(described.replacing, pair)
		}
		firsts = append(firsts, pair[0])
		seconds = append(seconds, pair[1])
	}
	described.layout, err = o.fit(ctx, relation.Name, match.rename(past, firsts))
	if err == nil && described.replacing != nil {
		described.second, err = o.fit(ctx, relation.Name, match.rename(past, seconds))
	}
	return err
}

// fit applies the config's mapping to the columns of a table, whose name has no schema.
func (o *Outbox) fit(ctx context.Context, table string, all []rowchange.Column) (layout *OutboxLayout, err error) {
	names := make([]string, len(all))
	for i, column := range all {
		names[i] = column.Name
	}
	layout = newOutboxLayout(o.conn.Config.Mapping.Fit(table, names), all)
	if layout.conversion.NeedsZone() {
		layout.conversion.Zone, err = catalog.FindZone(ctx, o.conn.DB, o.conn.Config.Outbox(), o.conn.Timeout)
	}
	return layout, err
}

// layoutOf returns the second layout for a row that has its values only in the second columns.
func (r *outboxRelation) layoutOf(row relay.Row) *OutboxLayout {
	layout := r.layout
	for _, pair := range r.replacing {
		if row[pair[0]].State != relay.ValueNull {
			return r.layout
		}
		if row[pair[1]].State != relay.ValueNull {
			layout = r.second
		}
	}
	return layout
}

// Decode implements Decoder.
func (o *Outbox) Decode(ctx context.Context, events []*relay.Event, message *pgoutput.Message, at position.Place) ([]*relay.Event, error) {
	if message.Kind != pgoutput.Insert {
		return events, nil
	}
	relation := o.relations[message.Table]
	switch {
	case relation == nil || relation.width != len(message.New):
		return nil, undescribedError(message)
	case relation.layout == nil || relation.moves.isMove(&o.lastDelete, message, at):
		return events, nil
	case relation.refusal != nil:
		return nil, relation.refusal
	}
	layout := relation.layoutOf(message.New)
	at.Table = message.Table
	var sequence [relay.SequenceSize]byte
	fallback := func() (string, time.Time) { return at.EventID(), at.Time }
	event := layout.Event(message.New, fallback, at.AppendSequence(sequence[:0]), at.Mark(), o.conn.Config.Limits.EventSize)
	at.LocateFault(event)
	if layout.mapped.Problem != "" {
		o.options.leaveInWAL(event) // What the mapping misses may be in a column that it does not name.
	}
	if event.Fault == nil || layout.seq < 0 || !o.outboxOptions.HasSeq {
		return append(events, event), nil
	}
	err := o.referToRow(ctx, event, layout.columns[layout.seq].Name, string(message.New[layout.seq].Text), at.XID)
	return append(events, event), err
}

// referToRow makes a row's seq the stub's Ref if the table still has the row, so that an UPDATE can repair the event.
// A row whose commit is not visible yet counts as present.
func (o *Outbox) referToRow(ctx context.Context, stub *relay.Event, seqColumn, seq string, xid uint32) error {
	var exists bool
	sql := fmt.Sprintf(`
		SELECT EXISTS (SELECT FROM %s WHERE %s = $1::bigint) OR EXISTS (SELECT FROM pg_locks WHERE transactionid::text = $2::bigint::text)`,
		o.conn.Config.Tables[0].Name.SQL(), pgx.Identifier{seqColumn}.Sanitize())
	err := o.conn.QueryRow(ctx, sql, seq, xid).Scan(&exists)
	if exists {
		stub.Fault.Ref = seq
	}
	return err
}

// Seq returns the seq of a row that a change inserts into the outbox, and false for any other change.
func (o *Outbox) Seq(change *pgoutput.Message) (int64, bool) {
	relation := o.relations[change.Table]
	if change.Kind != pgoutput.Insert || relation == nil || relation.layout == nil {
		return 0, false
	}
	return IntegerAt(change.New, relation.layout.seq)
}

// IntegerAt returns a column's value, and false if the row has no integer there.
func IntegerAt(row relay.Row, column int) (int64, bool) {
	if column < 0 || column >= len(row) {
		return 0, false
	}
	value, err := strconv.ParseInt(string(row[column].Text), 10, 64)
	return value, err == nil
}

// An UPDATE that moves a row to another partition is in the stream as a delete and an insert. That insert is no new event.

// deletedRow is the stream's latest delete from the outbox.
type deletedRow struct {
	// next is the mark of the change that follows the delete.
	next  relay.Mark
	table uint32
	// values has nil for a column outside the replica identity.
	values [][]byte
}

// NoteDelete takes each delete of the stream in place of Decode. A delete has no index, so its place is that of the next change.
func (o *Outbox) NoteDelete(message *pgoutput.Message, next position.Place) {
	o.lastDelete = deletedRow{next: next.Mark(), table: message.Table, values: o.lastDelete.values[:0]}
	for _, value := range message.Old {
		o.lastDelete.values = append(o.lastDelete.values, bytes.Clone(value.Text))
	}
}

// moveColumns has the indexes of the columns that show a move.
type moveColumns struct {
	// partitioning are the columns of the partition keys, and identifying those whose values no two events share.
	partitioning, identifying []int
}

// findMoveColumns takes the numbers of a relation's columns.
func findMoveColumns(ctx context.Context, conn *server.Conn, today catalog.Table, numbers []int16) (found moveColumns, err error) {
	var partitioning []string
	err = conn.QueryRow(ctx, "SELECT ARRAY("+publication.PartitionColumnsSQL("$1")+")", today.Name).Scan(&partitioning)
	for _, column := range today.Columns {
		i := slices.Index(numbers, column.Number)
		if i < 0 {
			continue
		}
		if slices.Contains(partitioning, column.Name) {
			found.partitioning = append(found.partitioning, i)
		}
		if column.Sequence != nil || column.Name == today.Column(outboxrow.ID).Name || column.Name == today.Column(outboxrow.Seq).Name {
			found.identifying = append(found.identifying, i)
		}
	}
	return found, err
}

// isMove reports whether an insert directly follows the delete of the same event, and has another value in a partition key.
func (m moveColumns) isMove(deleted *deletedRow, insert *pgoutput.Message, at position.Place) bool {
	if deleted.next != at.Mark() || deleted.table != insert.Table || len(deleted.values) != len(insert.New) {
		return false
	}
	differs := func(i int) bool { return !bytes.Equal(deleted.values[i], insert.New[i].Text) }
	known := func(i int) bool { return deleted.values[i] != nil }
	return slices.ContainsFunc(m.identifying, known) && slices.ContainsFunc(m.partitioning, differs) &&
		!slices.ContainsFunc(m.identifying, func(i int) bool { return known(i) && differs(i) })
}
