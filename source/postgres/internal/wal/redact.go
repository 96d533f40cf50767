package wal

import (
	"context"
	"slices"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/changes"
)

// Redact is part of the adapter's features.
func (s *Source) Redact(ctx context.Context, events []*relay.Event) ([]*relay.Event, error) {
	if s.Capture == Outbox {
		return s.spec().Redact(ctx, s.Connection, s.Timeout, events)
	}
	db := pgdb.New(s.Connection)
	defer db.Close()
	catalog, redacted := &changes.Catalog{DB: db, Timeout: s.Timeout}, slices.Clone(events)
	for _, listed := range s.Tables {
		owns := func(event *relay.Event) bool { return s.cameFrom(event, listed) }
		if !listed.limitsColumns() || !slices.ContainsFunc(events, owns) {
			continue
		}
		// If the table is gone, the names in the config are all there is to go by.
		today, err := catalog.Table(ctx, listed.Name.SQL())
		if err != nil && relay.ResultOf(err).Outcome != relay.Misconfigured {
			return nil, err
		}
		lists := rowchange.ColumnLists{Today: today.Current(), Include: listed.Include, Exclude: listed.Exclude}
		for i, event := range redacted {
			if !owns(event) {
				continue
			}
			redacted[i] = lists.Redact(event)
			if row, isRow := parseRef[rowRef](event.Ref(), rowPrefix); isRow && slices.ContainsFunc(row.Columns, func(name string) bool { return slices.Contains(listed.Exclude, name) }) {
				redacted[i] = rowchange.WithoutKey(*event)
			}
		}
	}
	return redacted, nil
}

// MappingID is part of the adapter's features. Only an outbox has a mapping.
func (s *Source) MappingID() string {
	if s.Capture != Outbox {
		return ""
	}
	return s.Mapping.ID()
}

// HidesColumns is part of the adapter's features.
func (s *Source) HidesColumns() bool { return slices.ContainsFunc(s.Tables, Table.limitsColumns) }

// cameFrom also knows an event from a time when the config named the table with, or without, its schema.
func (s *Source) cameFrom(event *relay.Event, listed Table) bool {
	name, label := event.AggregateType, listed.label()
	if name == label {
		return true
	}
	respelled := strings.HasSuffix(name, "."+label) || strings.HasSuffix(label, "."+name)
	return respelled && !slices.ContainsFunc(s.Tables, func(other Table) bool { return other.label() == name })
}
