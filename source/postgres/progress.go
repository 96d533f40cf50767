package postgres

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/tablequeue"
)

// Mark gives the values of the column that `progress: mark` sets. Set both or neither.
type Mark struct {
	// Pending is the value of a row that has yet to be sent. The default is NULL for a timestamp, and false, 0 or NULL otherwise.
	Pending string `yaml:"pending"`
	// Processed is the value that relay sets. The default is the time, true or 1.
	Processed string `yaml:"processed"`
}

const cursor = "cursor"

// progress applies the preset's defaults, and refuses a key that the mode would ignore.
func (c PollConfig) progress() (progress tablequeue.Progress, mark Mark, err error) {
	chosen := presets[c.Preset]
	progress = tablequeue.Progress(cmp.Or(c.Progress, chosen.progress, cursor))
	if mark = c.Mark; mark == (Mark{}) && c.Columns.ProcessedAt == "" {
		mark = chosen.mark
	}
	refuse := func(key, problem string) { err = errors.Join(err, &relay.ConfigError{Key: key, Problem: problem}) }
	onlyMark := fmt.Sprintf("has no use with progress %s, which sends every row; remove it, or set `progress: mark`", progress)
	if _, known := presets[c.Preset]; !known && c.Preset != "" && c.Progress == "" {
		return progress, mark, nil // The preset would set the mode, and newSpec reports that it is unknown.
	}
	if progress != cursor && progress != tablequeue.Delete && progress != tablequeue.Mark {
		refuse("progress", fmt.Sprintf("unknown mode %q; use cursor, delete or mark", progress))
		return progress, mark, err
	}
	if progress != tablequeue.Mark && c.Columns.ProcessedAt != "" {
		refuse("columns.processed_at", onlyMark)
	}
	if progress == tablequeue.Delete && c.Retention > 0 {
		refuse("retention", "has no use with progress delete, which keeps no delivered row; remove it, or set `progress: mark`")
	}
	switch {
	case progress != tablequeue.Mark && c.Mark != Mark{}:
		refuse("mark", onlyMark)
	case mark != Mark{} && (mark.Pending == "" || mark.Processed == "" || mark.Pending == mark.Processed || strings.Contains(mark.Pending+mark.Processed, "\x00")):
		refuse("mark", "needs two different values, as in {pending: NEW, processed: SENT}")
	}
	return progress, mark, err
}
