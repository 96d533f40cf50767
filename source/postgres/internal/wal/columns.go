package wal

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/changes"
)

// limitsColumns reports whether the config keeps any of the table's columns from being sent.
func (t Table) limitsColumns() bool { return len(t.Include) > 0 || len(t.Exclude) > 0 }

// exclude remembers the excluded columns by number, so that renaming one does not reveal it.
// It refuses to begin excluding a column of the key. A key that gains an excluded column later is left to sentKey.
func (t Table) exclude(table changes.Table, stored *storedTable) error {
	numbers := map[string][]int16{}
	var faults []error
	for _, column := range t.Exclude {
		numbers[column] = stored.Excluded[column]
		if len(numbers[column]) == 0 && slices.Contains(table.Key, column) {
			faults = append(faults, fmt.Errorf(
				"column %q is in the key of %s, which every event carries; give the table a primary key and replica identity without it, or take it out of exclude_columns",
				column, table.Name))
		}
		if number := table.Number(column); number != 0 && !slices.Contains(numbers[column], number) {
			numbers[column] = append(slices.Clone(numbers[column]), number)
		}
		if len(numbers[column]) == 0 && slices.Contains(table.Unsent, column) {
			delete(numbers, column)
		} else if len(numbers[column]) == 0 {
			faults = append(faults, fmt.Errorf("table %s has no column %q; correct exclude_columns. If the column was dropped, unread changes still have its values: "+
				"keep it listed, and add an empty column of that name until the route has caught up", table.Name, column))
		}
	}
	if faults != nil {
		return relay.Misconfigured.Wrap(errors.Join(faults...))
	}
	stored.Excluded = numbers
	return nil
}

// rememberKey stores the key that events carry. Under include_columns it also stores the key's
// column numbers, by which a renamed key is told from a new one that the config does not list.
func (t Table) rememberKey(table changes.Table, stored *storedTable, key []string) {
	stored.Key = key
	switch numbers := table.Numbers(key); {
	case len(t.Include) == 0:
		stored.KeyNumbers = nil
	case !slices.Contains(numbers, 0):
		stored.KeyNumbers = numbers
	case stored.KeyNumbers == nil:
		stored.KeyNumbers = table.Numbers(table.Key)
	}
}

// hides returns the test for a column that is not to be sent, given the table as it is today.
func (t Table) hides(table changes.Table, stored storedTable) func(column string) bool {
	return func(column string) bool {
		if slices.Contains(t.Exclude, column) {
			return true // A generated column has no stored number until Postgres can send it.
		}
		number, moved := table.Number(column), false
		for name, numbers := range stored.Excluded {
			if name == column || slices.Contains(numbers, number) {
				return true
			}
			moved = moved || len(numbers) > 1 || numbers[0] != table.Number(name)
		}
		if slices.Contains(stored.Key, column) || number != 0 && slices.Contains(stored.KeyNumbers, number) {
			return false
		}
		// Once an excluded column has been renamed or dropped, any name that the table no longer has may have been its name.
		return moved && number == 0 || len(t.Include) > 0 && !slices.Contains(t.Include, column)
	}
}

// hidesAmong is hides for the columns that the table had at some earlier time, in their order. Postgres never
// reorders columns, so their places show an excluded one even under a name that it has since lost.
func (t Table) hidesAmong(columns []rowchange.Column, table changes.Table, stored storedTable) func(column string) bool {
	hides, byPlace := t.hides(table, stored), map[string]bool{}
	for at, today := range table.Columns {
		// The column was at this place, or further on by the number of columns before it that have been dropped.
		first, last := at, int(today.Number)-1
		if first >= len(columns) {
			break
		}
		then := columns[first]
		switch {
		case !stored.excludes(today.Number):
			// This is a key column under an earlier name.
			if first == last && then.Key && table.Number(then.Name) == 0 && stored.Excluded[then.Name] == nil {
				byPlace[then.Name] = byPlace[then.Name] || hides(today.Name)
			}
		case first == last && len(columns) == len(table.Columns):
			byPlace[then.Name] = true
		case !hasColumns(columns, []string{today.Name}):
			for _, column := range columns[first:min(last+1, len(columns))] {
				if table.Number(column.Name) == 0 && !slices.Contains(stored.Key, column.Name) {
					byPlace[column.Name] = true
				}
			}
		}
	}
	return func(column string) bool {
		if hidden, decided := byPlace[column]; decided {
			return hidden
		}
		return hides(column)
	}
}

