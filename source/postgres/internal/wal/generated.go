package wal

import (
	"fmt"
	"slices"

	"github.com/relay/relay/source/postgres/internal/changes"
)

// generatedAdvice names each generated column that events will lack, unless the config leaves it out anyway.
func (t Table) generatedAdvice(table changes.Table) (advice []string) {
	for _, column := range table.Unsent {
		if len(t.Include) == 0 && !slices.Contains(t.Exclude, column) {
			advice = append(advice, unsentColumn(table, column)+", so snapshots and changes lack it; compute it in the consumer, and list it in exclude_columns to end this warning")
		}
	}
	return advice
}

func unsentColumn(table changes.Table, column string) string {
	return fmt.Sprintf("column %q of table %s is generated, and Postgres cannot send it (only stored generated columns are sent, and only from version 18)", column, table.Name)
}
