// Package columns applies include_columns and exclude_columns, and chooses the key that a table's events carry.
//
// A column that is not to be sent is called hidden. A position stores the excluded columns by number, so that renaming one does not
// reveal it. Most functions take a table in three forms: as the config lists it, as it is today, and as the position stores it.
package columns

import (
	"errors"
	"fmt"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
)

// Check returns all that keeps a table that is new to the route from being sent as the config asks, and else the table's stored form.
func Check(listed config.Table, today changes.Table) (position.Table, error) {
	stored := position.Table{Key: today.Key}
	problems := []error{today.Refusal()}
	for _, column := range listed.Include {
		if slices.Contains(today.Unsent, column) {
			return stored, relay.Misconfigured.Wrap(fmt.Errorf("%s; take it out of include_columns", unsentColumn(today, column)))
		}
		if today.Number(column) == 0 {
			problems = append(problems,
				relay.Misconfigured.Wrap(fmt.Errorf("table %s has no column %q; correct include_columns", today.Name, column)))
		}
	}
	problems = append(problems, RememberExcluded(listed, today, &stored))
	return stored, errors.Join(problems...)
}

// GeneratedAdvice names each generated column that events will lack, unless the config leaves it out anyway.
func GeneratedAdvice(listed config.Table, today changes.Table) (advice []string) {
	for _, column := range today.Unsent {
		if len(listed.Include) == 0 && !slices.Contains(listed.Exclude, column) {
			advice = append(advice, unsentColumn(today, column)+
				", so snapshots and changes lack it; compute it in the consumer, and list it in exclude_columns to end this warning")
		}
	}
	return advice
}

func unsentColumn(table changes.Table, column string) string {
	return fmt.Sprintf("column %q of table %s is generated, and Postgres cannot send it "+
		"(only stored generated columns are sent, and only from version 18)", column, table.Name)
}

// RememberExcluded stores the numbers of the excluded columns. It refuses to begin excluding
// a column of the key. If a key gains an excluded column later, SentKey chooses another key.
func RememberExcluded(listed config.Table, today changes.Table, stored *position.Table) error {
	excluded := map[string][]int16{}
	var problems []error
	for _, column := range listed.Exclude {
		numbers := stored.Excluded[column]
		if len(numbers) == 0 && slices.Contains(today.Key, column) {
			problems = append(problems, fmt.Errorf("column %q is in the key of %s, which every event carries; "+
				"give the table a primary key and replica identity without it, or take it out of exclude_columns", column, today.Name))
		}
		if number := today.Number(column); number != 0 && !slices.Contains(numbers, number) {
			numbers = append(slices.Clone(numbers), number)
		}
		if len(numbers) > 0 {
			excluded[column] = numbers
		} else if !slices.Contains(today.Unsent, column) {
			problems = append(problems, fmt.Errorf("table %s has no column %q; correct exclude_columns. "+
				"If the column was dropped, unread changes still have its values: "+
				"keep it listed, and add an empty column of that name until the route has caught up", today.Name, column))
		}
	}
	if problems != nil {
		return relay.Misconfigured.Wrap(errors.Join(problems...))
	}
	stored.Excluded = excluded
	return nil
}

// RememberKey stores the key that events carry. Under include_columns it also stores the key's
// column numbers, by which a renamed key is told from a new one that the config does not list.
func RememberKey(listed config.Table, today changes.Table, stored *position.Table, key []string) {
	stored.Key = key
	switch numbers := today.Numbers(key); {
	case len(listed.Include) == 0:
		stored.KeyNumbers = nil
	case !slices.Contains(numbers, 0):
		stored.KeyNumbers = numbers
	case stored.KeyNumbers == nil:
		stored.KeyNumbers = today.Numbers(today.Key)
	}
}

// Hidden returns the test for a hidden column, by its name today.
func Hidden(listed config.Table, today changes.Table, stored position.Table) func(column string) bool {
	return func(column string) bool {
		if slices.Contains(listed.Exclude, column) {
			return true // A generated column has no stored number until Postgres can send it.
		}
		number := today.Number(column)
		excludedWasRenamed := false
		for name, numbers := range stored.Excluded {
			if name == column || slices.Contains(numbers, number) {
				return true
			}
			excludedWasRenamed = excludedWasRenamed || len(numbers) > 1 || numbers[0] != today.Number(name)
		}
		if slices.Contains(stored.Key, column) || number != 0 && slices.Contains(stored.KeyNumbers, number) {
			return false
		}
		// Once an excluded column has been renamed or dropped, any name that the table no longer has may have been its name.
		return excludedWasRenamed && number == 0 || len(listed.Include) > 0 && !slices.Contains(listed.Include, column)
	}
}

// HiddenAmong is Hidden for the columns that the table had at some earlier time, in their order. Postgres
// never reorders columns, so a column's index shows that it is excluded even under a name that it has since lost.
func HiddenAmong(past []rowchange.Column, listed config.Table, today changes.Table, stored position.Table) func(column string) bool {
	hidden := Hidden(listed, today, stored)
	byIndex := map[string]bool{}
	for first, column := range today.Columns[:min(len(today.Columns), len(past))] {
		// The column had this index, or a higher one if columns before it have been dropped since.
		last := int(column.Number) - 1
		then := past[first]
		switch {
		case !isExcluded(stored, column.Number):
			isRenamedKey := first == last && then.Key && today.Number(then.Name) == 0 && stored.Excluded[then.Name] == nil
			if isRenamedKey {
				byIndex[then.Name] = byIndex[then.Name] || hidden(column.Name)
			}
		case first == last && len(past) == len(today.Columns):
			byIndex[then.Name] = true
		case !hasColumn(past, column.Name):
			for _, candidate := range past[first:min(last+1, len(past))] {
				if today.Number(candidate.Name) == 0 && !slices.Contains(stored.Key, candidate.Name) {
					byIndex[candidate.Name] = true
				}
			}
		}
	}
	return func(column string) bool {
		if isHidden, decided := byIndex[column]; decided {
			return isHidden
		}
		return hidden(column)
	}
}

func isExcluded(stored position.Table, number int16) bool {
	for _, numbers := range stored.Excluded {
		if slices.Contains(numbers, number) {
			return true
		}
	}
	return false
}

func hasColumn(all []rowchange.Column, name string) bool {
	return slices.ContainsFunc(all, func(column rowchange.Column) bool { return column.Name == name })
}

// SentKey returns the first of the keys that has no hidden column and none that the rows lack, or nil.
func SentKey(all []rowchange.Column, hidden func(string) bool, keys ...[]string) []string {
	unusable := func(name string) bool { return !hasColumn(all, name) || hidden(name) }
	for _, key := range keys {
		if len(key) > 0 && !slices.ContainsFunc(key, unusable) {
			return key
		}
	}
	return nil
}

// Mark sets which columns are the key, and which are left out of events.
func Mark(all []rowchange.Column, key []string, hidden func(string) bool) {
	for i := range all {
		all[i].Key = slices.Contains(key, all[i].Name)
		all[i].Hidden = !all[i].Key && hidden(all[i].Name)
	}
}

// Types returns the OIDs of the types of a table's columns, in order.
func Types(table changes.Definition) (oids []uint32) {
	for _, attribute := range table.Attributes {
		if !attribute.Dropped {
			oids = append(oids, attribute.Type)
		}
	}
	return oids
}
