package wal

import (
	"context"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
)

// changeCapture takes every change of the listed tables.
type changeCapture struct {
	*reader
	// layouts has nil for a relation that the config does not list.
	layouts   map[uint32]*rowchange.Layout
	relations map[uint32]describedRelation
}

func newChangeCapture(r *reader) *changeCapture {
	return &changeCapture{reader: r, layouts: map[uint32]*rowchange.Layout{}, relations: map[uint32]describedRelation{}}
}

// describe takes the columns from the message, since the catalog may be ahead of the WAL.
func (c *changeCapture) describe(ctx context.Context, relation *pgoutput.Relation) error {
	at := c.listed(relation)
	if c.layouts[relation.ID] = nil; at < 0 {
		return nil
	}
	listed, stored := c.source.Tables[at], &c.at.Tables[at]
	past, err := c.readPastTable(ctx, relation, stored)
	if err != nil {
		return err
	}
	columns := past.columns
	primary, numbers := c.keyAt(relation, past.today, stored)
	today, err := c.catalog.Table(ctx, listed.Name.SQL())
	if err != nil {
		return err
	}
	hider := func() func(string) bool { return listed.hides(today, *stored) }
	if relation.ID == today.OID && listed.limitsColumns() {
		// Another column may have taken an excluded name since the reader was opened.
		if err := listed.exclude(today, stored); err != nil {
			return err
		}
		c.planText, hider = "", func() func(string) bool { return listed.hidesAmong(columns, today, *stored) }
	}
	named := identity(columns)
	key := named
	if len(named) == 0 {
		// With REPLICA IDENTITY FULL the message does not say which columns are the key.
		key = primary
		if len(stored.Keys) == 0 || relation.ID != stored.OID || stored.Keys[0].neverHadOne() {
			// The key may be the index that was the replica identity before.
			key = sentKey(columns, func(string) bool { return false }, stored.Key)
		} else if len(key) == 0 && len(listed.Include) == 0 {
			stored.Key = nil
		}
	}
	hides, hiddenKey := hider(), ""
	if at := slices.IndexFunc(key, hides); at >= 0 {
		hiddenKey, key = key[at], sentKey(columns, hides, stored.Key, primary, today.Primary)
		c.options.Log.Warn("a table's key has a column that the config keeps from being sent, so its events carry another key, and a change that lacks that key is parked; "+
			"give the table a primary key and replica identity without the column", "table", stored.Name, "column", hiddenKey, "key", key)
	}
	order := keyOrder(key, pastNames(today.Key, past.today, relation, numbers), primary, stored.Key)
	if len(key) > 0 && !slices.Equal(order, stored.Key) {
		listed.rememberKey(today, stored, order)
		c.planText, hides = "", hider()
	}
	markColumns(columns, key, hides)
	for i := range columns {
		columns[i].Type = c.catalog.ColumnType(relation.Columns[i].Type, relation.Columns[i].Modifier)
		columns[i].NotNull = slices.ContainsFunc(today.Columns, func(column changes.TableColumn) bool {
			return column.Number == numbers[i] && column.NotNull
		})
	}
	c.layouts[relation.ID] = &rowchange.Layout{
		Table: stored.Name, Columns: columns, KeyOnly: today.MixedIdentity, Relation: [2]string{relation.Schema, relation.Name}, KeyOrder: order,
		HiddenKey: hiddenKey, OldLacksKey: len(named) > 0 && slices.ContainsFunc(key, func(name string) bool { return !slices.Contains(named, name) }),
		Keyless: relation.FullIdentity && len(key) == 0 && hiddenKey == "",
	}
	return nil
}

func identity(columns []rowchange.Column) (names []string) {
	for _, column := range columns {
		if column.Key {
			names = append(names, column.Name)
		}
	}
	return names
}

func (c *changeCapture) decode(ctx context.Context, events []*relay.Event, message *pgoutput.Message, at place) ([]*relay.Event, error) {
	emit := func(table uint32, change rowchange.Change, offset int) {
		layout := c.layouts[table]
		at.table = table
		event := layout.Event(change, c.source.Limits.EventSize)
		if layout.HiddenKey != "" && layout.LacksKey(change) {
			event.SetFault(hiddenKeyError(layout.Table, layout.HiddenKey))
			c.leaveInWAL(event)
		}
		c.snapshots.followUnsentRow(event, table, layout, change)
		at.plus(offset).stamp(event)
		events = c.source.appendChange(events, event, layout, change, at.plus(offset), c.options.Changes)
		if c.at.Scan != nil {
			c.snapshots.observe(table, layout, change, at)
		}
	}
	for i, table := range message.Tables {
		if c.layouts[table] != nil {
			emit(table, rowchange.Change{Type: relay.ChangeTruncate}, i)
		}
	}
	if message.Kind == pgoutput.Truncate || message.Kind == pgoutput.Logical {
		return events, nil
	}
	if err := c.applyNextKey(ctx, message.Table); err != nil {
		return nil, err
	}
	layout, described := c.layouts[message.Table]
	if described && layout == nil {
		return events, nil
	}
	fits := func(row relay.Row, needed bool) bool {
		return len(row) == len(layout.Columns) || len(row) == 0 && !needed
	}
	if !described || !fits(message.New, message.Kind != pgoutput.Delete) || !fits(message.Old, message.Kind == pgoutput.Delete) {
		return nil, undescribed(message)
	}
	layout.Complete(message.New, layout, message.Old)
	change := rowchange.Change{Type: relay.ChangeUpdate, Before: message.Old, After: message.New, KeyOnly: !message.WholeOld || layout.KeyOnly}
	switch {
	case message.Kind == pgoutput.Insert:
		change.Type = relay.ChangeInsert
	case message.Kind == pgoutput.Delete:
		change.Type = relay.ChangeDelete
	case len(message.Old) > 0 && (message.WholeOld || !layout.OldLacksKey) && layout.KeyDiffers(message.Old, message.New):
		deleted, inserted := change.SplitKeyChange()
		emit(message.Table, deleted, 0)
		emit(message.Table, inserted, 2) // The place between the two is the tombstone's.
		return events, nil
	}
	if change.Type == relay.ChangeUpdate && change.KeyOnly {
		change.Before = nil
	}
	emit(message.Table, change, 0)
	return events, nil
}

// leaveInWAL drops a stub's partial copy, so that the stub is parked with a reference to its change and can be read
// again under another config. A replay has no slot that would keep the change, so it keeps the copy.
func (r *reader) leaveInWAL(stub *relay.Event) {
	if replaying := r.at.Stretch != nil && r.options.Route != ""; !replaying {
		stub.Payload = nil
	}
}
