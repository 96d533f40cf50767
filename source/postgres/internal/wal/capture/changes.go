package capture

import (
	"context"
	"fmt"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
	"github.com/relay/relay/source/postgres/internal/wal/columns"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
)

// Observer is told of each change that becomes an event, before the event gets its place. It may make the event a stub.
type Observer interface {
	Observe(event *relay.Event, layout *rowchange.Layout, change rowchange.Change, at position.Place)
}

// Changes decodes every change of the listed tables.
type Changes struct {
	options  Options
	config   *config.Config
	observer Observer
	// layouts has nil for a relation that the config does not list.
	layouts   map[uint32]*rowchange.Layout
	relations map[uint32]describedRelation
}

// NewChanges returns the decoder of the capture "changes".
func NewChanges(options Options, observer Observer) *Changes {
	return &Changes{
		options: options, config: options.Conn.Config, observer: observer,
		layouts: map[uint32]*rowchange.Layout{}, relations: map[uint32]describedRelation{},
	}
}

// Describe implements Decoder. It takes the columns from the message, since the catalog may be ahead of the stream.
func (c *Changes) Describe(ctx context.Context, relation *pgoutput.Relation, at position.Place) error {
	c.layouts[relation.ID] = nil
	index := c.options.Tables.All.IndexOfRelation(relation)
	if index < 0 {
		return nil
	}
	listed := c.config.Tables[index]
	stored := c.options.Tables.Edit(index)
	past, definition, err := c.options.resolveRelation(ctx, relation, stored)
	if err != nil {
		return err
	}
	primary, numbers := c.primaryKeyAt(at.XID, relation, definition, stored)
	today, err := c.options.Catalog.Table(ctx, listed.Name.SQL())
	if err != nil {
		return err
	}
	findHidden := func() func(string) bool { return columns.Hidden(listed, today, *stored) }
	if relation.ID == today.OID && listed.LimitsColumns() {
		// Another column may have taken an excluded name since the reader was opened.
		if err := columns.RememberExcluded(listed, today, stored); err != nil {
			return err
		}
		findHidden = func() func(string) bool { return columns.HiddenAmong(past, listed, today, *stored) }
	}
	identity := identityOf(past)
	key := identity
	if len(identity) == 0 {
		// With REPLICA IDENTITY FULL the message does not say which columns are the key.
		key = primary
		if len(stored.Keys) == 0 || relation.ID != stored.OID || neverHadPrimaryKey(stored.Keys[0]) {
			// The key may be the index that was the replica identity before.
			key = columns.SentKey(past, func(string) bool { return false }, stored.Key)
		} else if len(key) == 0 && len(listed.Include) == 0 {
			stored.Key = nil
		}
	}
	hidden := findHidden()
	var hiddenKey string
	if i := slices.IndexFunc(key, hidden); i >= 0 {
		hiddenKey = key[i]
		key = columns.SentKey(past, hidden, stored.Key, primary, today.Primary)
		c.options.Log.Warn("a table's key has a column that the config keeps from being sent, so its events carry another key, "+
			"and a change that lacks that key is parked; give the table a primary key and replica identity without the column",
			"table", stored.Name, "column", hiddenKey, "key", key)
	}
	order := keyOrder(key, pastNames(today.Key, definition, relation, numbers), primary, stored.Key)
	if len(key) > 0 && !slices.Equal(order, stored.Key) {
		columns.RememberKey(listed, today, stored, order)
		hidden = findHidden()
	}
	columns.Mark(past, key, hidden)
	for i, column := range relation.Columns {
		past[i].NotNull = slices.ContainsFunc(today.Columns, func(now changes.TableColumn) bool {
			return now.Number == numbers[i] && now.NotNull
		})
		past[i].Type = c.options.Catalog.ColumnType(column.Type, column.Modifier)
	}
	c.layouts[relation.ID] = &rowchange.Layout{
		Table:       stored.Name,
		Relation:    [2]string{relation.Schema, relation.Name},
		Columns:     past,
		KeyOnly:     today.MixedIdentity,
		KeyOrder:    order,
		HiddenKey:   hiddenKey,
		OldLacksKey: len(identity) > 0 && !containsAll(identity, key),
		Keyless:     relation.FullIdentity && len(key) == 0 && hiddenKey == "",
	}
	return nil
}

func identityOf(past []rowchange.Column) (names []string) {
	for _, column := range past {
		if column.Key {
			names = append(names, column.Name)
		}
	}
	return names
}

// Decode implements Decoder.
func (c *Changes) Decode(ctx context.Context, events []*relay.Event, message *pgoutput.Message, at position.Place) ([]*relay.Event, error) {
	for i, table := range message.Tables {
		if layout := c.layouts[table]; layout != nil {
			at.Table = table
			events = c.emit(events, layout, rowchange.Change{Type: relay.ChangeTruncate}, at.Plus(i))
		}
	}
	if message.Kind == pgoutput.Truncate || message.Kind == pgoutput.Logical {
		return events, nil
	}
	if last := c.relations[message.Table]; last.hasNextKeyAt(at.XID) {
		if err := c.Describe(ctx, last.relation, at); err != nil {
			return nil, err
		}
	}
	layout, described := c.layouts[message.Table]
	if described && layout == nil {
		return events, nil
	}
	fits := func(row relay.Row, required bool) bool {
		return len(row) == len(layout.Columns) || len(row) == 0 && !required
	}
	if !described || !fits(message.New, message.Kind != pgoutput.Delete) || !fits(message.Old, message.Kind == pgoutput.Delete) {
		return nil, undescribedError(message)
	}
	at.Table = message.Table
	layout.Complete(message.New, layout, message.Old)
	change := rowchange.Change{Type: relay.ChangeUpdate, Before: message.Old, After: message.New, KeyOnly: !message.WholeOld || layout.KeyOnly}
	switch {
	case message.Kind == pgoutput.Insert:
		change.Type = relay.ChangeInsert
	case message.Kind == pgoutput.Delete:
		change.Type = relay.ChangeDelete
	case len(message.Old) > 0 && (message.WholeOld || !layout.OldLacksKey) && layout.KeyDiffers(message.Old, message.New):
		deleted, inserted := change.SplitKeyChange()
		events = c.emit(events, layout, deleted, at)
		return c.emit(events, layout, inserted, at.Plus(2)), nil // The place between the two is the tombstone's.
	case change.KeyOnly:
		change.Before = nil
	}
	return c.emit(events, layout, change, at), nil
}

func (c *Changes) emit(events []*relay.Event, layout *rowchange.Layout, change rowchange.Change, at position.Place) []*relay.Event {
	event := layout.Event(change, c.config.Limits.EventSize)
	if layout.HiddenKey != "" && layout.LacksKey(change) {
		event.SetFault(hiddenKeyError(layout))
		c.options.leaveInWAL(event)
	}
	c.observer.Observe(event, layout, change, at)
	at.Stamp(event)
	events = append(events, event)
	if !c.options.Changes.Typed {
		return events
	}
	layout.Typed(event, change, at.ChangeSource(c.config, c.options.Changes))
	if tombstone := layout.Tombstone(change); tombstone != nil {
		at.Plus(1).Stamp(tombstone)
		events = append(events, tombstone)
	}
	return events
}

func hiddenKeyError(layout *rowchange.Layout) error {
	//nolint:staticcheck // Postgres is a name.
	return fmt.Errorf("Postgres identified the row of %s only by its column %q, which the config keeps from being sent; "+
		"give the table a replica identity without that column, and then apply this change by hand and skip it, or let the column be sent",
		layout.Table, layout.HiddenKey)
}