func (s storedTable) excludes(number int16) bool {
	for _, numbers := range s.Excluded {
		if slices.Contains(numbers, number) {
			return true
		}
	}
	return false
}

func hasColumns(columns []rowchange.Column, names []string) bool {
	for _, name := range names {
		if !slices.ContainsFunc(columns, func(column rowchange.Column) bool { return column.Name == name }) {
			return false
		}
	}
	return true
}

// sentKey returns the first of the keys that has no hidden column and none that the rows lack, or nil.
func sentKey(columns []rowchange.Column, hides func(string) bool, keys ...[]string) []string {
	for _, key := range keys {
		if len(key) > 0 && hasColumns(columns, key) && !slices.ContainsFunc(key, hides) {
			return key
		}
	}
	return nil
}

// markColumns sets which columns are the key, and which are left out of events.
func markColumns(columns []rowchange.Column, key []string, hides func(string) bool) {
	for i := range columns {
		columns[i].Key = slices.Contains(key, columns[i].Name)
		columns[i].Hidden = !columns[i].Key && hides(columns[i].Name)
	}
}

// hiddenKeyError is the defect of a change that names its row only by a column that is not to be sent.
func hiddenKeyError(table, column string) error {
	return fmt.Errorf("Postgres identified the row of %s only by its column %q, which the config keeps from being sent; "+ //nolint:staticcheck // It is a name.
		"give the table a replica identity without that column, and then apply this change by hand and skip it, or let the column be sent", table, column)
}

// refuseOverlap refuses two listed tables that share rows, if that would send a column which the config limits for one of them.
func (s *Source) refuseOverlap(ctx context.Context, db *pgdb.DB) error {
	if len(s.Tables) < 2 || !slices.ContainsFunc(s.Tables, Table.limitsColumns) {
		return nil
	}
	names, limited := make([]string, len(s.Tables)), make([]bool, len(s.Tables))
	for i, table := range s.Tables {
		names[i], limited[i] = table.Name.SQL(), table.limitsColumns()
	}
	var part, whole int
	err := db.Do(ctx, s.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, `
			WITH listed AS (SELECT to_regclass(name) AS id, limited, n::int - 1 AS n FROM unnest($1::text[], $2::bool[]) WITH ORDINALITY t (name, limited, n))
			SELECT part.n, whole.n FROM listed part, LATERAL (SELECT part.id UNION SELECT relid FROM pg_partition_ancestors(part.id)) above (id)
			JOIN listed whole ON whole.id = above.id WHERE part.n <> whole.n AND (part.limited OR whole.limited) LIMIT 1`, names, limited).Scan(&part, &whole)
	})
	if errors.Is(err, pgx.ErrNoRows) {
		return nil
	}
	if err != nil {
		return err
	}
	return relay.Misconfigured.Wrap(fmt.Errorf("the rows of table %s are also those of %s, so include_columns and exclude_columns would not hold for them; list only one of the two in tables",
		s.Tables[part].label(), s.Tables[whole].label()))
}

// keepExclusions adds to the plan of a reset the excluded columns that the route's checkpoint knows by number.
func (s *Source) keepExclusions(ctx context.Context, db *pgdb.DB, route, database string, present plan) error {
	if !s.HidesColumns() {
		return nil
	}
	var text string
	err := db.Do(ctx, s.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, "SELECT coalesce((SELECT position::text FROM relay.routes WHERE route = $1), '')", route).Scan(&text)
	})
	// A restore into another database may have numbered the columns anew.
	earlier, _ := parsePosition(relay.Position(text)) // One that cannot be read has no tables.
	if err != nil || earlier.Database != database {
		return err
	}
	for _, table := range present.Tables {
		at := slices.IndexFunc(earlier.Tables, func(other storedTable) bool { return other.OID == table.OID })
		if at < 0 {
			continue
		}
		for name, numbers := range table.Excluded {
			table.Excluded[name] = slices.Compact(slices.Sorted(slices.Values(slices.Concat(numbers, earlier.Tables[at].Excluded[name]))))
		}
	}
	return nil
}
