package wal

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/changes"
)

// hiddenOrder ends the Order of a table that can be paged through only by a key with a hidden column.
const hiddenOrder = "hidden"

// pagedBy returns the table with the key by which a snapshot pages through it, which has no hidden column if that can be.
func (t Table) pagedBy(table changes.Table, stored storedTable) changes.Table {
	hides := t.hides(table, stored)
	switch {
	case table.Keyless():
		return table.ByLocation()
	case !slices.ContainsFunc(table.Key, hides):
	case len(table.Primary) > 0 && !slices.ContainsFunc(table.Primary, hides):
		table.SetKey(table.Primary)
	default:
		table.Order += hiddenOrder
	}
	return table
}

func pagedByHiddenKey(table changes.Table) bool { return strings.HasSuffix(table.Order, hiddenOrder) }

// readRows reads a chunk of a table that pagedBy has returned. Its rows have the key that the table's changes have.
func (t Table) readRows(ctx context.Context, scanner *changes.Scanner, table changes.Table, stored storedTable, selected changes.Range) (changes.Chunk, error) {
	hides := t.hides(table, stored)
	chunk, err := scanner.Read(ctx, table, hides, selected)
	if pgdb.Code(err) == "42501" {
		if missing, _ := t.missingSelect(ctx, scanner.Catalog, table, stored); missing != "" { // Otherwise the server's error stands.
			err = relay.Misconfigured.Wrap(errors.New(missing))
		}
	}
	if err != nil {
		return chunk, err
	}
	key := sentKey(chunk.Layout.Columns, hides, table.Identity, stored.Key, table.Primary)
	if chunk.Layout.Keyless = key == nil && table.Keyless(); key == nil && !chunk.Layout.Keyless {
		return chunk, relay.Misconfigured.Wrap(fmt.Errorf(
			"every key of table %s has a column that the config keeps from being sent; give it a primary key without one, or correct include_columns or exclude_columns", table.Name))
	}
	markColumns(chunk.Layout.Columns, key, func(column string) bool {
		return hides(column) || table.IsByLocation() && slices.Contains(table.Key, column)
	})
	chunk.Layout.Table, chunk.Layout.Relation, chunk.Layout.KeyOrder = stored.Name, stored.Relation, key
	return chunk, nil
}

// MarshalJSON leaves out the values of a hidden key, since positions are printed. After a restart that table is read anew.
func (s scan) MarshalJSON() ([]byte, error) {
	if strings.HasSuffix(s.Order, hiddenOrder) {
		s.Key, s.keyRange, s.Passed, s.Again = nil, keyRange{}, false, nil
	}
	type plain scan
	return json.Marshal(plain(s))
}
