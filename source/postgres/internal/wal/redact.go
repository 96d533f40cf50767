package wal

import (
	"context"
	"slices"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/server"
)

// redact is relay.SourceFeatures' Redact.
func (s *Source) redact(ctx context.Context, events []*relay.Event) ([]*relay.Event, error) {
	cfg := s.Config
	if cfg.Capture == config.Outbox {
		return cfg.OutboxTable().Redact(ctx, events)
	}
	conn := server.New(cfg)
	defer conn.Close()
	redacted := slices.Clone(events)
	for _, listed := range cfg.Tables {
		owns := func(event *relay.Event) bool { return s.cameFrom(event, listed) }
		if !listed.LimitsColumns() || !slices.ContainsFunc(events, owns) {
			continue
		}
		// If the table is gone, the names in the config are all there is to go by.
		today, err := conn.NewCatalog().Table(ctx, listed.Name.SQL())
		if err != nil && relay.ResultOf(err).Outcome != relay.Misconfigured {
			return nil, err
		}
		lists := rowchange.ColumnLists{Today: today.Current(), Include: listed.Include, Exclude: listed.Exclude}
		excluded := func(name string) bool { return slices.Contains(listed.Exclude, name) }
		for i, event := range redacted {
			if !owns(event) {
				continue
			}
			redacted[i] = lists.Redact(event)
			if row, isRow := position.ParseRowRef(event.Ref()); isRow && slices.ContainsFunc(row.Columns, excluded) {
				redacted[i] = rowchange.WithoutKey(*event)
			}
		}
	}
	return redacted, nil
}

// cameFrom also knows an event from a time when the config named the table with, or without, its schema.
func (s *Source) cameFrom(event *relay.Event, listed config.Table) bool {
	name, label := event.AggregateType, listed.Label()
	if name == label {
		return true
	}
	respelled := strings.HasSuffix(name, "."+label) || strings.HasSuffix(label, "."+name)
	return respelled && !slices.ContainsFunc(s.Config.Tables, func(other config.Table) bool { return other.Label() == name })
}
