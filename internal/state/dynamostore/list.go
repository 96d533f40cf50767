package dynamostore

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
)

// indexKey names a record with a note for each route that has an identity. It spares relay the privilege to scan the table.
const indexKey = "@routes"

// sibling returns another route's store, which uses this one's client.
func (s *store) sibling(route string) *store {
	return &store{table: s.table, route: s.table.Owner + "/" + route, connection: s.connection}
}

func (s *store) setListed(ctx context.Context, listed bool) error {
	route, value := strings.TrimPrefix(s.route, s.table.Owner+"/"), ""
	if strings.Contains(route, "@") {
		return nil
	}
	if listed {
		value = "listed"
	}
	return s.sibling(indexKey).Note(ctx, relay.NoteKey(route), value)
}

func (s *store) List(ctx context.Context, keys ...string) ([]relay.RouteEntry, error) {
	index := s.sibling(indexKey)
	listed, err := index.head(ctx)
	if errors.Is(err, errNoTable) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	for _, key := range keys {
		listed.notes[relay.NoteKey(key)] = ""
	}
	var entries []relay.RouteEntry
	for _, route := range slices.Sorted(maps.Keys(listed.notes)) {
		h, err := index.sibling(string(route)).head(ctx)
		if err != nil {
			return nil, err
		}
		entry := relay.RouteEntry{Key: string(route), Identity: h.notes[state.Identity], Generation: h.generation}
		if time.Since(h.renewed) < h.ttl {
			entry.Holder = h.holder
		}
		if exists := h.epoch != 0 || len(h.notes) > 0; exists && !strings.Contains(entry.Key, "@") {
			entries = append(entries, entry)
		}
	}
	return entries, nil
}
